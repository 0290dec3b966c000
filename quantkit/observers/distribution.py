"""The form in which observers read statistics: a list of values, each with a mass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.utils.arrays import Array

Range = tuple[float, float]

TAIL = 8  # the number of extreme values from which a tail is estimated
# How far a new extreme may lie beyond the observed one, in mean excesses, and the probability of
# each distance.
UNSEEN_EXCESSES, UNSEEN_SHARES = np.array([0.7, 2, 4.5]), np.array([0.7, 0.25, 0.05])


@dataclass(frozen=True)
class Distribution:
    """The values of a tensor, each with its mass: a count, or a count times a sensitivity."""

    values: Array  # ascending
    mass: Array
    low: float  # the exact min and max, widened to include 0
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

    def with_extrapolated_tails(self) -> Self:
        """Extrapolate both tails: add a mass of 1 beyond each end.

        This is the one more extreme value to expect from the same number of new samples. Among
        millions of values it has no effect. For the top logits of a hundred samples, where clipping
        would change the prediction, it adds headroom.
        """
        if self.mass.sum() < 4 * TAIL:
            return self
        below = self.low - UNSEEN_EXCESSES * _mean_excess(-self.values, self.mass) * (self.low < 0)
        excess = _mean_excess(self.values[::-1], self.mass[::-1])
        above = self.high + UNSEEN_EXCESSES * excess * (self.high > 0)
        values = np.concatenate([below, self.values, above])
        mass = np.concatenate([UNSEEN_SHARES, self.mass, UNSEEN_SHARES])
        return self.of(values, mass, below.min(), above.max())


def _mean_excess(descending: Array, mass: Array) -> float:
    """Return the mean distance of the `TAIL` largest values above the next one.

    This estimates the scale of an exponential tail.
    """
    tail_mass = np.diff(np.minimum(np.cumsum(mass), TAIL), prepend=0)
    threshold = descending[np.searchsorted(np.cumsum(mass), TAIL, side="right")]
    return float(tail_mass @ (descending - threshold)) / TAIL
