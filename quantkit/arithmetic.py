"""Affine integer arithmetic: value = (code - zero point) x scale."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from quantkit.arrays import Array

STEPS = 255
# A bias scale is the product of two scales, and must still be a normal float32.
SMALLEST_SCALE = 2.0**-60
# Half of int32's range: the accumulator needs the other half for the products.
LARGEST_BIAS_CODE = 2.0**30


@dataclass(frozen=True)
class Encoding:
    scale: float
    zero_point: int
    dtype: Literal["uint8", "int32"] = "uint8"

    @classmethod
    def from_range(cls, low: float, high: float) -> Self:
        """The range, widened to hold 0, over 255 steps. An empty range is taken as 0..1."""
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        scale = float(np.float32(max((high - low or 1.0) / STEPS, SMALLEST_SCALE)))
        return cls(scale, min(round(-low / scale), STEPS))

    @classmethod
    def covering(cls, low: float, high: float) -> Self:
        """Like `from_range`, but wider by what the zero point's rounding would cut off."""
        zero_point = cls.from_range(low, high).zero_point
        zero_point = min(max(zero_point, int(low < 0)), STEPS - int(high > 0))
        scale = max(-low / max(zero_point, 1), high / max(STEPS - zero_point, 1), SMALLEST_SCALE)
        return cls(float(np.float32(scale)), zero_point)

    @classmethod
    def for_bias(cls, data: Self, weight: Self) -> Self:
        return cls(float(np.float32(data.scale) * np.float32(weight.scale)), 0, "int32")

    @property
    def low(self) -> float:
        return (np.iinfo(self.dtype).min - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (np.iinfo(self.dtype).max - self.zero_point) * self.scale

    def encode(self, values: Array) -> Array:
        """Round half to even, and saturate."""
        # QuantizeLinear divides in float32, which cannot count up to an int32 code.
        exact: Any = np.float64 if self.dtype == "int32" else np.float32
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            codes = np.rint(np.asarray(values, exact) / exact(self.scale)) + self.zero_point
        return np.asarray(np.clip(codes, limits.min, limits.max), self.dtype)

    def decode(self, codes: Array) -> Array:
        return (codes.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def round(self, values: Array) -> Array:
        return self.decode(self.encode(values))

    def clipped(self, values: Array) -> int:
        """How many values are further outside the range than rounding would move them."""
        margin = self.scale / 2
        return int(np.count_nonzero((values < self.low - margin) | (values > self.high + margin)))

    def holding_bias(self, bias: Array, data: Self) -> Self:
        """This weight encoding, widened if the bias would overflow int32."""
        needed = float(np.abs(bias).max(initial=0)) / (data.scale * LARGEST_BIAS_CODE)
        return type(self)(float(np.float32(max(self.scale, needed))), self.zero_point)


@dataclass(frozen=True)
class Encodings:
    """How each rounded tensor is encoded, and the integers of those that are constants."""

    tensors: Mapping[str, Encoding] = field(default_factory=dict)
    codes: Mapping[str, Array] = field(default_factory=dict)

    def __or__(self, other: Self) -> Self:
        return type(self)({**self.tensors, **other.tensors}, {**self.codes, **other.codes})

    def only(self, names: Iterable[str]) -> Self:
        tensors = {name: self.tensors[name] for name in names if name in self.tensors}
        codes = {name: self.codes[name] for name in tensors if name in self.codes}
        return type(self)(tensors, codes)

    def of_activations(self) -> Self:
        return self.only(name for name in self.tensors if name not in self.codes)
