"""Read a list of samples, or a folder of them. The grammar is in docs/samples.md."""

import csv
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.data import arrays, images
from quantkit.errors import QuantkitError, located
from quantkit.files import read_lines

SUFFIXES = images.SUFFIXES | arrays.SUFFIXES
SEPARATORS = "\t,; "
HEADER_WORD = re.compile(
    r"(file|image|img|input|path|sample|name)s?([ _-]?(name|path|file|id|\d+))?"
)


@dataclass(frozen=True)
class Entry:
    """One file for all inputs, or one for each."""

    files: tuple[Path, ...]
    line: str = ""  # such as dataset.txt:3
    label: str | None = None


def read_entries(source: Path, inputs: Sequence[str], any_suffix: bool = False) -> list[Entry]:
    """`any_suffix`: folders hold files for the user's own function, of whatever type."""
    if source.is_file() and source.suffix.lower() not in SUFFIXES:
        entries = list(_list_entries(source, inputs, any_suffix))
    elif (files := _expand(str(source), [Path()], any_suffix)) is not None:
        entries = [Entry((file,)) for file in files]
    else:
        raise QuantkitError(f"{source}: no such list or folder. Check the path.")
    if not entries:
        raise QuantkitError(f"{source}: holds no samples. Give images, or .npy or .npz arrays.")
    return entries


def _list_entries(source: Path, inputs: Sequence[str], any_suffix: bool) -> Iterator[Entry]:
    homes = [source.parent, Path()]
    lines = read_lines(source)
    for number, text in lines:
        place = f"{source}:{number}"
        with located(place):
            if (files := _expand(_unquoted(text), homes, any_suffix)) is not None:
                if not files:
                    raise QuantkitError(f"{text} holds no images or arrays. Check the path.")
                yield from (Entry((file,), place) for file in files)
            elif found := _split(text, homes, len(inputs)):
                yield Entry(found[0], place, found[1])
            elif number != lines[0][0] or not _is_header(text, inputs):
                raise QuantkitError(_why_unreadable(text, homes, len(inputs)))


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _candidates(name: str, homes: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    for home in homes:
        for spelling in dict.fromkeys((name, name.replace("\\", "/"))):
            yield home, os.path.expanduser(spelling)  # noqa: PTH111 (keeps an unknown ~user)


def _find(name: str, homes: Sequence[Path]) -> Path | None:
    paths = (home / spelling for home, spelling in _candidates(name, homes))
    # Unlike Path.is_file, this is simply false for a name that is too long.
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def _expand(name: str, homes: Sequence[Path], any_suffix: bool) -> list[Path] | None:
    """The files that a file name, a folder or a glob stands for; None if it is none of those."""
    if file := _find(name, homes):
        return [file]
    for home, spelling in _candidates(name, homes) if name and "\0" not in name else ():
        if is_folder := os.path.isdir(home / spelling):  # noqa: PTH112
            home, spelling = home / spelling, "**"
        elif not glob.has_magic(spelling):
            continue
        paths = [home / found for found in glob.glob(spelling, root_dir=home, recursive=True)]  # noqa: PTH207
        files = [p for p in paths if (any_suffix or p.suffix.lower() in SUFFIXES) and p.is_file()]
        if files or is_folder:
            return sorted(files)
    return None


def splittings(text: str) -> Iterator[list[str]]:
    """The ways in which a line may fall into fields, the likelier first."""
    for separator in (mark for mark in SEPARATORS if mark in text):
        for quote in "\"'":
            row = csv.reader(
                [text[: csv.field_size_limit()]],
                delimiter=separator,
                quotechar=quote,
                skipinitialspace=True,
            )
            yield [field.strip() for field in next(row) if field.strip()]
    yield [field for field in re.split(r"[\s,;]+", text) if field]
    yield text.rsplit(maxsplit=1)  # An unquoted path with spaces, then a label.


def _split(
    text: str, homes: Sequence[Path], inputs: int
) -> tuple[tuple[Path, ...], str | None] | None:
    for fields in splittings(text):
        count = 1 if fields and fields[0].lower().endswith(".npz") else inputs
        files = tuple(file for field in fields[:count] if (file := _find(field, homes)))
        if len(files) == count:
            if any(_is_sample_name(field) for field in fields[count:]):
                raise QuantkitError(
                    f"the line names more files than the model has inputs ({inputs}). "
                    "Put one sample on each line."
                )
            return files, " ".join(fields[count:]) or None
    return None


def _is_sample_name(field: str) -> bool:
    return Path(field).suffix.lower() in SUFFIXES


def _is_header(text: str, inputs: Sequence[str]) -> bool:
    first = _unquoted(re.split(r"[\s,;]", text)[0])
    return (first in inputs or bool(HEADER_WORD.fullmatch(first.lower()))) and "." not in text


def _why_unreadable(text: str, homes: Sequence[Path], inputs: int) -> str:
    names = [field for field in re.split(r"[\s,;\"]+", text) if _is_sample_name(field)]
    missing = [name for name in names if not _find(name, homes)]
    if len(names) > 1 and not missing:
        return (
            f"the line names {len(names)} files, but the model has {inputs} inputs. Give one each."
        )
    return (
        f"no such file: {missing[0] if len(names) > 1 else text[:300]}. "
        "Paths are relative to the list, or else to the current folder. Start a title with #."
    )
