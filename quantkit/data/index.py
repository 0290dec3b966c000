"""Convert a dataset into a list of samples, without keeping their values in memory."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed, fits
from quantkit.data import array_files, images, recordings
from quantkit.data.audio_inputs import as_plain_waveform
from quantkit.data.batches import Item, labels_of_rows, one_row_each, plain_values, take_apart
from quantkit.data.datasets import Dataset, Subset
from quantkit.data.frames import FrameSaver, warn_of_animations
from quantkit.data.inputs import Input, load_function
from quantkit.data.kinds import ANY, kinds_for, suffix
from quantkit.data.listing import Entry, read_entries, shuffled_indices
from quantkit.data.loaders import Rows, is_loader, items_of, rows_of
from quantkit.data.sample import InputSource, Sample, Truth
from quantkit.errors import SAMPLES, QuantkitError, located
from quantkit.files.folders import spill
from quantkit.formatting import progress

Reader = Callable[[], Iterable[Sample]]

log = logging.getLogger(__name__)


class Indexer:
    """A reader that lists the samples of a dataset.

    Arrays that cannot be read twice, or row by row, are copied to `scratch`. If `screen` is given,
    each sample is loaded and passed to it, and a sample that fails is skipped. `in_sequence`
    says that the samples are the steps of a streaming model.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        scratch: Path,
        screen: Callable[[Feed], Any] | None = None,
        in_sequence: bool = False,
    ) -> None:
        described = (each.options.audio for each in inputs)
        rates = {audio.rate_input: audio.sample_rate for audio in described if audio}
        self._inputs = [each for each in inputs if each.name not in rates]
        self._screen, self._working_folder = screen, Path.cwd()
        self._names = [model_input.name for model_input in self._inputs]
        self._frame_saver = partial(
            FrameSaver, inputs=self._inputs, scratch=scratch, in_sequence=in_sequence
        )
        self._waveforms: dict[str, Input] = {}  # the inputs that got recordings without a front end
        self._copies = (scratch / f"sample-{id(self)}-{number}.npy" for number in count())
        self._functions: dict[str, Callable[[Path], Any]] = {
            model_input.name: load_function(model_input.options.preprocess)
            for model_input in inputs
            if model_input.options.preprocess
        }
        self._rates = [self._constant(x, rates[x.name]) for x in inputs if x.name in rates]
        self.skipped: list[str] = []

    def index(self, dataset: Dataset, limit: int | None = None) -> list[Sample]:
        """Return the samples in list order. Of more than `limit`, a seeded shuffle picks some."""
        rows = rows_of(dataset) if limit else None
        results = [] if rows else self._read_all(dataset, limit if is_loader(dataset) else None)
        total = len(rows.keys if rows else results)
        positions = sorted(shuffled_indices(total)[:limit])
        if rows:
            taken = progress(positions, "Reading the loader", len(positions), "sample")
            results = [self._from_row(rows, position) for position in taken]
        else:
            results = [results[position] for position in positions]
        if self._screen:
            unchecked = progress(results, "Checking samples", len(results), "sample")
            results = [self._screened(result) for result in unchecked]
        samples = [
            replace(sample, position=position, list_size=total)
            for position, sample in zip(positions, results, strict=True)
            if isinstance(sample, Sample)
        ]
        errors = [message for message in results if isinstance(message, str)]
        if not results:
            raise QuantkitError("the dataset is empty. Give arrays, feeds or paths.")
        if not samples:
            raise QuantkitError(f"No sample could be read. The first: {errors[0]}")
        if errors:
            log.warning(
                "Skipped %d of %d samples. The first: %s", len(errors), len(results), errors[0]
            )
        self.skipped += errors
        _check_white_levels(samples)
        warn_of_animations(samples)
        for index in range(len(self._inputs)):
            samples = _with_one_layout(samples, index)
        return samples

    def with_labels(self, samples: Sequence[Sample], labels: Sequence[Any]) -> list[Sample]:
        """Give each sample the label at its position in the dataset."""
        if len(labels) != samples[0].list_size:
            raise QuantkitError(
                f"labels= has {len(labels)} labels for {samples[0].list_size} samples. Give one "
                "for each sample of eval_dataset, or of dataset if there is none."
            )
        if doubts := [sample.order_doubt for sample in samples if sample.order_doubt]:
            raise QuantkitError(
                f"labels=: their order is unclear: {doubts[0]}. Give the samples as a list."
            )
        return [self._labelled(each, plain_values(labels[each.position])) for each in samples]

    def _read_all(self, dataset: Dataset, most: int | None) -> list[Sample | str]:
        results: list[Sample | str] = []
        for read in progress(self._readers(dataset), "Reading the list", None, "line"):
            if most and len(results) >= most:
                log.warning(
                    "This loader can only be read in order, so its first %d samples are taken. "
                    "They should be shuffled.",
                    len(results),
                )
                break
            results += self._tried(read)
            SAMPLES.check(len(results), "the dataset")
        return results

    def _tried(self, read: Reader) -> list[Sample | str]:
        """Return the samples. One that is skipped leaves its error message."""
        try:
            samples = list(read())
        except QuantkitError as error:
            if not self._screen:
                raise
            return [str(error)]
        if self._rates:
            samples = [replace(each, parts=[*each.parts, *self._rates]) for each in samples]
        return list(samples)

    def _from_row(self, rows: Rows, position: int) -> Sample | str:
        name = f"item {position}"
        frames = self._frame_saver([])
        sample, *more = self._tried(lambda: self._from_item(name, rows.item(position), frames))
        if more:
            raise QuantkitError(f"{name} holds several samples. Give list(loader) to take all.")
        return sample

    def _screened(self, sample: Sample | str) -> Sample | str:
        """Return the sample if it loads and passes the screen, or else the error message."""
        try:
            if isinstance(sample, Sample) and self._screen:
                feed = sample.load()
                with located(sample.name):
                    self._screen(feed)
        except QuantkitError as error:
            return str(error)
        return sample

    def _readers(self, dataset: Dataset) -> Iterator[Reader]:
        if isinstance(dataset, Subset | Path):
            entries = self._entries(dataset)
            frames = self._frame_saver([entry.files[0] for entry in entries if entry.files])
            return (partial(self._from_files, entry, frames) for entry in entries)
        is_one = isinstance(dataset, np.ndarray | Mapping)
        items = [dataset] if is_one else items_of(dataset)
        listed = dataset if isinstance(dataset, list | tuple) else ()
        frames = self._frame_saver([Path(x) for x in listed if isinstance(x, str | os.PathLike)])
        return (partial(self._from_item, f"item {i}", x, frames) for i, x in enumerate(items))

    def _entries(self, dataset: Subset | Path) -> Sequence[Entry]:
        if isinstance(dataset, Subset):
            return dataset.entries
        kinds = ANY if self._functions else kinds_for(self._inputs)
        return list(read_entries(dataset, self._names, kinds))

    def _from_item(self, name: str, given: Any, frames: FrameSaver) -> list[Sample]:
        with located(name):
            item = take_apart(given, self._names)
        if isinstance(item.inputs, str | os.PathLike):
            samples = list(self._from_files(Entry((Path(item.inputs),), name), frames))
        else:
            samples = self._from_arrays(name, item)
        if samples[0].origin:  # Each clip or frame has the label of its file.
            return [self._labelled(sample, plain_values(item.label)) for sample in samples]
        with located(name):
            return list(map(self._labelled, samples, labels_of_rows(item.label, len(samples))))

    def _from_arrays(self, name: str, item: Item) -> list[Sample]:
        with located(name):
            exclusive = len(self._inputs) == 1
            arrays = [array_files.pick(item.inputs, each, exclusive) for each in self._inputs]
            if item.is_batch:
                arrays = one_row_each(arrays, self._inputs, item.label)
            parts = list(map(self._copy_to_scratch, self._inputs, arrays))
            return list(_split_rows(Sample(name, name, parts)))

    def _labelled(self, sample: Sample, label: Any) -> Sample:
        if label is None:
            return sample
        truth = Truth(label)
        if isinstance(label, np.ndarray) and not label.dtype.hasobject:
            truth = Truth(file=(file := next(self._copies)))
            spill(file, label)
        return replace(sample, label=truth.text, truth=truth)

    def _from_files(self, entry: Entry, frames: FrameSaver) -> Iterable[Sample]:
        if entry.error:
            raise QuantkitError(": ".join(filter(None, [entry.line, entry.error])))
        name = ": ".join(filter(None, [entry.line, ", ".join(map(str, entry.files))]))
        exclusive = len(entry.files) == len(self._inputs)
        files = entry.files if exclusive else entry.files * len(self._inputs)
        with located(name):
            parts = tuple(
                self._input_source(model_input, file, exclusive)
                for model_input, file in zip(self._inputs, files, strict=True)
            )
            sample = Sample(
                name,
                entry.files[0].name,
                parts,
                label=entry.label,
                order_doubt=entry.order_doubt,
                label_doubt=entry.label_doubt,
                origin=next((part.location for part in parts if part.clips), ""),
            )
            return list(frames.split(sample)) if frames.splits(sample) else _split_rows(sample)

    def _input_source(self, model_input: Input, file: Path, exclusive: bool) -> InputSource:
        file = self._working_folder / file  # A remote worker has a different current folder.
        location = str(file)
        if model_input.name in self._functions:
            function = self._functions[model_input.name]
            return InputSource(model_input, location, function, exclusive=exclusive)
        if file.suffix.lower() not in array_files.SUFFIXES:
            if not exclusive:
                raise QuantkitError(
                    f"the model has {len(self._inputs)} inputs. Give a file for each on the line."
                )
            if model_input.options.audio or suffix(file) in recordings.SUFFIXES:
                return self._recording(model_input, file)
            return InputSource(model_input, location)
        content = array_files.open_arrays(file)
        array = array_files.pick(content, model_input, exclusive)
        array_layout = array_files.find_layout(array.shape, model_input)
        if array_layout.count > 1 and isinstance(content, dict):
            return self._copy_to_scratch(model_input, array)
        return InputSource(model_input, location, array_layout=array_layout, exclusive=exclusive)

    def _recording(self, model_input: Input, file: Path) -> InputSource:
        if not model_input.options.audio:
            rate, name = recordings.sample_rate(file), model_input.name
            model_input = self._waveforms.get(name) or as_plain_waveform(model_input, rate)
            self._waveforms[name] = model_input
            if model_input.options.audio and model_input.options.audio.sample_rate != rate:
                raise QuantkitError(
                    f"it has {rate} samples a second, unlike the recordings before it. Give the "
                    "model's rate, as in --audio sample-rate=16000."
                )
        assert model_input.options.audio
        clips = recordings.clip_count(file, model_input.options.audio)
        return InputSource(model_input, str(file), clips=clips)

    def _constant(self, model_input: Input, value: int) -> InputSource:
        values = np.full([size or 1 for size in model_input.shape or ()], value)
        return replace(self._copy_to_scratch(model_input, values), is_state=True)

    def _copy_to_scratch(self, model_input: Input, array: Array) -> InputSource:
        if array.dtype.hasobject:
            raise QuantkitError("it is not an array of numbers. Give arrays, feeds or paths.")
        file = next(self._copies)
        spill(file, array)
        array_layout = array_files.find_layout(array.shape, model_input)
        return InputSource(model_input, str(file), array_layout=array_layout)


