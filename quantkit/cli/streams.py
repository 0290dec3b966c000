"""Let the standard streams print any name, whatever their encoding."""

import codecs
import io
import json
import sys

ESCAPE = "quantkit.escape"


def prepare_streams(for_json: bool) -> None:
    """Print a character that a stream cannot encode as an escape, instead of failing."""
    codecs.register_error(ESCAPE, _escape)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ESCAPE)
    if for_json and isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # Programs read JSON as UTF-8 or in the system's code page. ASCII is right in both.
        sys.stdout.reconfigure(encoding="ascii", errors=ESCAPE)


def _escape(error: UnicodeError) -> tuple[str, int]:
    r"""Return JSON's escape. Python's own, such as \xe9, would make --json invalid."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end
