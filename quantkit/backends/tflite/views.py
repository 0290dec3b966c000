"""Keep views apart in a uint8 file, since VeriSilicon's driver goes wrong with a view of a view.

A view moves no data. It is a reshape, or a slice or a join along the outermost axis.
"""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from quantkit.backends.tflite.tensors import NUMBERS, Operator, Tensor, call, scalar
from quantkit.backends.tflite.values import Value

JOIN, RESHAPE, SLICE = "CONCATENATION", "RESHAPE", "STRIDED_SLICE"


def separate_views(
    operators: Sequence[Operator], outputs: Collection[Tensor], has_leaky_relu: bool
) -> None:
    """Change the operators in place, so that each view reads a copy of an earlier one."""
    viewed = {x for operator in operators for x in _viewed_by(operator)}
    for operator in operators:
        inputs = list(operator.inputs)
        for place, x in enumerate(inputs):
            is_shared = operator.code == JOIN and _before_transpose(x).tensor in viewed
            if x.dtype == np.uint8 and (is_shared or _is_view_of_view(operator, x, outputs)):
                inputs[place] = _copy(x, has_leaky_relu)
        operator.inputs, operator.number = inputs, next(NUMBERS)  # It runs after its copies.


def _copy(x: Tensor, has_leaky_relu: bool) -> Tensor:
    """A LEAKY_RELU runs on the tensor processor, and a MUL on the slow shader."""
    if has_leaky_relu:
        return call("LEAKY_RELU", [x], x.shape, x.format, alpha=1.0)
    return call("MUL", [x, scalar(1, x.format)], x.shape, x.format)


def _viewed_by(reader: Operator) -> Iterator[Tensor]:
    """Yield the inputs that cannot also be a part of a join."""
    for x in reader.inputs:
        tensor = _before_transpose(x).tensor
        is_join = tensor.source and tensor.source.code == JOIN
        if reader.code in (RESHAPE, SLICE) or (is_join and reader.code not in (JOIN, "TRANSPOSE")):
            yield tensor


def _is_view_of_view(reader: Operator, x: Tensor, outputs: Collection[Tensor]) -> bool:
    value = _before_transpose(x)
    writer = value.tensor.source
    if not writer:
        return False
    written, read = _changed_axis(writer), _changed_axis(reader)
    if reader.code == RESHAPE and written is not None:
        return _is_outermost(x, value.layout[written])
    if read is None:
        return False
    if writer.code == RESHAPE:
        # The driver copies the parts of an output anyway.
        is_copied = reader.code == JOIN and reader.outputs[0] in outputs and value.tensor is x
        return _is_outermost(value.tensor, value.position(read)) and not is_copied
    is_same_axis = value.position(read) == written
    if writer.code == SLICE:  # A slice that moves data goes wrong as a part too.
        return reader.code == JOIN and not (is_same_axis and np.all(writer.inputs[3].data == 1))
    return reader.code != JOIN and is_same_axis


def _before_transpose(x: Tensor) -> Value:
    """The NPU has the channels first, so a TRANSPOSE of the file may be none there."""
    if not x.source or x.source.code != "TRANSPOSE":
        return Value.plain(x)
    tensor, permutation = x.source.inputs
    assert permutation.data is not None
    return Value.plain(tensor).transpose(permutation.data.tolist())


def _changed_axis(operator: Operator) -> int | None:
    """Return the innermost axis that a slice or a join changes."""
    if operator.code == "CONV_2D":  # The driver slices the input of groups, and joins the results.
        return 3 if operator.inputs[1].shape[3] < operator.inputs[0].shape[3] else None
    if operator.code not in (JOIN, SLICE):
        return None
    sizes = zip(operator.inputs[0].shape, operator.outputs[0].shape, strict=True)
    return max((axis for axis, (old, new) in enumerate(sizes) if old != new), default=None)


def _is_outermost(tensor: Tensor, axis: int) -> bool:
    return math.prod(tensor.shape[:axis]) == 1
