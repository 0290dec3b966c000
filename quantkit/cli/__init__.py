"""The command line. It only parses arguments, prints results and sets the exit status."""

import atexit
import gc
import logging
import sys
import traceback
import warnings

from quantkit.cli.commands import app
from quantkit.cli.streams import prepare_streams
from quantkit.errors import QuantkitError
from quantkit.utils.paths import file_errors
from quantkit.utils.units import printable

BAD_INPUT, INTERNAL_ERROR = 2, 3


def main() -> None:
    """Run the command line, and turn errors into messages and exit statuses."""
    # The imports make many objects that live to the end. Searching them for cycles is wasted time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    prepare_streams(for_json="--json" in sys.argv)
    logging.addLevelName(logging.INFO, "note")
    logging.addLevelName(logging.WARNING, "warning")
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.ERROR)
    logging.getLogger("quantkit").setLevel(logging.INFO)
    # Pillow warns about large images that are still within quantkit's own limit.
    warnings.filterwarnings("ignore", module="PIL")
    try:
        with file_errors():
            app(prog_name="quantkit")
    except QuantkitError as error:
        print(*map(printable, f"error: {error}".split("\n")), sep="\n", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception:
        traceback.print_exc()
        print("error: this is a bug in quantkit. Please report it.", file=sys.stderr)
        sys.exit(INTERNAL_ERROR)
