"""What is kept of one tensor's values, whatever the number of samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from quantkit.observers.distribution import Distribution
from quantkit.observers.histogram import Histogram
from quantkit.utils.arrays import Array, coprime_stride

SUBSAMPLE = 4096
CLOSE = 4


class TensorSummary(NamedTuple):
    """What is taken of one sample's tensor."""

    lows: Array  # of each channel
    highs: Array
    subsample: Array
    stride: int

    @classmethod
    def of(cls, values: Array, channel_axis: int | None = None, offset: int = 0) -> Self:
        others = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
        lows, highs = values.min(others, initial=np.inf), values.max(others, initial=-np.inf)
        stride = coprime_stride(values.size, SUBSAMPLE)
        return cls(lows, highs, values.ravel()[offset % stride :: stride].copy(), stride)


@dataclass(frozen=True)
class Statistics:
    lows: Array  # exact, for each channel; NaN if any value was
    highs: Array
    sampled: Histogram  # of a strided subsample, scaled up to the whole
    peaks: Histogram  # of each channel's extremes in each sample

    @classmethod
    def of(cls, values: Array, channel_axis: int | None = None) -> Self:
        return cls.of_summaries([TensorSummary.of(values, channel_axis)])

    @classmethod
    def of_summaries(cls, summaries: Sequence[TensorSummary]) -> Self:
        """The sum of each one's statistics, with less work."""
        ends = np.array([(each.lows.ravel(), each.highs.ravel()) for each in summaries])
        lows, highs = ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)
        is_sound = np.isfinite(ends).all(axis=(1, 2))
        largest = np.abs(ends[is_sound]).max(initial=0)
        sampled = Histogram.of(lows[:0], largest)
        sound = [each for each, flag in zip(summaries, is_sound, strict=True) if flag]
        for stride in {each.stride for each in sound}:
            values = np.concatenate([each.subsample for each in sound if each.stride == stride])
            if np.isnan(values.min(initial=0)):  # onnxruntime's reductions may pass over a NaN.
                lows[:] = np.nan
            else:
                sampled += Histogram.of(values, largest, stride)
        return cls(lows, highs, sampled, Histogram.of(ends[is_sound].ravel(), largest))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
            self.sampled + other.sampled,
            self.peaks + other.peaks,
        )

    def mapped(self, function: Callable[[Array], Array]) -> Self:
        """Of `function(value)`, taking each channel to have every value between its extremes."""
        if not np.isfinite([self.low, self.high]).all():
            return self
        # An activation turns near 0, so that is where it is looked at closely.
        close = np.linspace(-CLOSE, CLOSE, 2049, dtype=np.float32)
        points = np.concatenate([close, np.linspace(self.low, self.high, 256, dtype=np.float32)])
        results, ends = function(points), function(np.stack([self.lows, self.highs]))
        inside = (self.lows[:, None] <= points) & (points <= self.highs[:, None])
        lows = np.minimum(ends.min(axis=0), np.where(inside, results, np.inf).min(axis=1))
        highs = np.maximum(ends.max(axis=0), np.where(inside, results, -np.inf).max(axis=1))
        span = min(lows.min(), 0), max(highs.max(), 0)
        return type(self)(
            lows, highs, *(h.mapped(function, *span) for h in (self.sampled, self.peaks))
        )

    def standing_for(self, whole: Self, factors: Array) -> Self:
        """These are of some samples after scaling, and `whole` is of all, before it."""
        some, everything = (int(each.sampled.counts.sum()) for each in (self, whole))
        if everything <= some or factors.size not in (1, whole.lows.size):
            return self
        ends = (np.stack([whole.lows, whole.highs]) * factors.ravel()).astype(np.float32)
        more = self.sampled.counts * (round(everything / max(some, 1)) - 1)
        peaks = Histogram.of(ends.ravel(), np.abs(ends).max())
        sampled = Histogram(self.sampled.top, more) + Histogram(peaks.top, 0 * more)
        return self + type(self)(ends[0], ends[1], sampled, peaks)

    @property
    def low(self) -> float:
        return float(self.lows.min(initial=0))

    @property
    def high(self) -> float:
        return float(self.highs.max(initial=0))

    def distribution(self) -> Distribution:
        """A subsample misses rare values, but each tail holds at least the peaks seen in it."""
        tails = self.sampled.counts.cumsum(axis=1)
        tails[:, :-1] = np.maximum(tails, self.peaks.counts.cumsum(axis=1))[:, :-1]
        counts = np.diff(tails, axis=1, prepend=0).clip(0)
        values = self.sampled.centres().clip(self.low, self.high)
        return Distribution.of(values.ravel(), counts.ravel(), self.low, self.high)
