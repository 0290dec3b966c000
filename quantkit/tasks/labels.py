"""Find each sample's label: in the list, in a labels file, in its folder's name, or as an image."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath, PureWindowsPath
from typing import NamedTuple, TypeVar

import numpy as np

from quantkit.data.array_files import open_arrays
from quantkit.data.columns import (
    LABEL_HEADING,
    LONGEST_PREAMBLE,
    candidate_splits,
    find_columns,
    find_label,
    label_column,
    unquoted,
)
from quantkit.data.datasets import class_folders, split_of, train_and_val
from quantkit.data.kinds import first_kind
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.files.paths import check_path, plain, real_path
from quantkit.files.text import Line, TextFile, is_empty_row, read_any_text
from quantkit.formatting import listed

Label = TypeVar("Label", bound=Hashable)


class UnclearListLabelsError(QuantkitError):
    """The list has a column that may hold labels, but they cannot be used as they are."""


class _NamedLabel(NamedTuple):
    path: str
    label: str


class NameIndex:
    """Finds a sample among the paths that the rows of a labels file give, in any letter case."""

    def __init__(self, file: TextFile, paths: Mapping[int, str]) -> None:
        self._file, self._paths = file, paths
        # Each row is filed under every ending of its path: c.png, b/c.png and a/b/c.png.
        self._by_ending: dict[tuple[str, ...], list[int]] = {}
        for row, path in paths.items():
            for ending in _endings(PureWindowsPath(plain(path))):
                self._by_ending.setdefault(ending, []).append(row)

    def closest(self, sample: Sample) -> list[int]:
        """Return the rows whose paths have the longest ending in common with the sample's."""
        endings = _endings(Path(plain(str(sample.file.absolute()))))
        ending = next((ending for ending in endings if ending in self._by_ending), ())
        rows = self._by_ending.get(ending, [])
        if len(rows) > 1:  # A path that fits as a whole is better, and so is the same letter case.
            paths = {row: PureWindowsPath(self._paths[row]) for row in rows}
            rows = [row for row in rows if len(paths[row].parts) == len(ending)] or rows
            rows = [row for row in rows if paths[row].name == sample.file.name] or rows
        return rows

    def one_for_each(
        self, samples: Sequence[Sample], read: Callable[[int], Label], complaint: str
    ) -> dict[str, Label]:
        """Return each sample's label by sample name. `read` gives the label of a row.

        `complaint` continues "has no" or "has 2", and may refer to the `{sample}`.
        """
        labels, sources = {}, []
        for sample in samples:
            found = {read(row): self._paths[row] for row in self.closest(sample)}
            if len(found) != 1:
                raise QuantkitError(
                    f"{self._file.path}: has {len(found) or 'no'} "
                    f"{complaint.format(sample=sample)} {self._file.encoding_note}"
                )
            labels[sample.name], source = found.popitem()
            sources.append(source)
        check_not_shared(self._file.path, sources, samples)
        return labels


def read_texts(path: Path | None, samples: Sequence[Sample]) -> dict[str, str] | None:
    """Return each sample's label by sample name, or None if there are no labels.

    Without a path, they are those of the list. Each line of a file holds a label, in the order of
    the list, or a file name and a label.
    """
    if path is None:
        return _from_list(samples)
    if os.path.isdir(path):
        return read_folder_texts(path, samples)
    if path.suffix.lower() == ".npy":
        with located(path):
            values = np.ravel(np.asarray(open_arrays(path)))
        file = TextFile(path, "", "utf-8")
        rows = [Line(number, str(value)) for number, value in enumerate(values, 1)]
    else:
        file = read_any_text(path)
        rows = file.rows()
    labels = _from_named_rows(file, rows, samples) or _from_plain_rows(file, rows, samples)
    file.check_encoding(labels.values(), (sample.file for sample in samples))
    return labels


def read_folder_texts(folder: Path, samples: Sequence[Sample]) -> dict[str, str]:
    """Return the name of each sample's class folder by sample name."""
    names = set(folder_names(folder))
    if not names:
        raise QuantkitError(
            f"{folder}: does not have all its samples in a folder for each class. Give such a "
            "folder, or a file of labels."
        )
    roots = set(map(real_path, train_and_val(folder) or [folder]))
    texts = {sample.name: _class_folder(sample, roots) for sample in samples}
    if strays := [sample for sample, name in texts.items() if name not in names]:
        raise QuantkitError(
            f"{folder}: does not hold {strays[0]}. Give the folder of --eval-dataset, or else of "
            "--dataset."
        )
    return texts


def folder_names(folder: Path) -> list[str]:
    """Return the dataset's classes. `val` may lack some, so those of `train` count too."""
    subsets = split_of(folder) or [folder]
    return sorted({name for subset in subsets for name in class_folders(subset)})


def find_label_images(
    folder: Path, samples: Sequence[Sample], suffixes: Collection[str], noun: str
) -> dict[str, Path]:
    """Return the file of each sample, keyed by the sample's name. `noun` says what the file is."""
    check_path(folder)
    files: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("*")):
        if file.suffix.lower() in suffixes:
            files.setdefault(file.stem, []).append(file)
    for sample in samples:
        stem = sample.file.stem
        if sample.row:
            raise QuantkitError(
                f"{sample.file}: holds several samples, so one {noun} cannot be their label. "
                "Save each sample in a file of its own."
            )
        if stem not in files:
            name = stem + (next(iter(suffixes)) if len(suffixes) == 1 else ".*")
            raise QuantkitError(
                f"{folder}: holds no {noun} {name}, for {sample.name}. "
                f"Give the folder with a {noun} for each sample, named as the sample."
            )
        if len(files[stem]) > 1:
            raise QuantkitError(
                f"{folder}: each of {listed(file.name for file in files[stem])} may be the {noun} "
                f"for {sample.name}. Keep one."
            )
    check_not_shared(folder, (sample.file.stem for sample in samples), samples)
    return {sample.name: files[sample.file.stem][0] for sample in samples}


