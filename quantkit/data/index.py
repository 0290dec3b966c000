"""Turn a dataset into a list of samples, without keeping any of their values."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.data import arrays
from quantkit.data.functions import load_function
from quantkit.data.inputs import Input
from quantkit.data.listing import Entry, read_entries
from quantkit.data.sample import Part, Sample
from quantkit.errors import QuantkitError, located
from quantkit.parallel import progress

Dataset = Path | Iterable[Any]


class Indexer:
    """Arrays that could not be read twice, or row by row, are copied to `scratch`."""

    def __init__(self, inputs: Sequence[Input], scratch: Path) -> None:
        self._inputs, self._scratch = inputs, scratch
        self._functions: dict[str, Callable[[Path], Any]] = {
            target.name: load_function(target.options.preprocess)
            for target in inputs
            if target.options.preprocess
        }

    def index(self, dataset: Dataset) -> list[Sample]:
        if isinstance(dataset, Path):
            entries = read_entries(dataset, [i.name for i in self._inputs], bool(self._functions))
            listed = progress(entries, "Reading the list", len(entries), "line")
            return [sample for entry in listed for sample in self._from_files(entry)]
        items = [dataset] if isinstance(dataset, np.ndarray | Mapping) else dataset
        samples = [s for i, item in enumerate(items) for s in self._from_item(f"item {i}", item)]
        if not samples:
            raise QuantkitError("the dataset is empty. Give arrays, feeds or paths.")
        return samples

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
            found = [arrays.pick(content, i, len(self._inputs) == 1) for i in self._inputs]
            parts = [self._copied(i, array) for i, array in zip(self._inputs, found, strict=True)]
            return _rows(Sample(name, name, parts))

    def _from_files(self, entry: Entry) -> Iterator[Sample]:
        name = ": ".join(filter(None, [entry.line, ", ".join(map(str, entry.files))]))
        alone = len(entry.files) == len(self._inputs)
        files = entry.files if alone else entry.files * len(self._inputs)
        with located(name):
            parts = [
                self._part(i, file, alone) for i, file in zip(self._inputs, files, strict=True)
            ]
            return _rows(Sample(name, entry.files[0].name, parts, label=entry.label))

    def _part(self, target: Input, file: Path, alone: bool) -> Part:
        if target.name in self._functions:
            return Part(target, file, self._functions[target.name], alone=alone)
        if file.suffix.lower() not in arrays.SUFFIXES:
            if not alone:
                raise QuantkitError(
                    f"the model has {len(self._inputs)} inputs. Give a file for each on the line."
                )
            return Part(target, file)
        content = arrays.open_arrays(file)
        array = arrays.pick(content, target, alone)
        arrangement = arrays.arrange(array.shape, target)
        if arrangement.count > 1 and isinstance(content, dict):
            return self._copied(target, array)
        return Part(target, file, arrangement=arrangement, alone=alone)

    def _copied(self, target: Input, array: Array) -> Part:
        if array.dtype.hasobject:
            raise QuantkitError("it is not an array of numbers. Give arrays, feeds or paths.")
        with tempfile.NamedTemporaryFile(suffix=".npy", dir=self._scratch, delete=False) as file:
            np.save(file, array)
        return Part(target, Path(file.name), arrangement=arrays.arrange(array.shape, target))


def _rows(sample: Sample) -> Iterator[Sample]:
    counts = {part.arrangement.count if part.arrangement else 1 for part in sample.parts}
    if len(counts) > 1:
        raise QuantkitError(
            f"its inputs hold different numbers of samples, {sorted(counts)}. Make them equal."
        )
    if counts == {1}:
        return iter([sample])
    return (
        replace(
            sample, name=f"{sample.name}[{row}]", short_name=f"{sample.short_name}[{row}]", row=row
        )
        for row in range(*counts)
    )
