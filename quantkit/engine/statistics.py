"""Mergeable statistics of a tensor, and their file. Their size does not depend on the samples."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel
from typing_extensions import Self

from quantkit.arrays import Array, coprime_stride, other_axes
from quantkit.data.array_files import open_arrays
from quantkit.errors import QuantkitError
from quantkit.files.folders import clear_abandoned, scratch_folder
from quantkit.quant.observers import Distribution

SUBSAMPLE = 4096  # the approximate number of values taken from each sample
DENSE_RANGE = 4  # `Statistics.mapped` evaluates a function densely up to this magnitude

MANTISSA_BITS = 6  # that tell a histogram's bins apart
OCTAVES = 20
BINS = OCTAVES << MANTISSA_BITS
_SHIFT = 23 - MANTISSA_BITS  # turns the bits of a float32 into the key of its bin
_MAGNITUDE = 0x7FFFFFFF  # all bits of a float32 but its sign
LARGEST_KEY = _MAGNITUDE >> _SHIFT

VERSION = 1


@dataclass(frozen=True)
class Histogram:
    """Counts of values in logarithmic bins. A bin's key is a float32's exponent and first bits.

    The bins are fixed, so histograms merge exactly and in any order. Only `OCTAVES` powers of two
    below the largest magnitude are kept; smaller values count as zero.
    """

    top: int  # the key of the first bin, which holds the largest magnitudes
    counts: Array  # a positive and a negative row; by descending magnitude, with zero last

    @classmethod
    def of(cls, values: Array, largest: float, weight: int = 1) -> Self:
        """Count each value `weight` times. No magnitude may exceed `largest`."""
        top = _top_key(largest)
        counts = np.bincount(_bin_indices(values, top), minlength=2 * (BINS + 1))
        return cls(top, counts.reshape(2, -1) * weight)

    @classmethod
    def empty(cls, largest: float) -> Self:
        return cls(_top_key(largest), np.zeros((2, BINS + 1), np.int64))

    def mapped(self, function: Callable[[Array], Array], low: float, high: float) -> Self:
        """Return the histogram of `function(value)`, which lies between `low` and `high`."""
        results = function(self.centres().ravel()).clip(low, high)
        top = _top_key(max(-low, high))
        indices = _bin_indices(results, top)
        counts = np.bincount(indices, self.counts.ravel(), 2 * (BINS + 1))
        return type(self)(top, counts.astype(np.int64).reshape(2, -1))

    def __add__(self, other: Self) -> Self:
        high, low = (self, other) if self.top >= other.top else (other, self)
        gap = min(high.top - low.top, BINS)
        counts = high.counts.copy()
        counts[:, gap:BINS] += low.counts[:, : BINS - gap]
        counts[:, BINS] += low.counts[:, BINS - gap :].sum(axis=1)
        return type(self)(high.top, counts)

    def centres(self) -> Array:
        """Return the value in the middle of each bin, in the shape of `counts`."""
        keys = self.top - np.arange(BINS, dtype=np.int32)
        bits = (keys << _SHIFT) + (1 << _SHIFT) // 2
        magnitudes = np.append(bits.view(np.float32).astype(float), 0)
        return np.stack([magnitudes, -magnitudes])


class TensorSummary(NamedTuple):
    """Per-channel min/max and a strided subsample of one tensor, for one sample or one batch."""

    lows: Array  # samples x channels
    highs: Array
    subsample: Array
    stride: int

    @classmethod
    def of(
        cls,
        values: Array,
        channel_axis: int | None = None,
        offset: int = 0,
        subsample: int = SUBSAMPLE,
        samples: int = 1,
    ) -> Self:
        """`subsample` is the number of values to take from each sample."""
        apart = values.reshape(samples, -1, *values.shape[1:]) if samples > 1 else values[None]
        others = tuple(axis + 1 for axis in other_axes(values.ndim, channel_axis))
        lows, highs = apart.min(others, initial=np.inf), apart.max(others, initial=-np.inf)
        stride = coprime_stride(values.size, subsample * samples)
        picked = values.ravel()[offset % stride :: stride].copy()
        return cls(lows.reshape(samples, -1), highs.reshape(samples, -1), picked, stride)


@dataclass(frozen=True)
class Statistics:
    """Per-channel min/max and two histograms of one tensor, over many samples."""

    lows: Array  # exact, for each channel; NaN if any value was
    highs: Array
    sampled: Histogram  # of a strided subsample, with counts scaled up to the whole tensor
    peaks: Histogram  # of each channel's min and max in each sample

    @classmethod
    def of(cls, values: Array, channel_axis: int | None = None) -> Self:
        return cls.of_summaries([TensorSummary.of(values, channel_axis)])

    @classmethod
    def of_summaries(cls, summaries: Sequence[TensorSummary]) -> Self:
        """Return the merged statistics of the summaries. This is faster than adding one by one."""
        extremes = _extremes(summaries)
        lows, highs = extremes[0].min(axis=0), extremes[1].max(axis=0)
        finite = summaries
        if not np.isfinite(extremes).all():
            finite = [each for each in summaries if np.isfinite(_extremes([each])).all()]
            extremes = _extremes(finite) if finite else np.empty(0)
        largest = np.abs(extremes).max(initial=0)
        sampled = Histogram.empty(largest)
        for stride in {summary.stride for summary in finite}:
            values = np.concatenate([each.subsample for each in finite if each.stride == stride])
            if np.isnan(values.min(initial=0)):  # onnxruntime's reductions may ignore a NaN.
                lows[:] = np.nan
            else:
                sampled += Histogram.of(values, largest, stride)
        return cls(lows, highs, sampled, Histogram.of(extremes.ravel(), largest))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
            self.sampled + other.sampled,
            self.peaks + other.peaks,
        )

    def mapped(self, function: Callable[[Array], Array]) -> Self:
        """Return the statistics of `function(value)`.

        Each channel is assumed to contain every value between its min and max.
        """
        if not np.isfinite([self.low, self.high]).all():
            return self
        # An activation function bends near 0, so the points are dense there.
        dense = np.linspace(-DENSE_RANGE, DENSE_RANGE, 2049, dtype=np.float32)
        points = np.union1d(dense, np.linspace(self.low, self.high, 256, dtype=np.float32))
        results, ends = function(points), function(np.stack([self.lows, self.highs]))
        # Each channel has a run of the points. `reduceat` also reduces the gaps between the runs.
        first, end = points.searchsorted(self.lows), points.searchsorted(self.highs, "right")
        bounds, results = np.stack([first, end], axis=1).ravel(), np.append(results, results[-1])
        inner = [each.reduceat(results, bounds)[::2] for each in (np.minimum, np.maximum)]
        extremes = np.concatenate([ends, np.where(first < end, inner, ends)])
        lows, highs = extremes.min(axis=0), extremes.max(axis=0)
        low, high = min(lows.min(), 0), max(highs.max(), 0)
        sampled = self.sampled.mapped(function, low, high)
        return type(self)(lows, highs, sampled, self.peaks.mapped(function, low, high))

    def extended_to(self, whole: Self, factors: Array, share: float = 1) -> Self:
        """Extend these statistics, which are of a subset of the samples, to all samples.

        `self` was observed after the channels were scaled by `factors`, and `whole` on all samples
        before that. The result covers the scaled min/max of `whole`, and has about `share`
        of its count.
        """
        subset_count = int(self.sampled.counts.sum())
        whole_count = share * int(whole.sampled.counts.sum())
        if whole_count <= subset_count or factors.size not in (1, whole.lows.size):
            return self
        extremes = (np.stack([whole.lows, whole.highs]) * factors.ravel()).astype(np.float32)
        largest = np.abs(extremes).max()
        # The other samples are taken to be copies of the subset, in bins that reach the extremes.
        copies = round(whole_count / max(subset_count, 1)) - 1
        sampled = Histogram(self.sampled.top, self.sampled.counts * copies)
        sampled += Histogram.empty(largest)
        peaks = Histogram(self.peaks.top, self.peaks.counts * copies)
        peaks += Histogram.of(extremes.ravel(), largest)
        return self + type(self)(extremes[0], extremes[1], sampled, peaks)

    def extended_to_channels(self, whole: Self, channels: Array) -> Self:
        """Like `extended_to`, for a tensor that holds the channels of `whole` in this mask."""
        if whole.lows.size != channels.size or self.lows.size != channels.sum():
            return self
        part = replace(whole, lows=whole.lows[channels], highs=whole.highs[channels])
        return self.extended_to(part, np.ones(1), float(channels.mean()))

    @property
    def low(self) -> float:
        return float(self.lows.min(initial=0))

    @property
    def high(self) -> float:
        return float(self.highs.max(initial=0))

    @property
    def is_empty(self) -> bool:
        """Whether no sample had a value in the tensor."""
        return bool((self.lows > self.highs).all())

    def distribution(self) -> Distribution:
        """Return the distribution of the values.

        The subsample misses rare values, so each tail's count is raised to at least the number of
        peaks in that tail.
        """
        tails = self.sampled.counts.cumsum(axis=1)
        tails[:, :-1] = np.maximum(tails, self.peaks.counts.cumsum(axis=1))[:, :-1]
        counts = np.diff(tails, axis=1, prepend=0).clip(0)
        values = self.sampled.centres().clip(self.low, self.high)
        return Distribution.of(values.ravel(), counts.ravel(), self.low, self.high)


class Origin(BaseModel):
    """Digests of the model and the samples from which the statistics were collected."""

    model: str
    preprocessing: str
    listing: str  # of the sample list; the same on any machine that has these samples
    # Each of the rest is None if it is not known.
    paths: str | None = None  # of the list's full paths; the same if the samples were edited
    contents: str | None = None  # of the samples to observe; it shows whether a checkpoint is stale
    functions: str | None = None  # of the source files of --preprocess


@dataclass(frozen=True)
class StatisticsFile:
    """The contents of a statistics file."""

    origin: Origin
    positions: frozenset[int]  # the indices of the observed samples in the sample list
    statistics: Mapping[str, Statistics]
    digests: frozenset[str] | None = None  # of the samples; None if not known, as in a checkpoint
    function_digests: frozenset[str] | None = None  # of the feeds that --preprocess made


def write_statistics(path: Path, observed: StatisticsFile) -> None:
    """Write the file atomically: completely, or not at all."""
    prefix = f".{path.name}.quantkit-"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        clear_abandoned(path.parent, prefix)
        with scratch_folder(path.parent, prefix) as staging:
            with (staging / "new").open("wb") as file:
                np.savez_compressed(file, **_arrays(observed))
                os.fsync(file.fileno())
            (staging / "new").replace(path)
    except OSError as error:
        raise QuantkitError(
            f"cannot write {path}: {error.strerror}. Fix the cause and try again."
        ) from error


def read_statistics(path: Path) -> StatisticsFile:
    if not path.is_file():
        raise QuantkitError(f"{path}: no such statistics file. Check the path.")
    try:
        arrays = dict(open_arrays(path))
        header = json.loads(arrays["header"].tobytes())
        if header["version"] <= VERSION:
            return _contents(_Header.model_validate(header), arrays)
    except (QuantkitError, ValueError, KeyError, TypeError, IndexError, RecursionError) as error:
        raise QuantkitError(
            f"{path}: is damaged, or was not written by `quantkit observe`."
        ) from error
    raise QuantkitError(f"{path} was written by a newer quantkit. Upgrade to read it.")


def _extremes(summaries: Sequence[TensorSummary]) -> Array:
    """Return the lows and the highs, as 2 x samples x channels."""
    return np.concatenate([(each.lows, each.highs) for each in summaries], axis=1)


def _top_key(largest: float) -> int:
    """Return the key of the first bin, in a histogram that must hold this magnitude."""
    return max(int(np.float32(largest).view(np.int32) & _MAGNITUDE) >> _SHIFT, BINS)


def _bin_indices(values: Array, top: int) -> Array:
    """Return each value's index into the flattened counts of a histogram with this first key."""
    bits = np.ascontiguousarray(values, np.float32).view(np.int32)
    indices: Array = (bits & _MAGNITUDE) >> _SHIFT
    np.subtract(top, indices, out=indices)
    np.minimum(indices, BINS, out=indices)
    indices += (bits >> 31) & (BINS + 1)  # Negative values go to the second row.
    return indices


