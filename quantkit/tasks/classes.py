"""The names of a model's classes, and matching a dataset's classes to them."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from quantkit.data.columns import LONGEST_PREAMBLE, candidate_splits, cells, find_column
from quantkit.data.datasets import is_yaml, read_data_yaml
from quantkit.errors import QuantkitError, suggestion
from quantkit.files.paths import plain
from quantkit.files.text import read_lines

# `0 cat`, `0,cat` or `0: cat`, also as a line of a JSON object or of a Python dict
NUMBERED = re.compile(r"""\{?["']?(\d{1,7})(?:\.0)?["']?\s*[\s,;:|]\s*(.+?)\}?""")
NUMBER_HEADING = re.compile(r"((class|category|label)[ _-]?)?(id|index|number)", re.IGNORECASE)
NAME_HEADING = re.compile(r"((class|category|label|display)[ _-]?)?names?", re.IGNORECASE)
CLASS_HEADING = re.compile(r"(class|category|label)(s|es)?", re.IGNORECASE)

SINGLE_CLASS = "item"  # Ultralytics' name for the one class of a model trained with `single_cls`


log = logging.getLogger(__name__)


def read_class_names(path: Path, count: int = 0) -> list[str]:
    """Return `count` names, or else all, from a data.yaml, a table, or numbered or plain lines."""
    if is_yaml(path):
        names, fix = list(read_data_yaml(path).names), "Give the data.yaml of its training."
    else:
        lines = [line.text for line in read_lines(path)]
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


def find_names(names: Sequence[str], model_names: Sequence[str]) -> list[int | None]:
    """Return the model's class for each name, or None if the model has not exactly one such class.

    The exact spelling is tried first, because `a` and `A` may be two classes.
    """
    exact, loose = _indices(model_names), _indices([_name_key(name) for name in model_names])
    spelled = {exact[name] for name in names if name in exact}
    loose = {key: index for key, index in loose.items() if index not in spelled}
    return [exact.get(name, loose.get(_name_key(name))) for name in names]


def match_classes(
    source: Path, names: Sequence[str], model_names: Sequence[str], is_ordered: bool = True
) -> list[int | None]:
    """Return the model's class for each of the dataset's names. None leaves a class out.

    Names decide. Where some differ but they are as many, the order decides, if it means something
    and the other names confirm it.
    """
    found = find_names(names, model_names)
    unknown = [name for name, index in zip(names, found, strict=True) if index is None]
    if not unknown:
        return found
    if list(model_names) == [SINGLE_CLASS]:
        return [0] * len(names)
    if is_ordered and len(names) == len(model_names) and _have_one_order(names, model_names, found):
        log.info("%s: %r is taken for the model's class at its position", source, unknown[0])
        return list(range(len(names)))
    if len(set(found) - {None}) == len(model_names):
        log.warning(
            "%s: the model lacks %d of its classes, such as %r. Their objects are left out.",
            *(source, len(unknown), unknown[0]),
        )
        return found
    raise QuantkitError(
        f"{source}: {len(unknown)} of its {len(names)} classes, such as {unknown[0]!r}, are not "
        f"among the model's {len(model_names)}.{suggestion(unknown[0], model_names)} Give --names "
        "with the model's classes in order, spelled as in the labels."
    )


def with_background(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the classes of a mask. With one name, that is class 1, and the rest is class 0."""
    return ("background", *names) if len(names) == 1 else names


def _in_number_order(lines: Sequence[str], count: int) -> Sequence[str]:
    """If a line is numbered for each class, from 0 or from 1, return these lines' names."""
    numbered = sorted(filter(None, map(NUMBERED.fullmatch, lines)), key=lambda line: int(line[1]))
    count = count or len(numbered if 2 * len(numbered) > len(lines) else lines)
    if [int(line[1]) for line in numbered] in (list(range(count)), list(range(1, count + 1))):
        return [line[2] for line in numbered]
    return lines


def _table_lines(lines: Sequence[str]) -> list[str]:
    """Reduce each row of a table with a header to its number, if there is one, and its name."""
    for index, header in enumerate(lines[:LONGEST_PREAMBLE]):
        for columns in candidate_splits(header):
            name = find_column(columns, NAME_HEADING, CLASS_HEADING)
            if name is None or len(columns) < 2:
                continue
            rows = [cells(line, len(columns)) for line in lines[index + 1 :]]
            if rows and all(row and row[name] for row in rows):
                number = find_column(columns, NUMBER_HEADING)
                return [
                    row[name] if number is None else f"{row[number]} {row[name]}" for row in rows
                ]
    return []


def _have_one_order(
    names: Sequence[str], model_names: Sequence[str], found: Sequence[int | None]
) -> bool:
    """Return whether two lists of as many names show that they are in the same order."""
    if any(index not in (None, position) for position, index in enumerate(found)):
        return False
    if len(names) == 1 or 2 * found.count(None) <= len(names):
        return True
    return _are_placeholders(names) or _are_placeholders(model_names)


def _are_placeholders(names: Sequence[str]) -> bool:
    """Return whether the names only count the classes, as `0`, `1` or `class0`, `class1` do."""
    return all(
        re.fullmatch(rf"(class|label)? ?{index}", _name_key(name))
        for index, name in enumerate(names)
    )


def _name_key(name: str) -> str:
    """Return the same text for `Traffic_Light` and `traffic light`."""
    return re.sub(r"[\s_-]+", " ", plain(name)).strip() or name


def _indices(names: Sequence[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1}
