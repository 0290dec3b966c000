"""How much an error in each tensor matters to the results: by channel, by value and by place."""

from dataclasses import dataclass, field

import numpy as np
from typing_extensions import Self

from quantkit.utils.arrays import Array, coprime_stride

LEVELS = 32
SUBSAMPLE, SEARCHED = 8192, 2**17
# The share with which a bin's values also count in the next bin, so that few can stand for many.
BLEND = 0.3


@dataclass(frozen=True)
class ValueSensitivity:
    """The squared gradient against the value, as sums over equal bins."""

    levels: Array
    sums: Array
    counts: Array

    @classmethod
    def of(cls, values: Array, squares: Array, low: float, high: float) -> Self:
        values, squares, width = values.ravel(), squares.ravel(), (high - low) / LEVELS or 1
        spread = np.arange(0, values.size, coprime_stride(values.size, SUBSAMPLE))
        stride = coprime_stride(values.size, SEARCHED)  # for large values, which are rare
        far = stride * np.flatnonzero(np.abs(values[::stride]) > max(-low, high) / 3)
        picked = np.concatenate([spread, far[:: 1 + len(far) // SUBSAMPLE]])
        picked = picked[values[picked] != 0]
        bins = ((values[picked] - low) / width).astype(int).clip(0, LEVELS - 1)
        levels = low + (np.arange(LEVELS) + 0.5) * width
        return cls(
            levels, np.bincount(bins, squares[picked], LEVELS), np.bincount(bins, None, LEVELS)
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(self.levels, self.sums + other.sums, self.counts + other.counts)

    def at(self, values: Array) -> Array:
        blend = BLEND ** np.abs(np.arange(LEVELS) - np.arange(LEVELS)[:, None])
        means = blend @ self.sums / np.maximum(blend @ self.counts, 1e-30)
        return np.asarray(np.interp(values, self.levels, means))


@dataclass(frozen=True)
class Sensitivity:
    """Squared gradients, summed over samples. A layer's key is the name of its output."""

    channels: dict[str, Array] = field(default_factory=dict)  # of layers and rounded tensors
    by_value: dict[str, ValueSensitivity] = field(default_factory=dict)  # by `Consumer.measured_at`
    moments: dict[str, Array] = field(default_factory=dict)  # 0th to 2nd, of a layer's inputs
    places: list[dict[str, Array]] = field(default_factory=list)  # of layers, for each sample

    def __add__(self, other: Self) -> Self:
        if not self.places:
            return other
        return type(self)(
            {name: own + other.channels[name] for name, own in self.channels.items()},
            {name: own + other.by_value[name] for name, own in self.by_value.items()},
            {name: own + other.moments[name] for name, own in self.moments.items()},
            self.places + other.places,
        )

    def input_variances(self, layer: str) -> Array:
        count, total, squares = self.moments[layer]
        return np.asarray(squares / count - (total / count) ** 2).clip(0)
