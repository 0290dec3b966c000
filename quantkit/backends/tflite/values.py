"""`Value`: an ONNX tensor, held by a TFLite tensor in any layout.

Shapes and axes here are ONNX's. A TRANSPOSE is written only when an operator needs another layout.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantkit.arrays import Array
from quantkit.backends.tflite.tensors import (
    FLOAT,
    Format,
    Sizes,
    Tensor,
    call,
    constant,
    converted,
    reshaped,
)

# The order in which a TFLite tensor stores the axes of an ONNX tensor. `layout[i]` is the ONNX axis
# that is stored at position `i`.
Layout = tuple[int, ...]
NHWC = (0, 2, 3, 1)
MOST_AXES = 4  # Most NPUs and older kernels take no more.
MOST_PADDED_AXES = 5
# The limits of TFLite Micro, and of older runtimes.
MOST_TRANSPOSED_AXES = 5
MOST_JOINED = 10
# In the metadata of a model that was read from a .tflite file: the ports' names in its signature.
SIGNATURE_KEY = "quantkit.tflite_signature.v1"


@dataclass(frozen=True)
class Value:
    tensor: Tensor
    layout: Layout

    @classmethod
    def plain(cls, tensor: Tensor) -> "Value":
        """Return the value of a tensor that has ONNX's own order of axes."""
        return cls(tensor, tuple(range(len(tensor.shape))))

    @classmethod
    def of(cls, values: ArrayLike, format: Format = FLOAT) -> "Value":
        return cls.plain(constant(values, format))

    @property
    def shape(self) -> Sizes:
        return pick(self.tensor.shape, inverse(self.layout))

    @property
    def rank(self) -> int:
        return len(self.layout)

    @property
    def format(self) -> Format:
        return self.tensor.format

    def position(self, axis: int) -> int:
        """Return where an axis is stored."""
        return self.layout.index(axis % self.rank)

    def to(self, format: Format) -> "Value":
        return Value(converted(self.tensor, format), self.layout)

    def stored_as(self, layout: Sequence[int]) -> Tensor:
        return _transposed(self.tensor, tuple(map(self.position, layout)))

    def is_stored_like(self, layout: Sequence[int]) -> bool:
        """Whether `stored_as` needs no TRANSPOSE for this layout."""
        return keeps_order(self.tensor.shape, list(map(self.position, layout)))

    def with_last(self, *axes: int) -> "Value":
        """Return the value with these axes stored last, for an operator that works on those."""
        last = [axis % self.rank for axis in axes]
        layout = (*(axis for axis in self.layout if axis not in last), *last)
        return Value(self.stored_as(layout), layout)

    def transpose(self, permutation: Sequence[int]) -> "Value":
        return Value(self.tensor, tuple(map(permutation.index, self.layout)))

    def reshape(self, shape: Sequence[int]) -> "Value":
        shape = tuple(map(int, shape))
        if shape == self.shape:
            return self
        if 0 in shape:
            return Value.of(np.zeros(shape), self.format)
        before, after = reshape_layouts(self.shape, shape, self.layout)
        return Value(reshaped(self.stored_as(before), pick(shape, after)), after)

    def apply(
        self,
        code: str,
        *parameters: Tensor,
        shape: Sequence[int] | None = None,
        format: Format | None = None,
        **options: Any,
    ) -> "Value":
        """Call an operator that keeps the layout, and by default the shape and the format."""
        stored = self.tensor.shape if shape is None else pick(shape, self.layout)
        format = self.format if format is None else format
        return Value(call(code, [self.tensor, *parameters], stored, format, **options), self.layout)

    def __add__(self, other: "Value | ArrayLike") -> "Value":
        return self.combine("ADD", other)

    def __sub__(self, other: "Value | ArrayLike") -> "Value":
        return self.combine("SUB", other)

    def __mul__(self, other: "Value | ArrayLike") -> "Value":
        return self.combine("MUL", other)

    def __truediv__(self, other: "Value | ArrayLike") -> "Value":
        return self.combine("DIV", other)

    def combine(self, code: str, other: "Value | ArrayLike") -> "Value":
        """Call an element-wise operator whose result has this value's format."""
        other = other if isinstance(other, Value) else Value.of(other, self.format)
        return broadcast(code, [self, other], self.format)