def _split_rows(sample: Sample) -> Iterator[Sample]:
    """Split a sample whose files hold several rows or clips into a sample for each."""
    counts = {part.rows for part in sample.parts}
    if len(counts) > 1:
        raise QuantkitError(
            f"its inputs hold different numbers of samples, {sorted(counts)}. Make them equal."
        )
    [rows] = counts
    SAMPLES.check(rows)
    if rows == 1:
        return iter([sample])
    return (
        replace(
            sample, name=f"{sample.name}[{row}]", short_name=f"{sample.short_name}[{row}]", row=row
        )
        for row in range(rows)
    )


def _check_white_levels(samples: Sequence[Sample]) -> None:
    """Check each input's images, in a shuffled order: a list may begin with its darkest."""
    order = shuffled_indices(len(samples))
    for index, first in enumerate(samples[0].parts):
        if not first.model_input.options.white_level:
            parts = (samples[position].parts[index] for position in order)
            images.check_white_level(part.file for part in parts if part.is_image)


def _with_one_layout(samples: list[Sample], index: int) -> list[Sample]:
    """Treat an input's square arrays as transposed if its others, of varying length, are."""
    layouts = (sample.parts[index].array_layout for sample in samples)
    orders = {layout.order for layout in layouts if layout}
    if len(orders) < 2:
        return samples
    return [_transposed(sample, index, max(orders)) for sample in samples]


def _transposed(sample: Sample, index: int, order: tuple[int, ...]) -> Sample:
    """Return the sample with one input's array read in this order, if it fits that way."""
    parts, part = list(sample.parts), sample.parts[index]
    if part.array_layout and part.model_input.shape:
        layout = replace(part.array_layout, order=order)
        if fits(layout.shape, part.model_input.shape):
            parts[index] = replace(part, array_layout=layout)
    return replace(sample, parts=parts)
