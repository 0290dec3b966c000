"""A histogram on fixed bins: a float32's own sign, exponent and first mantissa bits.

Fixed bins add up, so histograms merge exactly and in any order. Only the octaves just under the
largest magnitude are kept; whatever is smaller counts as zero.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantkit.arrays import Array

MANTISSA_BITS = 6
OCTAVES = 20
BINS = OCTAVES << MANTISSA_BITS
_SHIFT = 23 - MANTISSA_BITS
_MAGNITUDE = 0x7FFFFFFF


def _keys(values: Array) -> Array:
    return np.asarray(values, np.float32).view(np.int32) & _MAGNITUDE


@dataclass(frozen=True)
class Histogram:
    top: int  # the key of the first bin
    counts: Array  # positive then negative values; by falling magnitude, with zero last

    @classmethod
    def of(cls, values: Array, largest: float, weight: int = 1) -> Self:
        """Each value counts `weight` times. None may have a magnitude over `largest`."""
        top = max(int(_keys(np.array(largest))) >> _SHIFT, BINS)
        depth = np.minimum(top - (_keys(values) >> _SHIFT), BINS)
        counts = np.bincount(depth + (values < 0) * (BINS + 1), minlength=2 * (BINS + 1))
        return cls(top, counts.reshape(2, -1) * weight)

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
