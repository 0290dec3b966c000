"""Read and write the user's text files."""

import re
from pathlib import Path
from typing import Any

import tomli

from quantkit.errors import QuantkitError
from quantkit.utils import capacity


def read_text(path: Path) -> str:
    """Read a text file, detecting its encoding."""
    import charset_normalizer

    try:
        capacity.TEXT_BYTES.check(path.stat().st_size, str(path))
        text = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise QuantkitError(f"{path}: {error.strerror}. Check the path.") from error
    if text is None:
        raise QuantkitError(f"{path}: this is not a text file. Check the path.")
    return str(text)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the stripped lines with their numbers, without comments and empty rows."""
    lines = re.split(r"\r\n|\r|\n", read_text(path), maxsplit=capacity.LINES.maximum)
    capacity.LINES.check(len(lines), str(path))
    numbered = enumerate(map(str.strip, lines), 1)
    return [(n, text) for n, text in numbered if text.strip('\t,; "') and not text.startswith("#")]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_text(path))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise QuantkitError(f"{path}: not valid TOML: {error}. Fix that line.") from error


def write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise QuantkitError(f"cannot write {path}: {error.strerror}. Check the path.") from error


def module_file(module: str) -> Path:
    """Return the file path for the module part of `module:function` or `file.py:function`."""
    return Path(module if module.endswith(".py") else module.replace(".", "/") + ".py")
