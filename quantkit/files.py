"""Reading the text files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError


def read_text(path: Path) -> str:
    import charset_normalizer

    try:
        text = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise QuantkitError(f"{path}: {error.strerror}. Check the path.") from error
    if text is None:
        raise QuantkitError(f"{path}: this is not a text file. Check the path.")
    return str(text)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise QuantkitError(f"{path}: not valid TOML: {error}. Mend that line.") from error
