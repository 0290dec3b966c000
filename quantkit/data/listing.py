"""Read a list or a folder of samples, as entries that name their files, and settle their order.

A folder is sorted character by character, so 10.png comes before 2.png. That order cannot change:
it decides the hold-out, and statistics files store positions in it.
"""

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from quantkit.data.columns import (
    LONGEST_PREAMBLE,
    candidate_splits,
    could_be_path,
    find_columns,
    find_label,
    headings,
    is_sample_name,
    label_column,
    unquoted,
)
from quantkit.data.kinds import SUFFIXES, USUAL, Kinds, first_kind, suffix
from quantkit.data.sample import Sample
from quantkit.errors import SAMPLES, QuantkitError, located
from quantkit.files.paths import FileFinder, check_path, plain
from quantkit.files.text import TextFile, read_any_text

log = logging.getLogger(__name__)


VOC_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")
LARGEST_HELD_OUT_FILE = 1 / 4  # of all samples


def order_doubt(files: Sequence[Path], found_in: str) -> str:
    """Describe the first two files of a folder or a glob that a file manager shows swapped."""
    for index, (key, next_key) in enumerate(pairwise(map(_natural_key, files))):
        if key > next_key:
            before, after = files[index : index + 2]
            common = next(folder for folder in before.parents if folder in after.parents)
            return (
                f"the files of {found_in} are sorted character by character, so "
                f"{before.relative_to(common)} comes before {after.relative_to(common)}"
            )
    return ""


@dataclass(frozen=True)
class Entry:
    """One entry of a list: a file for all inputs, a file for each input, or an error message."""

    files: tuple[Path, ...]
    line: str = ""  # such as dataset.txt:3
    label: str | None = None
    error: str = ""
    # `Sample` explains these.
    order_doubt: str = ""
    label_doubt: str = ""


def read_entries(
    source: Path, inputs: Sequence[str], kinds: Kinds = USUAL, roots: Sequence[Path] = ()
) -> Iterator[Entry]:
    """Yield the entries of a list file, a folder, a glob pattern or a single sample file.

    A folder or a glob gives the first of the `kinds` that it holds. A list's paths may also be
    relative to one of `roots`.
    """
    if os.path.isfile(source) and not is_sample_name(source.name):
        entries = _ListReader(read_any_text(source), kinds, inputs, roots).read()
    else:
        finder, name = FileFinder([Path()], _suffixes(kinds)), str(source)
        with located(source):
            file = finder.file(name)
            files = [file] if file else _search(finder, name, kinds)
        if files is None:
            check_path(source)
            raise QuantkitError(f"{source}: no such list or folder. Check the path.")
        entries = _found_entries(finder, files, name)
    count = 0
    for count, entry in enumerate(entries, 1):
        SAMPLES.check(count, str(source))
        yield entry
    if not count:
        raise QuantkitError(
            f"{source}: holds no samples. Give images, videos, .wav, .flac or .ogg recordings, or "
            ".npy or .npz arrays."
        )


def shuffled_indices(count: int) -> list[int]:
    """Return the one shuffle, which decides what is held out, and what is taken of a large list."""
    # RandomState's stream, unlike Generator's, is the same in every numpy release.
    return [int(i) for i in np.random.RandomState(0).permutation(count)]


