"""Text labels, one for each sample, from a labels file, a column of the list, or class folders."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantkit.data.array_files import open_arrays
from quantkit.data.fields import (
    LABEL_HEADING,
    LONGEST_PREAMBLE,
    candidate_splits,
    find_columns,
    find_label,
    is_sample_name,
    label_column,
    unquoted,
)
from quantkit.data.order import check_order_is_clear
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.tasks.class_matching import find_names
from quantkit.tasks.folder_labels import read_folder_classes, read_folder_texts
from quantkit.tasks.shared_labels import NameIndex, check_not_shared
from quantkit.utils.text_files import Line, TextFile, is_empty_row, read_any_text
from quantkit.utils.units import listed

NamedLabel = tuple[str, str]  # a file's path, and its label


class UnclearListLabelsError(QuantkitError):
    """The list has a column that may hold labels, but they cannot be used as they are."""


def read_texts(path: Path | None, samples: Sequence[Sample]) -> dict[str, str] | None:
    """Return each sample's label by sample name, or None if there are no labels.

    Each line of the file holds a label, in the order of the list, or a file name and a label.
    """
    if path is None:
        labels = {sample.name: sample.label for sample in samples if sample.label is not None}
        if doubt := next((s.label_doubt for s in samples if s.label and s.label_doubt), None):
            raise UnclearListLabelsError(doubt)
        if 0 < len(labels) < len(samples):
            missing = next(sample for sample in samples if sample.label is None)
            raise QuantkitError(
                f"{missing.name}: has no label, though others do. Give all or none."
            )
        return labels or None
    if os.path.isdir(path):  # noqa: PTH112
        return read_folder_texts(path, samples)
    if path.suffix.lower() == ".npy":
        with located(path):
            values = np.ravel(np.asarray(open_arrays(path)))
        file = TextFile(path, "", "utf-8")
        rows = list(enumerate(map(str, values), 1))
    else:
        rows = (file := read_any_text(path)).rows()
    texts = [text for _, text in rows]
    columns = find_columns(texts)
    named = [pair for text in texts if (pair := _path_and_label(text, columns))]
    if any(label for _, label in named):
        if sum(map(bool, columns)) > 2 and label_column(columns) is None:
            raise QuantkitError(
                f"{path}: has the columns {listed(columns)}, so it is unclear which holds the "
                "labels. Name that one `label`."
            )
        labels = _by_file_name(file, named, samples)
    else:
        labels = _by_position(file, _without_preamble(rows), samples)
    file.check_encoding(labels.values(), (sample.file for sample in samples))
    return labels


def _by_position(file: TextFile, rows: Sequence[Line], samples: Sequence[Sample]) -> dict[str, str]:
    """Give each sample the label at its position in the list."""
    _check_count(file, rows, samples[0].position[1])
    check_order_is_clear(file.path, samples)
    return {sample.name: rows[sample.position[0]][1] for sample in samples}


def _check_count(file: TextFile, rows: Sequence[Line], samples: int) -> None:
    """Check that there is a label for each sample, and that no empty row shifts the labels."""
    empty = {number: text.strip() for number, text in file.all_lines() if is_empty_row(text)}
    for number, text in empty.items():
        if text == '""':  # Spreadsheets and pandas write an empty cell like this.
            raise QuantkitError(f"{file.path}:{number}: the label is empty. Fill it in.")
    first, last = (rows[0][0], rows[-1][0]) if rows else (1, 1)
    gap = next((number for number in empty if first < number < last), None)
    if len(rows) != samples:
        start = f", from line {first} on" if first > 1 else ""
        cause = f", and line {gap} is empty" if gap else ""
        raise QuantkitError(
            f"{file.path}: has {len(rows)} labels for {samples} samples{start}{cause}. Give a "
            "label, or a file name and a label, on one line for each sample of --eval-dataset, or "
            "of --dataset if there is none."
        )
    # The count is right by chance if a label is missing, and a heading is taken for a label.
    top, *others = (text for _, text in rows)
    if gap and _whole_number(top) is None and top not in others:
        raise QuantkitError(
            f"{file.path}:{gap}: is empty, so it is unclear whether {top!r} is a label or a "
            "heading. Remove the line, or fill it in and start the heading with #."
        )


def _without_preamble(rows: Sequence[Line]) -> list[Line]:
    """Remove a heading such as `label`, or lines of words that only numbers follow."""
    rows = [(number, unquoted(text.strip().strip("\t,; "))) for number, text in rows]
    words = [i for i, (_, text) in enumerate(rows) if _whole_number(text) is None]
    if words and words == list(range(min(len(words), LONGEST_PREAMBLE, len(rows) - 1))):
        return rows[len(words) :]
    return rows[1:] if rows and LABEL_HEADING.fullmatch(rows[0][1]) else rows


def read_classes(
    path: Path | None, samples: Sequence[Sample], classes: int, names: Sequence[str] = ()
) -> dict[str, int] | None:
    """Return each sample's class number by sample name, or None if there are none.

    A label is a class number, or one of the model's class `names`.
    """
    if path and os.path.isdir(path):  # noqa: PTH112
        return read_folder_classes(path, samples, classes, names)
    texts = read_texts(path, samples) or {}
    numbers = {name: _whole_number(text) for name, text in texts.items()}
    if names and None in numbers.values():
        numbers = dict(zip(texts, find_names(list(texts.values()), names), strict=True))
    if path is None and texts and all(number is None for number in numbers.values()):
        raise UnclearListLabelsError(
            f"The list's labels, such as {next(iter(texts.values()))!r}, are neither numbers nor "
            "names of the model's classes. Give --names with the model's classes in order."
        )
    for name, number in numbers.items():
        if number is None or not 0 <= number < classes:
            raise QuantkitError(
                f"{path or 'the list'}: {texts[name]!r}, the label of {name}, is not one of the "
                f"model's classes. Give numbers from 0 to {classes - 1}, or names as in --names."
            )
    return {name: number for name, number in numbers.items() if number is not None} or None


def _whole_number(text: str) -> int | None:
    try:
        number = float(text.strip('" '))
    except ValueError:
        return None
    return int(number) if number.is_integer() and "_" not in text else None


def _path_and_label(text: str, columns: Sequence[str]) -> NamedLabel | None:
    for fields in candidate_splits(text, len(columns)):
        for index, name in enumerate(fields):
            if is_sample_name(name):
                return name, find_label(fields, columns, [index])
    return None


def _by_file_name(
    file: TextFile, named: Sequence[NamedLabel], samples: Sequence[Sample]
) -> dict[str, str]:
    """Match labels to samples by file name. Among equal names, the longest common path wins."""
    index = NameIndex((path, label) for path, label in named if label)
    labels, sources = {}, []
    for sample in samples:
        best = {label: path for path, label in index.closest(sample)}
        if len(best) != 1:
            raise QuantkitError(
                f"{file.path}: has {len(best) or 'no'} labels for {sample.name}. Give it one. "
                + file.encoding_note
            )
        [(labels[sample.name], path)] = best.items()
        sources.append(path)
    check_not_shared(file.path, sources, samples)
    return labels
