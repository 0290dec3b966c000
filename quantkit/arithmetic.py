"""Affine integer arithmetic: value = (code - zero point) x scale."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from quantkit.arrays import Array

CodeType = Literal["uint8", "int8", "int16"]
STEPS = 255
# A bias scale is the product of two scales, and must still be a normal float32.
SMALLEST_SCALE = 2.0**-60


@dataclass(frozen=True)
class Encoding:
    """Of an activation."""

    scale: float
    zero_point: int
    dtype: CodeType = "uint8"

    @property
    def low(self) -> float:
        return (np.iinfo(self.dtype).min - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (np.iinfo(self.dtype).max - self.zero_point) * self.scale

    def encode(self, values: Array) -> Array:
        """Round half to even, and saturate. Like QuantizeLinear, this divides in float32."""
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            codes = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        return np.asarray(np.clip(codes + self.zero_point, limits.min, limits.max), self.dtype)

    def decode(self, codes: Array) -> Array:
        return (codes.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def round(self, values: Array) -> Array:
        return self.decode(self.encode(values))

    def clipped(self, values: Array) -> int:
        """How many values are further outside the range than rounding would move them."""
        margin = self.scale / 2
        return int(np.count_nonzero((values < self.low - margin) | (values > self.high + margin)))

    def stored(self, values: Array) -> "Stored":
        parameters = np.array(self.scale, np.float32), np.array(self.zero_point, self.dtype)
        return Stored(self.encode(values), *parameters)


@dataclass(frozen=True)
class Grid:
    """The codes that a target offers a tensor."""

    dtype: CodeType = "uint8"
    symmetric: bool = False  # the zero point is the middle code, and the lowest code is unused
    avoid_middle: bool = False  # as a zero point: some compilers take it for a symmetric tensor
    max_scale_ratio: float = math.inf  # among the channels of one weight

    @property
    def least(self) -> int:
        return int(np.iinfo(self.dtype).min) + self.symmetric

    @property
    def steps(self) -> int:
        return int(np.iinfo(self.dtype).max) - self.least

    def step(self, lows: Any, highs: Any) -> Array:
        """The scales for these ranges, which hold 0."""
        spans = 2 * np.maximum(-lows, highs) if self.symmetric else highs - lows
        return np.asarray(spans / self.steps)

    def fit(self, lows: ArrayLike, highs: ArrayLike, cover: bool = False) -> tuple[Array, Array]:
        """The scale and zero point of each range, widened to hold 0. An empty one spans 1.

        `cover` widens a range by what the zero point's rounding would cut off.
        """
        low, high = np.minimum(lows, 0.0, dtype=float), np.maximum(highs, 0.0, dtype=float)
        scale = np.where(low == high, 1 / self.steps, self.step(low, high))
        scale = scale.clip(SMALLEST_SCALE).astype(np.float32).astype(float)
        middle = (self.steps + 1) // 2
        below = np.full(scale.shape, middle) if self.symmetric else np.rint(-low / scale)
        moved = self.avoid_middle & (below == middle)
        below = (below - moved).clip(cover & (low < 0), self.steps - (cover & (high > 0)))
        needed = np.maximum(-low / below.clip(1), high / (self.steps - below).clip(1))
        scale = np.where((moved | cover) & (low < high), needed.clip(SMALLEST_SCALE), scale)
        return scale.astype(np.float32), np.asarray(below + self.least).astype(self.dtype)

    def encoding(self, low: float, high: float, cover: bool = False) -> Encoding:
        scale, zero_point = self.fit(low, high, cover)
        return Encoding(float(scale), int(zero_point), self.dtype)


@dataclass(frozen=True)
class Stored:
    """A constant as integers. It has one scale and zero point, or one for each index of `axis`."""

    codes: Array
    scale: Array
    zero_point: Array
    axis: int = 0

    def values(self) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(self.codes.ndim)]
        scale, zero = (a.reshape(shape) if a.ndim else a for a in (self.scale, self.zero_point))
        return np.asarray((self.codes.astype(float) - zero) * scale, np.float32)


@dataclass(frozen=True)
class Encodings:
    """All that is rounded."""

    tensors: Mapping[str, Encoding] = field(default_factory=dict)
    constants: Mapping[str, Stored] = field(default_factory=dict)

    def __or__(self, other: Self) -> Self:
        return type(self)({**self.tensors, **other.tensors}, {**self.constants, **other.constants})

    def only(self, names: Iterable[str]) -> Self:
        names = list(names)
        tensors = {name: self.tensors[name] for name in names if name in self.tensors}
        return type(self)(tensors, {n: self.constants[n] for n in names if n in self.constants})

    def of_activations(self) -> Self:
        return type(self)(self.tensors)
