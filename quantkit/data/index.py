"""Turn a dataset into a list of samples, without keeping any of their values."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data import array_files
from quantkit.data.functions import load_function
from quantkit.data.inputs import Input
from quantkit.data.listing import Entry, read_entries
from quantkit.data.sample import InputSource, Sample
from quantkit.errors import QuantkitError, located
from quantkit.utils import capacity
from quantkit.utils.arrays import Array, Feed, fits
from quantkit.utils.parallel import progress
from quantkit.utils.scratch import spill

Dataset = Path | Iterable[Any]
Reader = Callable[[], Iterable[Sample]]

log = logging.getLogger(__name__)


class Indexer:
    """Arrays that could not be read twice, or row by row, are copied to `scratch`.

    With a `screen`, each sample is loaded and given to it, and one that fails is skipped.
    """

    def __init__(
        self, inputs: Sequence[Input], scratch: Path, screen: Callable[[Feed], Any] | None = None
    ) -> None:
        self._inputs, self._screen, self._home = inputs, screen, Path.cwd()
        self._copies = (scratch / f"sample-{id(self)}-{number}.npy" for number in count())
        self._functions: dict[str, Callable[[Path], Any]] = {
            target.name: load_function(target.options.preprocess)
            for target in inputs
            if target.options.preprocess
        }
        self.skipped: list[str] = []

    def index(self, dataset: Dataset) -> list[Sample]:
        found: list[Sample | str] = []
        for read in progress(self._readers(dataset), "Reading the list", None, "line"):
            try:
                found += read()
            except QuantkitError as error:
                if not self._screen:
                    raise
                found.append(str(error))
            capacity.SAMPLES.check(len(found), "the dataset")
        if self._screen:
            found = list(map(self._screened, progress(found, "Screening", len(found), "sample")))
        samples = [
            replace(sample, position=(index, len(found)))
            for index, sample in enumerate(found)
            if isinstance(sample, Sample)
        ]
        faults = [fault for fault in found if isinstance(fault, str)]
        if not samples:
            cause = f"No sample could be read. The first: {faults[0]}" if faults else ""
            raise QuantkitError(cause or "the dataset is empty. Give arrays, feeds or paths.")
        if faults:
            log.warning(
                "Skipped %d of %d samples. The first: %s", len(faults), len(found), faults[0]
            )
        self.skipped += faults
        return _in_one_layout(samples)

    def _screened(self, sample: Sample | str) -> Sample | str:
        try:
            if isinstance(sample, Sample) and self._screen:
                feed = sample.load()
                with located(sample.name):
                    self._screen(feed)
        except QuantkitError as error:
            return str(error)
        return sample

    def _readers(self, dataset: Dataset) -> Iterator[Reader]:
        if isinstance(dataset, Path):
            entries = read_entries(dataset, [i.name for i in self._inputs], bool(self._functions))
            return (partial(self._from_files, entry) for entry in entries)
        items = [dataset] if isinstance(dataset, np.ndarray | Mapping) else dataset
        return (partial(self._from_item, f"item {i}", item) for i, item in enumerate(items))

    def _from_item(self, name: str, item: Any) -> Iterator[Sample]:
        if isinstance(item, str | os.PathLike):
            return self._from_files(Entry((Path(item),), name))
        if isinstance(item, tuple) and len(item) == len(self._inputs):
            item = {target.name: array for target, array in zip(self._inputs, item, strict=True)}
        elif isinstance(item, tuple):
            raise QuantkitError(
                f"{name} is a tuple of {len(item)}, not one array for each of the model's "
                f"{len(self._inputs)} inputs. Leave out labels."
            )
        content = dict(item) if isinstance(item, Mapping) else item
        with located(name):
            found = [array_files.pick(content, i, len(self._inputs) == 1) for i in self._inputs]
            parts = [self._copied(i, array) for i, array in zip(self._inputs, found, strict=True)]
            return _rows(Sample(name, name, parts))

    def _from_files(self, entry: Entry) -> Iterator[Sample]:
        if entry.fault:
            raise QuantkitError(f"{entry.line}: {entry.fault}")
        name = ": ".join(filter(None, [entry.line, ", ".join(map(str, entry.files))]))
        alone = len(entry.files) == len(self._inputs)
        files = entry.files if alone else entry.files * len(self._inputs)
        with located(name):
            parts = tuple(
                self._part(i, file, alone) for i, file in zip(self._inputs, files, strict=True)
            )
            return _rows(Sample(name, entry.files[0].name, parts, label=entry.label))

    def _part(self, target: Input, file: Path, alone: bool) -> InputSource:
        file = self._home / file  # A worker elsewhere has another current folder.
        location = str(file)
        if target.name in self._functions:
            return InputSource(target, location, self._functions[target.name], alone=alone)
        if file.suffix.lower() not in array_files.SUFFIXES:
            if not alone:
                raise QuantkitError(
                    f"the model has {len(self._inputs)} inputs. Give a file for each on the line."
                )
            return InputSource(target, location)
        content = array_files.open_arrays(file)
        array = array_files.pick(content, target, alone)
        array_layout = array_files.find_layout(array.shape, target)
        if array_layout.count > 1 and isinstance(content, dict):
            return self._copied(target, array)
        return InputSource(target, location, array_layout=array_layout, alone=alone)

    def _copied(self, target: Input, array: Array) -> InputSource:
        if array.dtype.hasobject:
            raise QuantkitError("it is not an array of numbers. Give arrays, feeds or paths.")
        spill(file := next(self._copies), array)
        return InputSource(
            target, str(file), array_layout=array_files.find_layout(array.shape, target)
        )


def _rows(sample: Sample) -> Iterator[Sample]:
    counts = {part.array_layout.count if part.array_layout else 1 for part in sample.parts}
    if len(counts) > 1:
        raise QuantkitError(
            f"its inputs hold different numbers of samples, {sorted(counts)}. Make them equal."
        )
    capacity.SAMPLES.check(max(counts))
    if counts == {1}:
        return iter([sample])
    return (
        replace(
            sample, name=f"{sample.name}[{row}]", short_name=f"{sample.short_name}[{row}]", row=row
        )
        for row in range(*counts)
    )


def _in_one_layout(samples: list[Sample]) -> list[Sample]:
    """Where arrays of varying length are stored transposed, a square one among them is too."""
    for index, first in enumerate(samples[0].parts):
        orders = {a.order for sample in samples if (a := sample.parts[index].array_layout)}
        for position, sample in enumerate(samples if len(orders) > 1 else ()):
            if own := (part := sample.parts[index]).array_layout:
                turned = replace(own, order=max(orders))
                if first.target.shape and fits(turned.shape, first.target.shape):
                    parts = list(sample.parts)
                    parts[index] = replace(part, array_layout=turned)
                    samples[position] = replace(sample, parts=parts)
    return samples
