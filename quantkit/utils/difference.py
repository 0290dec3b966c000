"""The error between two tensors, kept as sums that can be added over samples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.utils.arrays import Array

# Equal tensors have an infinite SQNR, which JSON cannot hold.
EXACT_DB = 200.0
NEARLY_EXACT_DB = 100.0  # only float32's own rounding error is left
BLOCK_SIZE = 2**15  # a block of this many values fits in the CPU cache


@dataclass(frozen=True)
class Difference:
    """Sums of squares from which the SQNR and the cosine similarity of two tensors follow."""

    signal: float = 0.0  # sum of squares of the expected tensor
    noise: float = 0.0  # sum of squares of the error
    energy: float = 0.0  # sum of squares of the actual tensor
    worst: float = 0.0  # largest absolute error
    count: int = 0
    of_ids: bool = False  # If so, each id has a signal of 1, and each changed id a noise of 1.

    @classmethod
    def between_ids(cls, expected: Array, actual: Array) -> Self:
        """Compare class ids. Only whether they are equal counts, and not how far apart they are."""
        count = expected.size
        changed = np.count_nonzero(expected != actual) if expected.shape == actual.shape else np.nan
        return cls(count, float(changed), count, float(np.sign(changed)), count, of_ids=True)

    @classmethod
    def between(cls, expected: Array, actual: Array) -> Self:
        """Compare two tensors. The sums are NaN if the shapes or any non-finite values differ."""
        if expected.shape != actual.shape:
            return cls(math.nan, math.nan, math.nan, math.nan, expected.size)
        a, b = expected.ravel(), actual.ravel()
        if a.size > BLOCK_SIZE:
            blocks = (slice(start, start + BLOCK_SIZE) for start in range(0, a.size, BLOCK_SIZE))
            return sum((cls.between(a[block], b[block]) for block in blocks), cls())
        a, b, count = a.astype(np.float64), b.astype(np.float64), a.size
        if not math.isfinite(a @ a + b @ b):
            finite = np.isfinite(a) & np.isfinite(b)
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return cls(math.nan, math.nan, math.nan, math.nan, count)
            a, b = a[finite], b[finite]
        error = a - b
        worst = float(np.abs(error).max(initial=0))
        return cls(float(a @ a), float(error @ error), float(b @ b), worst, count)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.signal + other.signal,
            self.noise + other.noise,
            self.energy + other.energy,
            float(np.maximum(self.worst, other.worst)),
            self.count + other.count,
            self.of_ids or other.of_ids,
        )

    @property
    def sqnr_db(self) -> float:
        """The relative error in dB: 20 dB is 10%. For ids, the error is the share that changed."""
        if self.noise == 0:
            return EXACT_DB
        if self.signal == 0:
            return -EXACT_DB
        decibels = (20 if self.of_ids else 10) * math.log10(self.signal / self.noise)
        return float(np.clip(decibels, -EXACT_DB, EXACT_DB))

    @property
    def cosine(self) -> float:
        """For ids, this is the cosine of their one-hot vectors: the share that is equal."""
        if self.signal == 0 or self.energy == 0:
            return float(self.noise == 0)
        if self.of_ids:
            return 1 - self.noise / self.signal
        dot_product = (self.signal + self.energy - self.noise) / 2
        return float(np.clip(dot_product / math.sqrt(self.signal * self.energy), -1, 1))


def mean_db(sqnrs: Iterable[float]) -> float:
    """Return the mean of the SQNRs. Exact ones would hide the rest, and are left out.

    A figure that is not a number counts as the lowest.
    """
    figures = np.nan_to_num(list(sqnrs), nan=-EXACT_DB, neginf=-EXACT_DB)
    inexact = figures[figures < NEARLY_EXACT_DB]
    return float(inexact.mean()) if inexact.size else NEARLY_EXACT_DB
