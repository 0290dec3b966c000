"""`Value`: a TFLite tensor, held by an ONNX tensor in any layout. It mirrors the writer's `Value`.

Shapes and axes here are TFLite's. A Reshape or a Transpose is written only when an operator needs
it, so an image keeps its channels first from one convolution to the next.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.draft import Draft
from quantkit.backends.tflite.importer.files import AXES
from quantkit.backends.tflite.tensors import Sizes
from quantkit.backends.tflite.values import Layout, inverse, keeps_order, pick, reshape_layouts

IMAGE_RANK = 4


def plain(rank: int) -> Layout:
    return tuple(range(rank))


def channels_first(rank: int) -> Layout:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else plain(rank)


@dataclass(frozen=True)
class Value:
    draft: Draft
    tensor: str  # It has the elements in the order of `layout`, but in any shape.
    shape: Sizes
    layout: Layout  # the TFLite axis at each position
    origin: "Value | None" = None  # the value that was reshaped to this one

    @classmethod
    def of(cls, draft: Draft, tensor: str, layout: Layout | None = None) -> "Value":
        """Return the value of a tensor that has exactly this layout, by default TFLite's own."""
        stored = draft.shape(tensor)
        layout = layout or plain(len(stored))
        return cls(draft, tensor, pick(stored, inverse(layout)), layout)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.draft.tensors[self.tensor].dtype)

    @property
    def is_constant(self) -> bool:
        return self.tensor in self.draft.constants

    def position(self, axis: int) -> int:
        """Return where an axis is stored."""
        return self.layout.index(range(self.rank)[axis])

    def is_stored_like(self, layout: Sequence[int]) -> bool:
        return keeps_order(pick(self.shape, self.layout), list(map(self.position, layout)))

    def stored(self, layout: Sequence[int] | None = None) -> str:
        """Return a tensor that has exactly this layout, by default the value's own."""
        layout = self.layout if layout is None else layout
        if self.is_stored_like(layout):
            return self.draft.reshaped(self.tensor, pick(self.shape, layout))
        return self.draft.transposed(self.stored(), tuple(map(self.position, layout)))

    def to(self, layout: Layout) -> "Value":
        tensor = self.tensor if self.is_stored_like(layout) else self.stored(layout)
        return Value(self.draft, tensor, self.shape, layout)

    def plain(self) -> str:
        return self.stored(plain(self.rank))

    def from_file(self, array: Array) -> Array:
        """Arrange the elements of the TFLite tensor as the ONNX tensor has them."""
        return (
            array.reshape(self.shape).transpose(self.layout).reshape(self.draft.shape(self.tensor))
        )

    def transpose(self, permutation: Sequence[int]) -> "Value":
        layout = tuple(map(list(permutation).index, self.layout))
        return Value(self.draft, self.tensor, pick(self.shape, permutation), layout)

    def reshape(self, shape: Sequence[int]) -> "Value":
        x, shape = self.origin or self, tuple(map(int, shape))
        AXES.check(len(shape), "its result")
        if math.prod(shape) != x.size or min(shape, default=0) < 0:
            raise ValueError("another number of elements")
        if shape == x.shape:
            return x
        before, after = plain(x.rank), plain(len(shape))
        # A list of tokens or of boxes is no image any more, and ONNX has its channels last too.
        only_moves_ones = [n for n in shape if n != 1] == [n for n in x.shape if n != 1]
        is_list = len(shape) < IMAGE_RANK and shape[:1] == x.shape[:1] and not only_moves_ones
        if x.size and not is_list:
            before, after = reshape_layouts(x.shape, shape, x.layout)
        result = Value(self.draft, x.to(before).tensor, shape, after, x)
        usual = filter(result.is_stored_like, (plain(len(shape)), channels_first(len(shape))))
        return replace(result, layout=next(usual, after))

    def holding(self, tensor: str) -> "Value":
        """Return the result of a function of each element, which needs no particular shape."""
        return Value(self.draft, tensor, self.shape, self.layout)

    def map(self, op: str, *inputs: Any, **attributes: Any) -> "Value":
        return self.holding(self.draft.op(op, self.tensor, *inputs, **attributes))

    def apply(self, op: str, *inputs: Any, **attributes: Any) -> "Value":
        """Add an operator that keeps the layout."""
        result = self.draft.op(op, self.stored(), *inputs, **attributes)
        return Value.of(self.draft, result, self.layout)


def broadcast(op: str, *values: Value) -> Value:
    """Add an element-wise operator of several values."""
    draft, shape = values[0].draft, np.broadcast_shapes(*(value.shape for value in values))
    widened = [value.reshape((1,) * (len(shape) - value.rank) + value.shape) for value in values]
    layout, operands = common_layout(widened), []
    for value, wide in zip(values, widened, strict=True):
        sizes = pick(wide.shape, layout)
        while sizes[:1] == (1,) and (value.is_constant or value.rank < len(shape)):
            sizes = sizes[1:]
        operands.append(draft.reshaped(wide.to(layout).tensor, sizes))
    return Value(draft, draft.op(op, *operands), shape, layout)


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    draft, layout = parts[0].draft, common_layout(parts)
    position = layout.index(range(len(layout))[axis])
    joined = draft.op("Concat", *(part.stored(layout) for part in parts), axis=position)
    return Value.of(draft, joined, layout)


def common_layout(values: Sequence[Value]) -> Layout:
    """Return the layout of one of the values: the one that moves the fewest elements."""
    computed = [value for value in values if not value.is_constant] or values

    def cost(candidate: Value) -> tuple[int, int, bool]:
        moved = sum(each.size for each in computed if not each.is_stored_like(candidate.layout))
        return moved, -candidate.size, candidate.layout != channels_first(IMAGE_RANK)

    largest = {value.layout: value for value in sorted(computed, key=lambda each: each.size)}
    return min(largest.values(), key=cost).layout
