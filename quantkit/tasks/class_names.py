"""Read the file of --names: the names of the model's classes, in their order."""

import re
from collections.abc import Sequence
from pathlib import Path

from quantkit.data.data_yaml import is_yaml, read_data_yaml
from quantkit.data.fields import LONGEST_PREAMBLE, candidate_splits
from quantkit.errors import QuantkitError
from quantkit.utils.text_files import read_lines

# `0 cat`, `0,cat` or `0: cat`, also as a line of a JSON object or of a Python dict
NUMBERED = re.compile(r"""\{?["']?(\d{1,7})(?:\.0)?["']?\s*[\s,;:|]\s*(.+?)\}?""")
NUMBER_HEADING = re.compile(r"((class|category|label)[ _-]?)?(id|index|number)", re.IGNORECASE)
NAME_HEADING = re.compile(r"((class|category|label|display)[ _-]?)?names?", re.IGNORECASE)
CLASS_HEADING = re.compile(r"(class|category|label)(s|es)?", re.IGNORECASE)


def read_class_names(path: Path, count: int = 0) -> list[str]:
    """Return `count` names, or else all, from a data.yaml, a table, or numbered or plain lines."""
    if is_yaml(path):
        names, fix = list(read_data_yaml(path).names), "Give the data.yaml of its training."
    else:
        lines = [text for _, text in read_lines(path)]
        ordered = _in_number_order(_table_lines(lines) or lines, count)
        names = [line.strip("\t,; \"'") for line in ordered]
        fix = "Give one name on each line, and start a title with #."
    if not names:
        raise QuantkitError(f"{path}: has no names. {fix}")
    if count and len(names) != count:
        raise QuantkitError(
            f"{path}: has {len(names)} names, but the model has {count} classes. {fix}"
        )
    return names


def _in_number_order(lines: Sequence[str], count: int) -> Sequence[str]:
    """If a line is numbered for each class, from 0 or from 1, return these lines' names."""
    numbered = sorted((int(m[1]), m[2]) for m in map(NUMBERED.fullmatch, lines) if m)
    count = count or len(numbered if 2 * len(numbered) > len(lines) else lines)
    if [number for number, _ in numbered] in (list(range(count)), list(range(1, count + 1))):
        return [name for _, name in numbered]
    return lines


def _table_lines(lines: Sequence[str]) -> list[str]:
    """Reduce each row of a table with a header to its number, if there is one, and its name."""
    for index, header in enumerate(lines[:LONGEST_PREAMBLE]):
        for columns in (fields for fields in candidate_splits(header) if len(fields) > 1):
            name = _column(columns, NAME_HEADING) or _column(columns, CLASS_HEADING)
            rows = [_cells(line, len(columns)) for line in lines[index + 1 :]] if name else []
            if rows and all(row and row[name[0]] for row in rows):
                wanted = _column(columns, NUMBER_HEADING) + name
                return [" ".join(row[column] for column in wanted) for row in rows]
    return []


def _column(columns: Sequence[str], heading: re.Pattern[str]) -> list[int]:
    return [index for index, column in enumerate(columns) if heading.fullmatch(column)][:1]


def _cells(line: str, width: int) -> list[str]:
    return next((fields for fields in candidate_splits(line) if len(fields) == width), [])
