"""Write a float graph in the forms that x2paddle converts correctly, and that Paddle-Lite has.

Only the convolutions are quantized, so no form changes what the run has measured.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import pairwise
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.arrays import Array
from quantkit.backends.explicit_forms import with_explicit_forms
from quantkit.graph.editing import Editor, Replacement, operand, output_name, per_channel
from quantkit.graph.equivalence import EquivalenceCheck
from quantkit.graph.network import Network
from quantkit.graph.older_opsets.sampling import COORDINATES, pads_of
from quantkit.graph.operators.decompositions import clip, root_mean_square
from quantkit.graph.passes.cleanup import fold_constants
from quantkit.graph.passes.prepare import Pass, Preparation
from quantkit.targets.passes import load_pass
from quantkit.targets.passes.resizes import spell_out_resize

# A run may have dynamic shapes, so these cannot be among the target's passes.
AT_FIXED_SHAPES = (
    "plain_resizes",
    "pools_without_ceil_mode",
    "average_pools_without_pads",
    "negative_pads_as_slices",
    "pads_of_zeros",
    "einsums_as_matmuls",
)
IMAGE_AXES = 4
Form = Callable[[Replacement, tuple[int, ...]], ir.Value | list[ir.Value] | None]


def in_paddle_forms(network: Network) -> Network:
    """The shapes of the network's inputs must be fixed."""
    network = _after(network, *map(load_pass, AT_FIXED_SHAPES), ("fold constants", fold_constants))
    return _after(
        with_explicit_forms(network),
        ("add defaults", _add_defaults),
        ("write forms", _write_forms),
        ("cast booleans", _cast_boolean_constants),
    )


def _after(network: Network, *passes: tuple[str, Pass]) -> Network:
    return Preparation(network, network.opset, EquivalenceCheck([], []), passes).network


def _add_defaults(editor: Editor) -> Iterator[str]:
    """x2paddle has no default for some attributes, and a wrong one for others."""
    for node in editor.nodes(*NEED_DEFAULTS):
        schema = onnx.defs.get_schema(node.op_type, editor.network.opset)
        for name, attribute in schema.attributes.items():
            if name not in node.attributes and attribute.default_value.type:
                node.attributes.add(ir.serde.deserialize_attribute(attribute.default_value))
                yield output_name(node)


def _write_forms(editor: Editor) -> Iterator[str]:
    for node in editor.nodes(*FORMS):
        new, name = Replacement(editor, node), output_name(node)
        sizes = new.tensor(new.x).sizes
        if sizes is not None:
            if result := FORMS[node.op_type](new, sizes):
                new.finish(result)
            yield name


def _result_sizes(new: Replacement) -> ir.Value:
    return new.value(np.array(new.tensor(new.node.outputs[0]).sizes, np.int64))


def _as_reshape(new: Replacement, sizes: tuple[int, ...]) -> ir.Value:
    """After a Squeeze or an Unsqueeze, x2paddle loses the shape."""
    return new.op("Reshape", new.x, _result_sizes(new))


