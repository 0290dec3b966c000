"""The error of a whole tensor, of its named parts, and of slices of channels with a similar range.

A single figure for a decoded detector's output reflects only its pixel coordinates. They can reach
46 dB while every score is 0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Difference, by_channel
from quantkit.engine.losses import ChannelSlice, NamedPart, TensorLoss
from quantkit.tasks.task import OutputPart

RANGE_RATIO = 16  # adjacent channels whose ranges differ by more are in different slices
MOST_SLICES = 8  # more slices than this are random variation, and none is reported
MOST_CHANNELS = 4096
GAP_RATIO = 4  # between the ranges of two kinds of value whose channels are interleaved
LEAST_SHARE = 1 / 64  # Fewer narrow channels in a long feature vector are only unused ones.
# A channel is also unused if its range is this small a part of the widest: alone, or among others.
UNUSED_ALONE, UNUSED = 1e-3, 1e-6
FEWEST_VALUES = 8  # Fewer may all be small by chance.
BANDS = 6  # into which an axis is cut, to find a range that changes gradually


@dataclass(frozen=True)
class ChannelSums:
    """The sums and the range of each channel along one axis."""

    energies: Array  # 3 x channels: of the signal, of the noise, and of the actual values
    below: Array  # the negated minimum of the expected values
    above: Array  # their maximum

    @classmethod
    def of(cls, expected: Array, actual: Array, axis: int) -> Self:
        expected, actual = _finite_rows(expected, axis), _finite_rows(actual, axis)
        energies = [np.einsum("ij,ij->i", x, x) for x in (expected, expected - actual, actual)]
        return cls(np.stack(energies), -expected.min(axis=1), expected.max(axis=1))

    def __len__(self) -> int:
        return len(self.above)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.energies + other.energies,
            np.maximum(self.below, other.below),
            np.maximum(self.above, other.above),
        )

    @property
    def are_scores(self) -> Array:
        return np.asarray((self.below <= 0) & (self.above <= 1))

    @property
    def ranges(self) -> Array:
        """All probabilities count as equally wide, even if some classes are very rare."""
        return np.where(self.are_scores, 1, np.maximum(self.below, self.above))


@dataclass(frozen=True)
class ErrorSums:
    """Signal and error energy of one tensor, summed over samples, in total and per channel.

    The channels may lie along any axis, so the sums are kept for each.
    """

    whole: Difference = field(default_factory=Difference)
    by_axis: dict[int, ChannelSums] = field(default_factory=dict)
    parts: Sequence[OutputPart] = ()

    @classmethod
    def of(
        cls,
        expected: Array,
        actual: Array,
        by_channel: bool = True,
        are_ids: bool = False,
        parts: Sequence[OutputPart] = (),
        object_cells: Array | None = None,
        row_axis: int | None = None,
    ) -> Self:
        """The `row_axis` of a set has no channels, because the order of its rows means nothing."""
        if are_ids:
            return cls(Difference.between_ids(expected, actual))
        whole = Difference.between(expected, actual)
        if not (by_channel and expected.size and np.isfinite(whole.noise)):
            return cls(whole, parts=parts)
        if object_cells is not None:
            expected = _at_objects(expected, parts, object_cells)
            actual = _at_objects(actual, parts, object_cells)
        named_axes = {part.axis for part in parts}
        by_axis = {}
        for axis, size in enumerate(expected.shape):
            has_channels = 1 < size <= MOST_CHANNELS and axis != row_axis
            if has_channels or axis in named_axes:
                by_axis[axis] = ChannelSums.of(expected, actual, axis)
        return cls(whole, by_axis, parts)

    def __add__(self, other: Self) -> Self:
        """An axis whose size differs between samples has no channels."""
        if self._is_empty:
            return other
        if other._is_empty:
            return self
        by_axis = {}
        for axis, sums in self.by_axis.items():
            if len(sums) == len(other.by_axis.get(axis, ())):
                by_axis[axis] = sums + other.by_axis[axis]
        return type(self)(self.whole + other.whole, by_axis, self.parts)

    def loss(self, name: str) -> TensorLoss:
        """Return the figures of the tensor, of its channel slices and of its named parts."""
        whole = self.whole
        slices = []
        for axis in sorted(self.by_axis):
            slices += self._slices(axis)
        return TensorLoss(
            name=name,
            sqnr_db=whole.sqnr_db,
            cosine=whole.cosine,
            worst_error=whole.worst,
            runs=slices,
            named_parts=list(self._named_parts()),
            equal_share=whole.cosine if whole.of_ids else None,
            id_count=whole.count if whole.of_ids else 0,
        )

    @property
    def _is_empty(self) -> bool:
        """Whether neither model had any value, as behind a filter that passed no row."""
        return not self.whole.count and self.whole.noise == 0

    def _slices(self, axis: int) -> list[ChannelSlice]:
        sums = self.by_axis[axis]
        starts = _slice_starts(sums)
        if len(starts) >= MOST_SLICES:
            starts = []
        spans = [range(first, end) for first, end in pairwise([0, *starts, len(sums)])]
        slices = [self._slice(axis, span) for span in spans] if starts else []
        values_per_channel = self.whole.count // len(sums)
        for channels in _hidden_groups(sums.ranges, spans, values_per_channel):
            figures = self._slice(axis, channels)
            is_interleaved = channels[-1] - channels[0] >= len(channels)
            if figures and is_interleaved:
                figures = figures.model_copy(update={"channels": channels})
            slices.append(figures)
        return [figures for figures in slices if figures]

    def _named_parts(self) -> Iterator[NamedPart]:
        for part in self.parts:
            figures = None
            if not np.isfinite(self.whole.noise):  # It is listed, so that a limit on it fails.
                figures = _unmeasured(part)
            elif part.axis in self.by_axis:
                figures = self._slice(part.axis, part.channels)
            if figures:
                yield NamedPart(name=part.name, channel_count=len(part.channels), **dict(figures))

    def _slice(self, axis: int, channels: Sequence[int]) -> ChannelSlice | None:
        """Return the figures of these channels, or None if they are always zero in float."""
        sums = self.by_axis[axis]
        difference = Difference(*sums.energies.take(channels, axis=1).sum(axis=1))
        if not difference.signal > 0:
            return None
        return ChannelSlice(
            axis=axis,
            first=min(channels),
            last=max(channels),
            low=-sums.below.take(channels).max(),
            high=sums.above.take(channels).max(),
            sqnr_db=difference.sqnr_db,
            cosine=difference.cosine,
        )


def _unmeasured(part: OutputPart) -> ChannelSlice:
    first, last = min(part.channels), max(part.channels)
    return ChannelSlice(
        axis=part.axis, first=first, last=last, low=None, high=None, sqnr_db=None, cosine=None
    )


def _at_objects(array: Array, parts: Sequence[OutputPart], object_cells: Array) -> Array:
    """Return a copy in which the parts that only an object has are zero on the background."""
    array = array.copy()
    for part in parts:
        if part.only_at_objects:
            view = np.moveaxis(array, part.axis, 0)
            view[list(part.channels)] *= np.moveaxis(object_cells, part.axis, 0)
    return array


def _hidden_groups(
    ranges: Array, spans: Sequence[range], values_per_channel: int
) -> Iterator[list[int]]:
    """Yield each group of narrow channels that lie among far wider ones, in whatever pattern.

    A gap in the sorted ranges sets a group apart. A spread without a gap is one kind of value.
    """
    widest_near = np.concatenate([np.full(len(span), ranges[span].max()) for span in spans])
    shares = ranges / widest_near
    order = np.argsort(ranges, kind="stable")
    gaps = np.flatnonzero(ranges[order[1:]] > GAP_RATIO * ranges[order[:-1]])
    for group in np.split(order, gaps + 1)[:-1]:
        unused = UNUSED if len(group) > 1 else UNUSED_ALONE
        hidden = np.sort(group[(unused < shares[group]) & (shares[group] < 1 / RANGE_RATIO)])
        is_common = len(hidden) >= len(ranges) * LEAST_SHARE
        if is_common and len(hidden) * values_per_channel >= FEWEST_VALUES:
            yield hidden.tolist()


def _slice_starts(sums: ChannelSums) -> list[int]:
    """Return the channels at which a new slice starts."""
    log_ranges = np.log(sums.ranges)
    # A single outlier between two similar channels is ignored, unless it is an active score.
    smoothed = np.median([log_ranges[:-2], log_ranges[1:-1], log_ranges[2:]], axis=0)
    is_active_score = sums.are_scores & (sums.above > 0.1)
    log_ranges[1:-1] = np.where(is_active_score[1:-1], 0, smoothed)
    starts = np.flatnonzero(np.abs(np.diff(log_ranges)) > np.log(RANGE_RATIO)) + 1
    medians = [np.median(part) for part in np.split(log_ranges, starts)]
    jumps = starts[np.abs(np.diff(medians)) > np.log(RANGE_RATIO)].tolist()
    return jumps or _band_starts(log_ranges)


def _band_starts(log_ranges: Array) -> list[int]:
    """Return the starts of slices along an axis whose range fades slowly, as in a spectrum."""
    if len(log_ranges) < 4 * BANDS:
        return []
    bands = np.array_split(log_ranges, BANDS)
    peaks = np.array([band.max() for band in bands])
    levels = (peaks.max() - peaks) // np.log(RANGE_RATIO)
    ends = np.cumsum([len(band) for band in bands])
    return [int(end) for end in ends[:-1][np.diff(levels) != 0]]


def _finite_rows(array: Array, axis: int) -> Array:
    rows: Array = by_channel(array, axis).astype(float)
    if not np.isfinite(array).all():
        rows[~np.isfinite(rows)] = 0
    return rows