def split_as_listed(samples: Sequence[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Return the `count` samples that come first in the shuffle of their whole list, and the rest.

    So the same samples are picked, however many of the list were taken.
    """
    present = {sample.position for sample in samples}
    shuffled = [i for i in shuffled_indices(samples[0].list_size) if i in present]
    picked = set(shuffled[:count])
    return (
        [sample for sample in samples if sample.position in picked],
        [sample for sample in samples if sample.position not in picked],
    )


def held_apart(samples: Sequence[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Return `count` samples and the others, in list order, without parting near-copies.

    A seeded shuffle picks whole files, and what is left of the last goes to neither side. A file
    that is too much of the dataset for that gives its share as one stretch, from its middle.
    """
    by_file: dict[str | int, list[int]] = {}
    for index, sample in enumerate(samples):
        by_file.setdefault(sample.origin or index, []).append(index)
    files, count = list(by_file.values()), min(count, len(samples))
    largest = max(len(samples) * LARGEST_HELD_OUT_FILE, 1)
    picked, passed = list[int](), 0
    for rows in (rows for rows in files if len(rows) > largest):
        passed += len(rows)
        share = round(count * passed / len(samples)) - len(picked)
        picked += rows[(len(rows) - share) // 2 :][:share]
    for rows in (files[index] for index in shuffled_indices(len(files))):
        if len(picked) < count and len(rows) <= largest:
            picked += rows
    others = set(range(len(samples))) - set(picked) or set(picked[count:])
    return [samples[i] for i in sorted(picked[:count])], [samples[i] for i in sorted(others)]


def in_time_order(samples: Sequence[Sample]) -> list[Sample]:
    """Sort the steps of a sequence by the counters in their names, so that 2 comes before 10."""
    ordered: list[Sample] = []
    for doubt, group in groupby(samples, lambda sample: sample.order_doubt):
        steps = list(group)
        if doubt and not _differ_only_in_counters([step.file for step in steps]):
            raise QuantkitError(
                f"--feedback: the order of the steps is unclear: {doubt}. Give them as a list."
            )
        ordered += sorted(steps, key=lambda step: _natural_key(step.file)) if doubt else steps
    return ordered


class _ListReader:
    """Reads a list file, in which each line names a sample, a folder or a glob."""

    def __init__(
        self,
        file: TextFile,
        kinds: Kinds,
        inputs: Sequence[str],
        roots: Sequence[Path],
    ) -> None:
        self._file, self._kinds, self._inputs = file, kinds, inputs
        folders = [file.path.parent, *roots, Path()]
        self._finder = FileFinder(folders, _suffixes(kinds), file.encoding)
        self._columns: list[str] = []
        self._label_doubt = ""
        self._is_image_set = plain(file.path.absolute().parent.parent.name) == "imagesets"

    def read(self) -> Iterator[Entry]:
        if self._file.is_unicode:
            return self._read_lines()
        entries = list(self._read_lines())
        files = [file for entry in entries for file in entry.files]
        if self._file.may_garble((entry.label or "" for entry in entries), files):
            return (replace(entry, label_doubt=self._file.encoding_note) for entry in entries)
        return iter(entries)

    def _read_lines(self) -> Iterator[Entry]:
        source, lines, has_begun = self._file.path, self._file.rows(), False
        SAMPLES.check(len(lines), str(source))
        self._columns = find_columns([line.text for line in lines], self._inputs)
        if self._columns and label_column(self._columns) is None:
            self._label_doubt = (
                f"No column of {source} is named `label`. Give the labels that heading."
            )
        for index, (number, text) in enumerate(lines):
            location = f"{source}:{number}"
            may_be_preamble = not has_begun and index < LONGEST_PREAMBLE
            try:
                entries = self._entries(text, location)
                if not entries and not (may_be_preamble and self._is_preamble(text, location)):
                    raise QuantkitError(self._why_unreadable(text.strip()))
            except QuantkitError as error:
                entries = [Entry((), location, error=str(error))]
            has_begun |= bool(entries)
            yield from entries

    def _entries(self, text: str, location: str) -> list[Entry]:
        name = unquoted(text.strip())
        if file := self._finder.file(name) or self._voc_image(name):
            return [Entry((file,), location)]
        files = _search(self._finder, name, self._kinds)
        if files is not None:
            if not files:
                raise QuantkitError(f"{name} holds no samples. Check the path.")
            return list(_found_entries(self._finder, files, name, location))
        for fields in candidate_splits(text, len(self._columns)):
            if files_by_index := self._files_among(fields):
                label = find_label(fields, self._columns, files_by_index)
                files = list(files_by_index.values())
                return [Entry(tuple(files), location, label or None, label_doubt=self._label_doubt)]
        return []

    def _voc_image(self, name: str) -> Path | None:
        """A list such as Pascal VOC's ImageSets/Main/val.txt names images without their suffix."""
        if not self._is_image_set:
            return None
        paths = (f"../../JPEGImages/{name}{suffix}" for suffix in VOC_SUFFIXES)
        return next(filter(None, map(self._finder.file, paths)), None)

    def _files_among(self, fields: Sequence[str]) -> dict[int, Path] | None:
        """Return the line's files by field index, in the order of the model's inputs."""
        named = first_kind(fields)  # A table of photos may also name the videos that they are from.
        is_archive = len(named) == 1 and fields[named[0]].lower().endswith(".npz")
        count = 1 if is_archive else len(self._inputs)
        if len(fields) == len(self._columns) and set(self._inputs) <= set(self._columns):
            indices = [self._columns.index(name) for name in self._inputs]
        elif len(named) >= count:
            indices = named[:count]
        else:
            indices = [i for i, field in enumerate(fields) if field][:count]
        found = {index: self._finder.file(fields[index]) for index in indices}
        files = {index: file for index, file in found.items() if file}
        if len(files) == count and set(named) - files.keys():
            raise QuantkitError(
                f"the line names more files than the model has inputs ({len(self._inputs)}). "
                "Put one sample on each line."
            )
        return files if len(files) == count else None

    def _is_preamble(self, text: str, location: str) -> bool:
        """Return whether a line before the samples is a header or a title.

        The name of a missing file never counts as one.
        """
        if re.fullmatch(r'"?sep=.?"?', text.strip(), re.IGNORECASE):
            return True
        if headings(text, self._inputs):
            return True
        is_title = len(text.split()) > 1 and not could_be_path(text)
        if is_title:
            log.warning("%s names no file, and was read as a title.", location)
        return is_title

    def _why_unreadable(self, text: str) -> str:
        if self._file.path.suffix.lower() == ".json" and text.startswith("{"):
            return "JSON is not a list of samples. Give the images' folder, and COCO as --labels."
        names = [field for field in re.split(r"[\s,;\"]+", text) if is_sample_name(field)]
        missing = [name for name in names if not self._finder.file(name)]
        if len(names) != len(self._inputs) and names and not missing:
            return (
                f"the line names {len(names)} files, but the model has {len(self._inputs)} inputs. "
                "Give one file for each input."
            )
        return (
            f"no such file: {missing[0] if len(names) > 1 and missing else text[:300]}. "
            "Paths are relative to the list, or else to the current folder. Start a title with #. "
            + self._file.encoding_note
        )


def _suffixes(kinds: Kinds) -> Collection[str]:
    return SUFFIXES if all(kinds) else ()


def _search(finder: FileFinder, name: str, kinds: Kinds) -> list[Path] | None:
    """Return the files of the first kind in a folder or a glob; None if `name` is neither."""
    files = finder.search(name)
    if not files:
        return files
    wanted = set(first_kind(files, kinds))
    return [
        file
        for index, file in enumerate(files)
        # A subfolder that cannot be read may hold any kind.
        if index in wanted or (file in finder.unreadable and suffix(file) not in SUFFIXES)
    ]


def _found_entries(
    finder: FileFinder, files: Sequence[Path], name: str, line: str = ""
) -> Iterator[Entry]:
    """Yield the entries for the files of the folder or the glob `name`."""
    doubt = order_doubt(files, name)
    for file in files:
        yield Entry((file,), line, error=finder.unreadable.get(file, ""), order_doubt=doubt)


def _differ_only_in_counters(files: Sequence[Path]) -> bool:
    has_fractions = any(re.search(r"\d[.,]\d", file.stem) for file in files)
    return not has_fractions and len({re.sub(r"\d+", "0", str(file)) for file in files}) == 1


def _natural_key(path: Path) -> list[list[int | str]]:
    """Return a key that sorts numbers by their value, and letters without regard to case."""
    return [_words_and_numbers(name.casefold()) for name in path.with_suffix("").parts]


def _words_and_numbers(name: str) -> list[int | str]:
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]
