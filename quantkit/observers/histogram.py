"""A histogram with fixed bins, defined by a float32's sign, exponent and first mantissa bits.

Counts in fixed bins can be added, so histograms merge exactly and in any order. Only `OCTAVES`
powers of two below the largest magnitude are kept; smaller values count as zero.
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
LARGEST_KEY = _MAGNITUDE >> _SHIFT


def _bin_indices(values: Array, largest: float) -> tuple[int, Array]:
    """Return the key of the first bin, and each value's index into the flattened counts."""
    top = max(int(np.float32(largest).view(np.int32) & _MAGNITUDE) >> _SHIFT, BINS)
    bits = np.ascontiguousarray(values, np.float32).view(np.int32)
    indices = (bits & _MAGNITUDE) >> _SHIFT
    np.minimum(np.subtract(top, indices, out=indices), BINS, out=indices)
    indices += (bits >> 31) & (BINS + 1)  # Negative values go to the second row.
    return top, indices


@dataclass(frozen=True)
class Histogram:
    """Counts of values in logarithmic bins. A bin's key is its exponent and mantissa bits."""

    top: int  # the key of the first bin, which holds the largest magnitudes
    counts: Array  # a positive and a negative row; by descending magnitude, with zero last

    @classmethod
    def of(cls, values: Array, largest: float, weight: int = 1) -> Self:
        """Count each value `weight` times. No magnitude may exceed `largest`."""
        top, indices = _bin_indices(values, largest)
        return cls(top, np.bincount(indices, minlength=2 * (BINS + 1)).reshape(2, -1) * weight)

    def mapped(self, function: Callable[[Array], Array], low: float, high: float) -> Self:
        """Return the histogram of `function(value)`, which lies between `low` and `high`."""
        top, indices = _bin_indices(
            function(self.centres().ravel()).clip(low, high), max(-low, high)
        )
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
        keys = (self.top - np.arange(BINS, dtype=np.int32) << _SHIFT) + (1 << _SHIFT - 1)
        magnitudes = np.append(keys.view(np.float32).astype(float), 0)
        return np.stack([magnitudes, -magnitudes])
