"""Split the lines of a sample list or of a labels file into fields, and recognize a header."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import product

from quantkit.data.kinds import SUFFIXES, suffix

SEPARATORS = "\t,;| "
QUOTES = "\"'"
LONGEST_PREAMBLE = 3  # lines before the data: a title, a spreadsheet's `sep=;`, and a header
FILE_HEADING = re.compile(
    r"(file|image|img|input|path|sample|name)s?([ _-]?(name|path|file|id|\d+))?", re.IGNORECASE
)
LABEL_HEADING = re.compile(
    r"(label|class|target|category)(s|es)?([ _-]?(id|index))?", re.IGNORECASE
)
# These are headings only beside a column of files. On a line of its own, `y` may be a label.
OTHER_LABEL_HEADING = re.compile(
    r"y|gt|(ground[ _-]?)?truth|text|transcript(ion)?|words|(label|class|category)[ _-]?name",
    re.IGNORECASE,
)


def candidate_splits(text: str, width: int = 0) -> Iterator[list[str]]:
    """Yield the possible splits of a line, the most likely first. Empty fields are kept.

    A short row is filled up to `width`, unless spaces split it: they hide which cell is empty.
    """
    separators = [char for char in SEPARATORS if char in text.strip()]
    for separator, quote in product(separators, QUOTES):
        fields = [field.strip() for field in csv_fields(text.strip(" "), separator, quote)]
        yield fields if separator == " " else fields + [""] * (width - len(fields))
    yield re.split(r"[\s,;]+", text.strip())
    yield text.strip().rsplit(maxsplit=1)  # An unquoted path with spaces, then a label.


def cells(text: str, width: int) -> list[str]:
    """Return the likeliest split of a line into `width` fields, or [] if there is none."""
    return next((fields for fields in candidate_splits(text) if len(fields) == width), [])


def csv_fields(text: str, separator: str, quote: str = '"') -> list[str]:
    line = text[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=separator, quotechar=quote, skipinitialspace=True))


def find_columns(rows: Sequence[str], names: Collection[str] = ()) -> list[str]:
    """Return the column names of a table, or [] if it has no header.

    A title such as `Test image labels` reads like a header, but no row has as many fields.
    """
    for index in reversed(range(min(len(rows), LONGEST_PREAMBLE))):
        columns = headings(rows[index], names)
        if columns and any(cells(text, len(columns)) for text in rows[index + 1 :]):
            return columns
    return []


def headings(text: str, names: Collection[str] = ()) -> list[str] | None:
    """Return the column names if the line is a header, or else None.

    `names` are additional words that may be the heading of a file column.
    """
    for fields in candidate_splits(text):
        fields = [unquoted(field) for field in fields]
        if any(field in names or FILE_HEADING.fullmatch(field) for field in fields):
            has_path = any(could_be_path(field) for field in fields if field not in names)
            return None if has_path else fields
    return None


def find_column(columns: Sequence[str], *patterns: re.Pattern[str]) -> int | None:
    """Return the first column whose name matches. An earlier pattern wins over a later one."""
    for pattern in patterns:
        for index, name in enumerate(columns):
            if pattern.fullmatch(name):
                return index
    return None


def label_column(columns: Sequence[str]) -> int | None:
    return find_column(columns, LABEL_HEADING, OTHER_LABEL_HEADING)


def find_label(fields: Sequence[str], columns: Sequence[str], files: Collection[int]) -> str:
    """Return the field under a heading such as `label`, or else all fields that are not files.

    The result is "" if the label's cell is empty, or if the row lacks a cell.
    """
    column = label_column(columns)
    if column is None or any(fields[len(columns) :]):
        return " ".join(field for i, field in enumerate(fields) if field and i not in files)
    return fields[column] if len(fields) >= len(columns) and column not in files else ""


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in QUOTES else text


def is_sample_name(field: str) -> bool:
    return suffix(field) in SUFFIXES


def could_be_path(text: str) -> bool:
    return bool(re.search(r"[/\\*]|\.[A-Za-z]\w{1,3}\b", text))