def by_position(path: Path, labels: Sequence[Label], samples: Sequence[Sample]) -> dict[str, Label]:
    """Give each sample the label at its position in the list, if that order is clear."""
    if doubts := [sample.order_doubt for sample in samples if sample.order_doubt]:
        raise QuantkitError(
            f"{path}: its labels have no file names, and their order is unclear: {doubts[0]}. "
            "Write each file's name before its label, or give the samples as a list in the labels' "
            "order."
        )
    return {sample.name: labels[sample.position] for sample in samples}


def check_not_shared(labels: Path, names: Iterable[str], samples: Sequence[Sample]) -> None:
    """Raise an error if files in two folders got their labels under one of these `names`."""
    owners: dict[str, Sample] = {}
    for name, sample in zip(names, samples, strict=True):
        owner = owners.setdefault(name, sample)
        is_elsewhere = owner.file.parent != sample.file.parent
        if is_elsewhere and real_path(owner.file) != real_path(sample.file):
            raise QuantkitError(
                f"{labels}: the label for {name} fits both {owner.name} and {sample.name}. "
                "Give the samples different names."
            )


def whole_number(text: str) -> int | None:
    try:
        number = float(text.strip('" '))
    except ValueError:
        return None
    return int(number) if number.is_integer() and "_" not in text else None


def _from_list(samples: Sequence[Sample]) -> dict[str, str] | None:
    labels = {sample.name: sample.label for sample in samples if sample.label is not None}
    for sample in samples:
        if sample.label and sample.label_doubt:
            raise UnclearListLabelsError(sample.label_doubt)
    if 0 < len(labels) < len(samples):
        missing = next(sample for sample in samples if sample.label is None)
        raise QuantkitError(f"{missing.name}: has no label, though others do. Give all or none.")
    return labels or None


def _from_named_rows(
    file: TextFile, rows: Sequence[Line], samples: Sequence[Sample]
) -> dict[str, str] | None:
    """Match labels to samples by file name. Return None if no row has both."""
    columns = find_columns([row.text for row in rows])
    found = (_named_label(row.text, columns) for row in rows)
    named = [each for each in found if each and each.label]
    if not named:
        return None
    if sum(map(bool, columns)) > 2 and label_column(columns) is None:
        raise QuantkitError(
            f"{file.path}: has the columns {listed(columns)}, so it is unclear which holds the "
            "labels. Name that one `label`."
        )
    index = NameIndex(file, {row: each.path for row, each in enumerate(named)})
    complaint = "labels for {sample.name}. Give it one."
    return index.one_for_each(samples, lambda row: named[row].label, complaint)


def _named_label(text: str, columns: Sequence[str]) -> _NamedLabel | None:
    for fields in candidate_splits(text, len(columns)):
        if named := first_kind(fields):
            return _NamedLabel(fields[named[0]], find_label(fields, columns, named[:1]))
    return None


def _from_plain_rows(
    file: TextFile, rows: Sequence[Line], samples: Sequence[Sample]
) -> dict[str, str]:
    rows = _without_preamble(rows)
    _check_count(file, rows, samples[0].list_size)
    return by_position(file.path, [row.text for row in rows], samples)


def _without_preamble(rows: Sequence[Line]) -> list[Line]:
    """Remove a heading such as `label`, or lines of words that only numbers follow."""
    rows = [Line(number, unquoted(text.strip().strip("\t,; "))) for number, text in rows]
    words = [index for index, row in enumerate(rows) if whole_number(row.text) is None]
    if words and words == list(range(min(len(words), LONGEST_PREAMBLE, len(rows) - 1))):
        return rows[len(words) :]
    return rows[1:] if rows and LABEL_HEADING.fullmatch(rows[0].text) else rows


def _check_count(file: TextFile, rows: Sequence[Line], samples: int) -> None:
    """Check that there is a label for each sample, and that no empty row shifts the labels."""
    empty = {number: text.strip() for number, text in file.all_lines() if is_empty_row(text)}
    for number, text in empty.items():
        if text == '""':  # Spreadsheets and pandas write an empty cell like this.
            raise QuantkitError(f"{file.path}:{number}: the label is empty. Fill it in.")
    first, last = (rows[0].number, rows[-1].number) if rows else (1, 1)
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
    top, *others = (row.text for row in rows)
    if gap and whole_number(top) is None and top not in others:
        raise QuantkitError(
            f"{file.path}:{gap}: is empty, so it is unclear whether {top!r} is a label or a "
            "heading. Remove the line, or fill it in and start the heading with #."
        )


def _class_folder(sample: Sample, roots: Collection[Path]) -> str:
    """Return the name of the folder, directly in one of the roots, that holds the sample."""
    # Links are kept, because a class's folder or a sample may be a link to another place.
    folders = Path(os.path.abspath(sample.file)).parents
    return next((folder.name for folder in folders if real_path(folder.parent) in roots), "")


def _endings(path: PurePath) -> list[tuple[str, ...]]:
    """Return the longest first."""
    return [path.parts[start:] for start in range(len(path.parts))]
