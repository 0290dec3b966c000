"""Read and write the user's text files."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from quantkit.errors import QuantkitError
from quantkit.utils import capacity
from quantkit.utils.paths import check_path, file_errors

log = logging.getLogger(__name__)

Line = tuple[int, str]  # the line's number, and its text


@dataclass(frozen=True)
class TextFile:
    """The content of a text file, and the encoding in which it was read."""

    path: Path
    text: str
    encoding: str

    def all_lines(self) -> list[Line]:
        """Return every line as it is written."""
        lines = re.split(r"\r\n|\r|\n", self.text, maxsplit=capacity.LINES.maximum)
        capacity.LINES.check(len(lines), str(self.path))
        return list(enumerate(lines, 1))

    def rows(self) -> list[Line]:
        """Return the lines without comments and empty rows.

        They are not stripped, because a tab at either end marks an empty cell.
        """
        return [
            (number, text)
            for number, text in self.all_lines()
            if not is_empty_row(text) and not text.lstrip().startswith("#")
        ]

    @property
    def encoding_note(self) -> str:
        """A sentence for errors about a name from this file, which a wrong encoding may cause."""
        advice = "" if self.encoding.startswith("utf") else "; if that is wrong, save it as UTF-8"
        return f"{self.path.name} was read as {self.encoding.upper()}{advice}."


def is_empty_row(text: str) -> bool:
    return not text.strip().strip('\t,; "')


def read_text(path: Path) -> TextFile:
    """Read a text file. A byte order mark decides its encoding, and valid UTF-8 is UTF-8."""
    from bs4 import UnicodeDammit

    check_path(path)
    with file_errors():
        capacity.TEXT_BYTES.check(path.stat().st_size, str(path))
        content = path.read_bytes() or b"\n"  # The library warns about empty input.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "gb18030"])
    text, encoding = decoded.unicode_markup, decoded.original_encoding
    if text is None or encoding is None or "\0" in text:
        raise QuantkitError(
            f"{path}: this is not a text file, or it is UTF-16 without a byte order mark. "
            "Check the path, or save it as UTF-8."
        )
    if not encoding.startswith("utf"):
        log.warning(
            "%s is not UTF-8, and was read as %s. Save it as UTF-8 to be sure.",
            path,
            encoding.upper(),
        )
    return TextFile(path, text, encoding)


def read_lines(path: Path) -> list[Line]:
    """Return the stripped lines, without comments and empty rows."""
    return [(number, text.strip()) for number, text in read_text(path).rows()]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_text(path).text)
    except (ValueError, RecursionError) as error:
        raise QuantkitError(f"{path}: not valid TOML: {error}. Fix that line.") from error


def write_text(path: Path, text: str) -> None:
    check_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise QuantkitError(f"cannot write {path}: {error.strerror}. Check the path.") from error


def module_file(module: str) -> Path:
    """Return the file path for the module part of `module:function` or `file.py:function`."""
    return Path(module if module.endswith(".py") else module.replace(".", "/") + ".py")
