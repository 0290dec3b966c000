"""The command line: argument parsing and exit statuses alone."""

import atexit
import gc
import logging
import sys
import traceback
import warnings

from quantkit.cli.commands import app
from quantkit.errors import QuantkitError

BAD_INPUT, OUR_FAULT = 2, 3


def main() -> None:
    # The imports make many objects that live to the end. Searching them for cycles is wasted time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    logging.basicConfig(format="warning: %(message)s", level=logging.ERROR)
    logging.getLogger("quantkit").setLevel(logging.WARNING)
    warnings.filterwarnings(
        "ignore", module="PIL"
    )  # of images that are large, but within our limit
    try:
        app(prog_name="quantkit")
    except QuantkitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception:
        traceback.print_exc()
        print("error: this is a fault in quantkit. Please report it.", file=sys.stderr)
        sys.exit(OUR_FAULT)