def _matmul(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    """x2paddle drops a leading axis of size 1 from the second factor."""
    if len(sizes) >= (new.tensor(operand(new.node, 1)).rank or 0):
        return None
    return new.op("Reshape", new.again(*new.node.inputs), _result_sizes(new))


def _resize(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    """x2paddle knows half pixels only by PyTorch's name, and counts a Resize's inputs."""
    coordinates, after = new.attribute(COORDINATES), new.tensor(new.node.outputs[0]).sizes or ()
    if new.attribute("mode") == "linear":
        if coordinates == "asymmetric" or 1 in after[2:]:
            list(spell_out_resize(new))
            return None
        coordinates = coordinates if coordinates == "align_corners" else "pytorch_half_pixel"
    unused = np.zeros(0, np.float32)
    return new.again(new.x, unused, unused, after, **{COORDINATES: coordinates})


def _max_pool(new: Replacement, sizes: tuple[int, ...]) -> ir.Value:
    """x2paddle takes no dilations, not even of 1, and fills uneven pads with zeros."""
    pads = pads_of(new)
    if (pads[0] == pads[1]).all():
        return new.again(new.x, dilations=None)
    padded = _repeat_borders(new, sizes, np.pad(pads, ((0, 0), (2, 0))), "edge")
    return new.again(padded, dilations=None, pads=None)


def _pad(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    pads, mode = new.constant(1), new.attribute("mode")
    if pads is None or mode == "constant":
        return None
    return _repeat_borders(new, sizes, pads.reshape(2, -1), mode)


def _repeat_borders(
    new: Replacement, sizes: tuple[int, ...], pads: Array, mode: Literal["edge", "reflect"]
) -> ir.Value:
    if len(sizes) == IMAGE_AXES and not pads[:, :2].any():
        return new.op("Pad", new.x, pads.ravel(), mode=mode)
    y = new.x
    for axis in np.flatnonzero(pads.any(axis=0)).tolist():
        y = new.op("Gather", y, np.pad(np.arange(sizes[axis]), pads[:, axis], mode), axis=axis)
    return y


def _slice(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    """Paddle takes no negative axis, and gets backward steps wrong."""
    parameters = [each.tolist() for each in map(new.constant, (1, 2, 3, 4)) if each is not None]
    if len(parameters) < 4:
        return None
    y = new.x
    for start, end, axis, step in zip(*parameters, strict=True):
        places, axis = range(sizes[axis])[max(start, -sizes[axis]) : end : step], axis % len(sizes)
        if step < 0:
            y = new.op("Gather", y, list(places), axis=axis)
        else:
            y = new.op("Slice", y, [places.start], [places.stop], [axis], [step])
    return y


def _split(new: Replacement, sizes: tuple[int, ...]) -> list[ir.Value] | None:
    """x2paddle infers the shapes of equal parts, whatever the sizes are."""
    parts, axis = new.constant(1), new.attribute("axis", 0) % len(sizes)
    if parts is None or np.ptp(parts) == 0:
        return None
    edges = pairwise([0, *np.cumsum(parts).tolist()])
    return [new.op("Slice", new.x, [start], [end], [axis], [1]) for start, end in edges]


def _gather(new: Replacement, sizes: tuple[int, ...]) -> ir.Value:
    """Paddle takes a vector of indices, of which none is negative."""
    indices, axis = new.constant(1), new.attribute("axis", 0) % len(sizes)
    flat = (
        new.op("Reshape", new.input(1), [-1]) if indices is None else indices.ravel() % sizes[axis]
    )
    return new.op("Reshape", new.again(new.x, flat, axis=axis), _result_sizes(new))


def _prelu(new: Replacement, sizes: tuple[int, ...]) -> ir.Value:
    """x2paddle reads slopes only from a constant of channels x 1 x 1."""
    slopes = new.constant(1)
    by_channel = (
        None if slopes is None or len(sizes) < 2 else per_channel(slopes, sizes[1], len(sizes))
    )
    if by_channel is not None and len(sizes) > 2:
        return new.again(new.x, by_channel.astype(np.float32).reshape(-1, *[1] * (len(sizes) - 2)))
    positive = new.op("Relu", new.x)
    return new.op("Add", positive, new.op("Mul", new.op("Sub", new.x, positive), new.input(1)))


def _global_pool(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    if len(sizes) == IMAGE_AXES:
        return None
    op = "ReduceMax" if new.node.op_type == "GlobalMaxPool" else "ReduceMean"
    return _axis_by_axis(new, op, sizes, range(2, len(sizes)))


def _reduction(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    """Paddle-Lite's kernels take one axis of a small rank, or the two sides of an image."""
    given, rank = new.constant(1), len(sizes)
    listed = new.attribute("axes", range(rank)) if given is None else given.tolist()
    axes = [axis % rank for axis in listed]
    if (len(axes) == 1 and 1 < rank <= IMAGE_AXES) or (axes == [2, 3] and rank == IMAGE_AXES):
        return None
    return _axis_by_axis(new, new.node.op_type, sizes, axes)


def _axis_by_axis(
    new: Replacement, op: str, sizes: tuple[int, ...], axes: Iterable[int]
) -> ir.Value:
    y = new.x
    for axis in sorted(axes, reverse=True):
        columns = new.op("Reshape", y, [math.prod(sizes[:axis]), sizes[axis], -1])
        y = new.along(op, columns, [1], keepdims=1)
    return new.op("Reshape", y, _result_sizes(new))


def _instance_norm(new: Replacement, sizes: tuple[int, ...]) -> ir.Value:
    """Paddle-Lite's converter aborts on Paddle's own operator."""
    x = new.op("Reshape", new.x, [*sizes[:2], -1])
    gain, offset = (new.op("Reshape", new.input(index), [-1, 1]) for index in (1, 2))
    centred = new.op("Sub", x, new.along("ReduceMean", x, [2], keepdims=1))
    deviation = root_mean_square(new, centred, [2], new.attribute("epsilon", 1e-5))
    y = new.op("Add", new.op("Mul", new.op("Div", centred, deviation), gain), offset)
    return new.op("Reshape", y, sizes)


def _in_pairs(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    return reduce(new.again, new.node.inputs) if len(new.node.inputs) > 2 else None


def _clip(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    """Paddle's own takes neither computed limits nor int64."""
    are_fixed = all(new.constant(index) is not None or not new.input(index) for index in (1, 2))
    if are_fixed and new.tensor(new.x).dtype == np.float32:
        return None
    return clip(new, new.x, new.input(1), new.input(2))


def _gemm(new: Replacement, sizes: tuple[int, ...]) -> ir.Value | None:
    alpha = new.attribute("alpha", 1)
    if alpha == 1:
        return None
    return new.again(new.op("Mul", new.x, alpha), *new.node.inputs[1:], alpha=None)


def _top_k(new: Replacement, sizes: tuple[int, ...]) -> list[ir.Value]:
    """x2paddle loses the first of several outputs, unless a later one is read."""
    axis = new.attribute("axis", -1) % len(sizes)
    _, indices = new.ops("TopK", new.node.inputs, 2, **new.node.attributes)
    indices = new.op("Reshape", indices, _result_sizes(new))  # Nor can it give one as an output.
    return [new.op("GatherElements", new.x, indices, axis=axis), indices]


def _lstm(new: Replacement, sizes: tuple[int, ...]) -> list[ir.Value]:
    """x2paddle needs the bias, the first states and all three outputs."""
    directions, gates, size = new.tensor(operand(new.node, 2)).sizes or ()
    bias = new.input(3) or np.zeros((directions, 2 * gates), np.float32)
    states = [new.input(i) or np.zeros((directions, sizes[1], size), np.float32) for i in (5, 6)]
    inputs = [*new.node.inputs[:3], bias, new.input(4), *states]
    return new.ops("LSTM", inputs, 3, **new.node.attributes)


def _cast_boolean_constants(editor: Editor) -> Iterator[str]:
    """Paddle-Lite cannot store them."""
    for node in editor.nodes("And", "Or", "Where", "Xor"):
        new = Replacement(editor, node)
        for index, mask in enumerate(map(new.constant, range(len(node.inputs)))):
            if mask is not None and mask.dtype == bool:
                cast = new.op("Cast", mask.astype(np.float32), to=ir.DataType.BOOL)
                node.replace_input_with(index, cast)
                yield output_name(node)


REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
NEED_DEFAULTS = (
    *("ArgMax", "GatherElements", "LeakyRelu", "LogSoftmax", "Shrink", "Softmax"),
    *REDUCTIONS,
)
FORMS: dict[str, Form] = {
    "Clip": _clip,
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "InstanceNormalization": _instance_norm,
    "LSTM": _lstm,
    "MatMul": _matmul,
    "Max": _in_pairs,
    "MaxPool": _max_pool,
    "Min": _in_pairs,
    "Pad": _pad,
    "PRelu": _prelu,
    **dict.fromkeys(REDUCTIONS, _reduction),
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _as_reshape,
    "TopK": _top_k,
    "Unsqueeze": _as_reshape,
}
