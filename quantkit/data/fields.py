"""Split a line of a sample list or of a labels file into fields."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath

from quantkit.data import array_files, images

SUFFIXES = images.SUFFIXES | array_files.SUFFIXES
SEPARATORS = "\t,;| "
LONGEST_PREAMBLE = 3  # lines before the data: a title, a spreadsheet's `sep=;`, and a header
FILE_HEADING = re.compile(
    r"(file|image|img|input|path|sample|name)s?([ _-]?(name|path|file|id|\d+))?", re.IGNORECASE
)
LABEL_HEADING = re.compile(
    r"(label|class|target|category)(s|es)?([ _-]?(id|index))?", re.IGNORECASE
)


def candidate_splits(text: str) -> Iterator[list[str]]:
    """Yield the possible splits of a line, the most likely first. Empty fields are kept."""
    for separator in (char for char in SEPARATORS if char in text):
        for quote in "\"'":
            row = csv.reader(
                [text[: csv.field_size_limit()]],
                delimiter=separator,
                quotechar=quote,
                skipinitialspace=True,
            )
            yield [field.strip() for field in next(row)]
    yield re.split(r"[\s,;]+", text)
    yield text.rsplit(maxsplit=1)  # An unquoted path with spaces, then a label.


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def is_sample_name(field: str) -> bool:
    return PurePath(field).suffix.lower() in SUFFIXES


def could_be_path(text: str) -> bool:
    return bool(re.search(r"[/\\*]|\.[A-Za-z]\w{1,3}\b", text))


def headings(text: str, names: Collection[str] = ()) -> list[str] | None:
    """Return the column names if the line is a header, or else None.

    `names` are additional words that may be the heading of a file column.
    """
    for fields in candidate_splits(text):
        fields = [unquoted(field) for field in fields]
        if any(f in names or FILE_HEADING.fullmatch(f) for f in fields):
            return fields if not any(could_be_path(f) for f in fields if f not in names) else None
    return None


def find_label(fields: Sequence[str], columns: Sequence[str], files: Collection[int]) -> str:
    """Return the field under a heading such as `label`, or else all fields that are not files."""
    label_columns = [i for i, heading in enumerate(columns) if LABEL_HEADING.fullmatch(heading)]
    if label_columns and len(fields) == len(columns):
        return fields[label_columns[0]]
    return " ".join(field for i, field in enumerate(fields) if field and i not in files)
