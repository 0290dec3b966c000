"""Weighted values: the form in which observers read statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.utils.arrays import Array

Range = tuple[float, float]

TAIL = 8
# An unseen extreme, in mean excesses beyond the seen one, with the chance of each.
UNSEEN_EXCESSES, UNSEEN_SHARES = np.array([0.7, 2, 4.5]), np.array([0.7, 0.25, 0.05])


@dataclass(frozen=True)
class Distribution:
    values: Array  # ascending
    mass: Array
    low: float  # the exact extremes, widened to hold 0
    high: float

    @classmethod
    def of(cls, values: Array, mass: Array, low: float, high: float) -> Self:
        order = np.argsort(values, kind="stable")
        order = order[mass[order] > 0]
        return cls(values[order], mass[order].astype(float), low, high)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls.of(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.mass for part in parts]),
            min(part.low for part in parts),
            max(part.high for part in parts),
        )

    def with_unseen(self) -> Self:
        """Add the one value that as many new samples would bring beyond each end.

        Among millions of values it counts for nothing. Among a hundred samples' top logits, whose
        clipping would change the answer, it earns headroom.
        """
        if self.mass.sum() < 4 * TAIL:
            return self
        below = self.low - UNSEEN_EXCESSES * _mean_excess(-self.values, self.mass) * (self.low < 0)
        excess = _mean_excess(self.values[::-1], self.mass[::-1])
        above = self.high + UNSEEN_EXCESSES * excess * (self.high > 0)
        values = np.concatenate([below, self.values, above])
        mass = np.concatenate([UNSEEN_SHARES, self.mass, UNSEEN_SHARES])
        return self.of(values, mass, below.min(), above.max())


def _mean_excess(falling: Array, mass: Array) -> float:
    """How far the largest few values lie over the next, which sets an exponential tail's length."""
    shares = np.diff(np.minimum(np.cumsum(mass), TAIL), prepend=0)
    threshold = falling[np.searchsorted(np.cumsum(mass), TAIL, side="right")]
    return float(shares @ (falling - threshold)) / TAIL