class _Header(BaseModel):
    format: Literal["quantkit.statistics"]
    version: int = VERSION
    origin: Origin
    tensors: list[str]


def _arrays(observed: StatisticsFile) -> dict[str, Any]:
    """The tensors follow each other in each array, in the header's order."""
    header = _Header(
        format="quantkit.statistics", origin=observed.origin, tensors=list(observed.statistics)
    )
    tensors = list(observed.statistics.values())
    histograms = [histogram for each in tensors for histogram in (each.sampled, each.peaks)]
    extremes = [[each.lows, each.highs] for each in tensors]
    arrays = {
        "header": np.frombuffer(header.model_dump_json().encode(), np.uint8),
        "positions": np.array(sorted(observed.positions), np.int64),
        "channels": np.array([len(each.lows) for each in tensors], np.int64),
        "extremes": np.hstack([np.zeros((2, 0), np.float32), *extremes]),
        "tops": np.array([histogram.top for histogram in histograms], np.int64),
        "counts": np.array([histogram.counts for histogram in histograms], np.int64),
    }
    if observed.digests is not None:
        arrays["digests"] = np.array(sorted(observed.digests), np.bytes_)
    if observed.function_digests is not None:
        arrays["function_digests"] = np.array(sorted(observed.function_digests), np.bytes_)
    return arrays


