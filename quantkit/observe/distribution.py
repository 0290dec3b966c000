"""Weighted values: the form in which observers read statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from quantkit.arrays import Array

Range = tuple[float, float]


@dataclass(frozen=True)
class Distribution:
    values: Array  # ascending
    weights: Array
    low: float  # the exact extremes, widened to hold 0
    high: float

    @classmethod
    def of(cls, values: Array, weights: Array, low: float, high: float) -> Self:
        order = np.argsort(values, kind="stable")
        order = order[weights[order] > 0]
        return cls(values[order], weights[order].astype(float), low, high)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls.of(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.weights for part in parts]),
            min(part.low for part in parts),
            max(part.high for part in parts),
        )
