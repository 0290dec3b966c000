"""A tensor's loss as a whole, and in each run of neighbouring channels of like range.

One figure for a decoded detector's output speaks of its pixel coordinates alone: they can give
46 dB while every score is 0.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from typing_extensions import Self

from quantkit.analysis.records.common import ChannelSlice, TensorLoss
from quantkit.utils.arrays import Array, by_channel
from quantkit.utils.difference import Difference

UNLIKE = 16  # neighbours whose ranges differ by more belong to different runs
MOST_RUNS = 8  # more than these are scatter, not structure
MOST_CHANNELS = 4096


@dataclass(frozen=True)
class ErrorSums:
    """Sums over samples. The channels may lie on axis 1 or on the last, so both are kept."""

    whole: Difference = field(default_factory=Difference)
    sums: dict[int, Array] = field(default_factory=dict)  # signal, noise and energy by channel
    ends: dict[int, Array] = field(default_factory=dict)  # minus the least, and the greatest

    @classmethod
    def of(cls, expected: Array, actual: Array, by_channel: bool = True) -> Self:
        sums = cls(Difference.between(expected, actual))
        if by_channel and expected.ndim > 1 and expected.size and np.isfinite(sums.whole.noise):
            for axis in {1, expected.ndim - 1}:
                if 1 < expected.shape[axis] <= MOST_CHANNELS:
                    a, b = (_finite_rows(array, axis) for array in (expected, actual))
                    sums.sums[axis] = np.stack([np.einsum("ij,ij->i", x, x) for x in (a, a - b, b)])
                    sums.ends[axis] = np.stack([-a.min(axis=1), a.max(axis=1)])
        return sums

    def __add__(self, other: Self) -> Self:
        if not self.whole.count:
            return other
        axes = [k for k, own in self.sums.items() if own.shape == np.shape(other.sums.get(k, ()))]
        return type(self)(
            self.whole + other.whole,
            {axis: self.sums[axis] + other.sums[axis] for axis in axes},
            {axis: np.maximum(self.ends[axis], other.ends[axis]) for axis in axes},
        )

    def loss(self, name: str) -> TensorLoss:
        whole, runs = self.whole, [run for axis in sorted(self.sums) for run in self._runs(axis)]
        return TensorLoss(
            name=name,
            sqnr_db=whole.sqnr_db,
            cosine=whole.cosine,
            worst_error=whole.worst,
            runs=runs,
        )

    def _runs(self, axis: int) -> list[ChannelSlice]:
        below, above = self.ends[axis]
        breaks = _breaks(below, above)
        if not 0 < len(breaks) < MOST_RUNS:
            return []
        runs = []
        for first, end in pairwise([0, *breaks, len(above)]):
            if (part := Difference(*self.sums[axis][:, first:end].sum(axis=1))).signal > 0:
                ends = {"low": -below[first:end].max(), "high": above[first:end].max()}
                figures = {"sqnr_db": part.sqnr_db, "cosine": part.cosine}
                runs.append(ChannelSlice(axis=axis, first=first, last=end - 1, **ends, **figures))
        return runs


def _breaks(below: Array, above: Array) -> list[int]:
    """The channels at which a new run starts."""
    # Probabilities are one run, however rare some classes are.
    is_score = (below <= 0) & (above <= 1)
    levels = np.log(np.where(is_score, 1, np.maximum(below, above)))
    # One odd channel between two like ones is chance, unless it is a score that fires.
    smoothed = np.median([levels[:-2], levels[1:-1], levels[2:]], axis=0)
    levels[1:-1] = np.where((is_score & (above > 0.1))[1:-1], 0, smoothed)
    starts = np.flatnonzero(np.abs(np.diff(levels)) > np.log(UNLIKE)) + 1
    usual = [np.median(part) for part in np.split(levels, starts)]
    return [int(start) for start in starts[np.abs(np.diff(usual)) > np.log(UNLIKE)]]


def _finite_rows(array: Array, axis: int) -> Array:
    rows: Array = by_channel(array, axis).astype(float)
    return np.nan_to_num(rows, copy=False, posinf=0, neginf=0)
