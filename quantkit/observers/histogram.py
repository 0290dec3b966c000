"""A histogram on fixed bins: a float32's own sign, exponent and first mantissa bits.

Fixed bins add up, so histograms merge exactly and in any order. Only the octaves just under the
largest magnitude are kept; whatever is smaller counts as zero.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.utils.arrays import Array

MANTISSA_BITS = 6
OCTAVES = 20
BINS = OCTAVES << MANTISSA_BITS
_SHIFT = 23 - MANTISSA_BITS
_MAGNITUDE = 0x7FFFFFFF


def _places(values: Array, largest: float) -> tuple[int, Array]:
    """The key of the first bin, and each value's place among the counts."""
    top = max(int(np.float32(largest).view(np.int32) & _MAGNITUDE) >> _SHIFT, BINS)
    bits = np.ascontiguousarray(values, np.float32).view(np.int32)
    places = (bits & _MAGNITUDE) >> _SHIFT
    np.minimum(np.subtract(top, places, out=places), BINS, out=places)
    places += (bits >> 31) & (BINS + 1)
    return top, places


@dataclass(frozen=True)
class Histogram:
    top: int  # the key of the first bin
    counts: Array  # positive then negative values; by falling magnitude, with zero last

    @classmethod
    def of(cls, values: Array, largest: float, weight: int = 1) -> Self:
        """Each value counts `weight` times. None may have a magnitude over `largest`."""
        top, places = _places(values, largest)
        return cls(top, np.bincount(places, minlength=2 * (BINS + 1)).reshape(2, -1) * weight)

    def mapped(self, function: Callable[[Array], Array], low: float, high: float) -> Self:
        """Of `function(value)`, which lies between `low` and `high`."""
        top, places = _places(function(self.centres().ravel()).clip(low, high), max(-low, high))
        counts = np.bincount(places, self.counts.ravel(), 2 * (BINS + 1))
        return type(self)(top, counts.astype(np.int64).reshape(2, -1))

    def __add__(self, other: Self) -> Self:
        high, low = (self, other) if self.top >= other.top else (other, self)
        gap = min(high.top - low.top, BINS)
        counts = high.counts.copy()
        counts[:, gap:BINS] += low.counts[:, : BINS - gap]
        counts[:, BINS] += low.counts[:, BINS - gap :].sum(axis=1)
        return type(self)(high.top, counts)

    def centres(self) -> Array:
        """The value in the middle of each bin, in the shape of `counts`."""
        keys = (self.top - np.arange(BINS, dtype=np.int32) << _SHIFT) + (1 << _SHIFT - 1)
        magnitudes = np.append(keys.view(np.float32).astype(float), 0)
        return np.stack([magnitudes, -magnitudes])