def broadcast(code: str, values: Sequence[Value], format: Format) -> Value:
    """Call an element-wise operator on several values."""
    shape = np.broadcast_shapes(*(value.shape for value in values))
    values = [value.reshape((1,) * (len(shape) - value.rank) + value.shape) for value in values]
    layout = _common_layout(values)
    stored, tensors = pick(shape, layout), [value.stored_as(layout) for value in values]
    kept = [i for i, size in enumerate(stored) if size != 1 or len(shape) <= MOST_AXES]
    tensors = [reshaped(tensor, pick(tensor.shape, kept)) for tensor in tensors]
    # With its default, a 16-bit ADD or SUB takes powers of two for an older kind of kernel.
    options = {"potScaleInt16": False} if code in ("ADD", "SUB") else {}
    result = call(code, tensors, pick(stored, kept), format, **options)
    return Value(reshaped(result, stored), layout)


def along(x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Change one axis. `change` sees it as the middle one of three, however many `x` has."""
    position, stored = x.position(axis), [*x.tensor.shape]
    three = (math.prod(stored[:position]), stored[position], math.prod(stored[position + 1 :]))
    changed = change(Value.plain(reshaped(x.tensor, three)))
    stored[position] = changed.shape[1]
    return Value(reshaped(changed.stored_as(range(3)), stored), x.layout)


def sliced(x: Value, slices: Mapping[int, slice]) -> Value:
    """Return `x` with a slice taken along each of these axes."""
    parts = {axis % x.rank: part for axis, part in slices.items()}
    ranges = [range(size)[parts.get(axis, slice(None))] for axis, size in enumerate(x.shape)]
    axes = [axis for axis, size in enumerate(x.shape) if ranges[axis] != range(size)]
    if not axes:
        return x
    if x.rank > MOST_AXES:
        for axis in axes:
            x = along(x, axis, partial(sliced, slices={1: parts[axis]}))
        return x
    # A range that runs backwards may stop at -1, which TFLite would count from the end.
    stops = [r.stop if r.stop >= 0 else -n - 1 for r, n in zip(ranges, x.shape, strict=True)]
    parameters = ([r.start for r in ranges], stops, [r.step for r in ranges])
    tensors = (constant(pick(each, x.layout)) for each in parameters)
    return x.apply("STRIDED_SLICE", *tensors, shape=list(map(len, ranges)))


def padded(x: Value, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Value:
    """Pad the last axes of `x` with a real value. A negative amount crops."""
    pads = np.zeros((x.rank, 2), int)
    pads[x.rank - len(before) :] = np.transpose([before, after])
    crops = (-pads).clip(0)
    x = sliced(x, {axis: slice(a, x.shape[axis] - b) for axis, (a, b) in enumerate(crops)})
    pads = pads.clip(0)
    if not pads.any():
        return x
    if x.rank > MOST_PADDED_AXES:
        for axis in np.flatnonzero(pads.any(axis=1)):
            first, last = pads[axis]
            x = along(x, int(axis), partial(padded, before=[first, 0], after=[last, 0], fill=fill))
        return x
    amounts, shape = constant(pads[list(x.layout)]), list(x.shape + pads.sum(axis=1))
    value, zero = constant([fill], x.format), constant([0], x.format)
    if value.data == zero.data:
        return x.apply("PAD", amounts, shape=shape)
    if x.tensor.dtype == np.uint8:  # The NPUs for it lack PADV2.
        inside = np.zeros(np.where(pads.any(axis=1), x.shape, 1))
        return x.apply("PAD", amounts, shape=shape) + np.pad(inside, pads, constant_values=fill)
    return x.apply("PADV2", amounts, value, shape=shape)


def mirrored(x: Value, pads: Array, mode: str) -> Value:
    """`pads` has the amounts before and after each axis."""
    shape = list(x.shape + pads.sum(axis=1))
    return x.apply("MIRROR_PAD", constant(pads[list(x.layout)]), shape=shape, mode=mode)


def taken(x: Value, axis: int, indices: Array) -> Value:
    """Return the elements at these indices along one axis. NPUs prefer a slice to a GATHER."""
    if not len(indices):
        return sliced(x, {axis: slice(0)})
    first, last = int(indices[0]), int(indices[-1])
    step = int(indices[1]) - first if len(indices) > 1 else 1
    if step > 0 and (np.diff(indices) == step).all():
        return sliced(x, {axis: slice(first, last + 1, step)})
    return gathered(x, axis, constant(indices))


def gathered(x: Value, axis: int, indices: Tensor) -> Value:
    """`indices` has one axis. VeriSilicon's driver cannot gather uint8 along the last axis."""
    position, stored = x.position(axis), [*x.tensor.shape]
    stored[position] = indices.size
    ones = (1,) if x.tensor.dtype == np.uint8 and position == x.rank - 1 else ()
    inputs = [reshaped(x.tensor, (*x.tensor.shape, *ones)), indices]
    result = call("GATHER", inputs, (*stored, *ones), x.format, axis=position)
    return Value(reshaped(result, stored), x.layout)


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    """Join values that have the same format."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > MOST_JOINED:
        starts = range(0, len(parts), MOST_JOINED)
        return concatenated([concatenated(parts[i : i + MOST_JOINED], axis) for i in starts], axis)
    layout, shape = _common_layout(parts), [*parts[0].shape]
    shape[axis] = sum(part.shape[axis] for part in parts)
    tensors, position = [part.stored_as(layout) for part in parts], layout.index(axis % len(shape))
    joined = call("CONCATENATION", tensors, pick(shape, layout), parts[0].format, axis=position)
    return Value(joined, layout)


def _common_layout(values: Sequence[Value]) -> Layout:
    """Return the layout of one of the values that makes the fewest elements move."""
    computed = [value for value in values if value.tensor.data is None] or values
    by_size = sorted(computed, key=lambda value: -value.tensor.size)
    return min(
        (value.layout for value in by_size),
        key=lambda layout: sum(v.tensor.size for v in computed if not v.is_stored_like(layout)),
    )


def pick(items: Sequence[int], indices: Sequence[int]) -> tuple[int, ...]:
    return tuple(items[index] for index in indices)


def inverse(layout: Sequence[int]) -> Layout:
    return tuple(layout.index(axis) for axis in range(len(layout)))


def keeps_order(shape: Sizes, permutation: Sequence[int]) -> bool:
    """Whether a transpose moves only axes of size 1, so that no element moves."""
    moved = [axis for axis in permutation if shape[axis] != 1]
    return moved == sorted(moved)


def _transposed(tensor: Tensor, permutation: Layout) -> Tensor:
    shape = pick(tensor.shape, permutation)
    if keeps_order(tensor.shape, permutation):
        return reshaped(tensor, shape)
    if tensor.data is not None:
        return Tensor(shape, tensor.format, data=tensor.data.transpose(permutation))
    key = ("transpose", permutation)
    if key not in tensor.derived:
        source, order = tensor, permutation
        if len(shape) > MOST_AXES:
            source, order = _with_fewest_axes(tensor, permutation)
        if len(order) > MOST_TRANSPOSED_AXES:
            result = _transposed_in_steps(source, order)
        else:
            inputs = [source, constant(order)]
            result = call("TRANSPOSE", inputs, pick(source.shape, order), tensor.format)
        tensor.derived[key] = reshaped(result, shape)
    return tensor.derived[key]


def _transposed_in_steps(tensor: Tensor, permutation: Layout) -> Tensor:
    """First bring two axes next to each other. The second step can then merge them."""
    first, second = permutation[:2]
    step = [axis for axis in range(len(permutation)) if axis != second]
    step.insert(step.index(first) + 1, second)
    return _transposed(_transposed(tensor, tuple(step)), tuple(map(step.index, permutation)))


def _with_fewest_axes(tensor: Tensor, permutation: Layout) -> tuple[Tensor, Layout]:
    """Return the same transpose, after merging the axes that stay next to each other."""
    kept = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in permutation if axis in kept):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    shape = [math.prod(pick(tensor.shape, run)) for run in sorted(runs)]
    return reshaped(tensor, shape), tuple(map(sorted(runs).index, runs))


def reshape_layouts(old: Sizes, new: Sizes, layout: Layout) -> tuple[Layout, Layout]:
    """Return the layouts before and after a Reshape, as near to `layout` as is possible.

    A Reshape merges and splits runs of axes. Each run must be stored in order, but the runs
    themselves can stay where they are.
    """
    old_axes = [axis for axis, size in enumerate(old) if size != 1]
    new_axes = [axis for axis, size in enumerate(new) if size != 1]
    runs = []
    while old_axes:
        before, after = [old_axes.pop(0)], [new_axes.pop(0)]
        while math.prod(pick(old, before)) != math.prod(pick(new, after)):
            if math.prod(pick(old, before)) > math.prod(pick(new, after)):
                after.append(new_axes.pop(0))
            else:
                before.append(old_axes.pop(0))
        runs.append((before, after))
    runs.sort(key=lambda run: max(map(layout.index, run[0])))  # The innermost axis stays last.
    old_layout = [axis for axis, size in enumerate(old) if size == 1]
    new_layout = [axis for axis, size in enumerate(new) if size == 1]
    for before, after in runs:
        old_layout += before
        new_layout += after
    return tuple(old_layout), tuple(new_layout)
