"""Text labels, one for each sample, from a labels file or from a column of the sample list."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from quantkit.data.array_files import open_arrays
from quantkit.data.fields import (
    LABEL_HEADING,
    LONGEST_PREAMBLE,
    candidate_splits,
    find_label,
    headings,
    is_sample_name,
    unquoted,
)
from quantkit.data.paths import plain
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.utils.text_files import read_lines

log = logging.getLogger(__name__)


def read_texts(path: Path | None, samples: Sequence[Sample]) -> dict[str, str] | None:
    """Return each sample's label by sample name, or None if there are no labels.

    Each line of the file holds a label, in the order of the list, or a file name and a label.
    """
    if path is None:
        labels = {sample.name: sample.label for sample in samples if sample.label is not None}
        if 0 < len(labels) < len(samples):
            missing = next(sample for sample in samples if sample.label is None)
            raise QuantkitError(
                f"{missing.name}: has no label, though others do. Give all or none."
            )
        return labels or None
    if path.suffix.lower() == ".npy":
        with located(path):
            lines = [str(value) for value in np.ravel(np.asarray(open_arrays(path)))]
    else:
        lines = [text for _, text in read_lines(path)]
    columns = next(filter(None, map(headings, lines[:LONGEST_PREAMBLE])), [])
    if named := [pair for text in lines if (pair := _path_and_label(text, columns))]:
        return _by_file_name(path, named, samples)
    lines, listed = _without_preamble(lines), samples[0].position[1]
    if len(lines) != listed:
        raise QuantkitError(
            f"{path}: has {len(lines)} labels for {listed} samples. Give one a line for "
            "--eval-dataset, or for --dataset if there is none."
        )
    return {sample.name: lines[sample.position[0]] for sample in samples}


def _without_preamble(lines: list[str]) -> list[str]:
    """Remove a heading such as `label`, or lines of words that only numbers follow."""
    lines = [unquoted(text.strip("\t,; ")) for text in lines]
    words = [i for i, text in enumerate(lines) if _whole_number(text) is None]
    if words and words == list(range(min(len(words), LONGEST_PREAMBLE, len(lines) - 1))):
        return lines[len(words) :]
    return lines[1:] if lines and LABEL_HEADING.fullmatch(lines[0]) else lines


def read_classes(
    path: Path | None, samples: Sequence[Sample], classes: int
) -> dict[str, int] | None:
    """Return each sample's class number by sample name, or None if there are none."""
    texts = read_texts(path, samples) or {}
    numbers = {name: _whole_number(text) for name, text in texts.items()}
    if path is None and texts and all(number is None for number in numbers.values()):
        log.warning("The list's labels are not class numbers, so the task compares with float.")
        return None
    for name, number in numbers.items():
        if number is None or not 0 <= number < classes:
            raise QuantkitError(
                f"{path or 'the list'}: {texts[name]!r}, the label of {name}, is not one of the "
                f"model's classes. Give numbers from 0 to {classes - 1}."
            )
    return {name: number for name, number in numbers.items() if number is not None} or None


def _whole_number(text: str) -> int | None:
    try:
        number = float(text.strip('" '))
    except ValueError:
        return None
    return int(number) if number.is_integer() and "_" not in text else None


def _path_and_label(text: str, columns: Sequence[str]) -> tuple[tuple[str, ...], str] | None:
    for fields in candidate_splits(text):
        for index, name in enumerate(fields):
            if is_sample_name(name) and (label := find_label(fields, columns, [index])):
                return PureWindowsPath(plain(name)).parts, label
    return None


def _by_file_name(
    path: Path, named: Sequence[tuple[tuple[str, ...], str]], samples: Sequence[Sample]
) -> dict[str, str]:
    """Match labels to samples by file name. Among equal names, the longest common path wins."""
    by_name: dict[str, list[tuple[tuple[str, ...], str]]] = {}
    for parts, label in named:
        by_name.setdefault(parts[-1], []).append((parts, label))
    labels = {}
    for sample in samples:
        sample_parts, match_lengths = Path(plain(str(sample.file.absolute()))).parts, Counter[str]()
        for parts, label in by_name.get(sample_parts[-1], ()):
            agree = [a == b for a, b in zip(reversed(parts), reversed(sample_parts), strict=False)]
            match_lengths[label] = max(match_lengths[label], [*agree, False].index(False))
        best = [
            label for label, count in match_lengths.items() if count == max(match_lengths.values())
        ]
        if len(best) != 1:
            raise QuantkitError(
                f"{path}: has {len(best) or 'no'} labels for {sample.name}. Give it one."
            )
        labels[sample.name] = best[0]
    return labels