def _contents(header: _Header, arrays: Mapping[str, Array]) -> StatisticsFile:
    if not _is_consistent(arrays):
        raise ValueError("the arrays do not fit together")
    return StatisticsFile(
        header.origin,
        positions=frozenset(arrays["positions"].tolist()),
        statistics=_statistics(header, arrays),
        digests=_texts(arrays.get("digests")),
        function_digests=_texts(arrays.get("function_digests")),
    )


def _texts(array: Array | None) -> frozenset[str] | None:
    return None if array is None else frozenset(map(bytes.decode, array))


def _is_consistent(arrays: Mapping[str, Array]) -> bool:
    positions, channels, counts = arrays["positions"], arrays["channels"], arrays["counts"]
    extremes, tops = arrays["extremes"], arrays["tops"]
    return bool(
        all(array.dtype == np.int64 for array in (positions, channels, counts, tops))
        and all(array.min(initial=0) >= 0 for array in (positions, counts))
        and ((tops >= BINS) & (tops <= LARGEST_KEY)).all()
        and (positions.ndim, channels.ndim) == (1, 1)
        and channels.min(initial=1) > 0
        and extremes.dtype.kind == "f"
        and extremes.shape == (2, channels.sum())
    )


def _statistics(header: _Header, arrays: Mapping[str, Array]) -> dict[str, Statistics]:
    count = len(header.tensors)
    extremes = np.split(arrays["extremes"], np.cumsum(arrays["channels"]), axis=1)[:-1]
    tops = arrays["tops"].reshape(count, 2)
    counts = arrays["counts"].reshape(count, 2, 2, BINS + 1)
    statistics = {}
    for name, (lows, highs), top, pair in zip(header.tensors, extremes, tops, counts, strict=True):
        sampled, peaks = map(Histogram, top.tolist(), pair)
        statistics[name] = Statistics(lows, highs, sampled, peaks)
    return statistics
