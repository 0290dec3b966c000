"""What is kept of one tensor's values, whatever the number of samples."""

import math
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np

from quantkit.arrays import Array
from quantkit.observe.distribution import Distribution
from quantkit.observe.histogram import Histogram

SUBSAMPLE = 8192


@dataclass(frozen=True)
class Statistics:
    lows: Array  # exact, for each channel; NaN if any value was
    highs: Array
    sampled: Histogram  # of a strided subsample, scaled up to the whole
    peaks: Histogram  # of each channel's extremes in each sample

    @classmethod
    def of(cls, values: Array, channel_axis: int | None = None) -> Self:
        others = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
        lows = np.atleast_1d(values.min(others, initial=np.inf))
        highs = np.atleast_1d(values.max(others, initial=-np.inf))
        peaks = np.concatenate([lows, highs])
        if not np.isfinite(largest := np.abs(peaks).max()):
            nothing = Histogram.of(np.zeros(0, np.float32), 0)
            return cls(lows, highs, nothing, nothing)
        stride = coprime_stride(values.size, SUBSAMPLE)
        # The start follows the data, not the sample's place in the list, so any split agrees.
        start = int(largest.view(np.int32)) % stride
        sampled = Histogram.of(values.ravel()[start::stride], largest, stride)
        return cls(lows, highs, sampled, Histogram.of(peaks, largest))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
            self.sampled + other.sampled,
            self.peaks + other.peaks,
        )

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


def coprime_stride(size: int, wanted: int) -> int:
    """A stride that gives about `wanted` values. Coprime with every axis, it aliases with none."""
    return next(n for n in count(max(size // wanted, 1)) if math.gcd(n, size) == 1)
