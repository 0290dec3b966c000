"""The gradient at each input of an operator, from those that have arrived at its outputs."""

from collections.abc import Callable, Mapping

import numpy as np

from quantkit.graph.network import Node
from quantkit.graph.windows import Window
from quantkit.sensitivity.derivatives import DERIVATIVES
from quantkit.utils.arrays import Array

Tensors = Mapping[str, Array]
Vjp = Callable[[Node, Tensors, Tensors], list[Array]]


def _elementwise(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    inputs = [tensors[name] if name else None for name in node.inputs]
    slopes = DERIVATIVES[node.op](node, tensors[node.output], *inputs)
    gradient = arrived[node.output]
    return [gradient if slope is None else gradient * slope for slope in slopes]


def _reshape(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    return [arrived[node.output].reshape(tensors[node.inputs[0]].shape)]


def _with_reduced_axes(node: Node, tensors: Tensors, reduced: Array) -> Array:
    if reduced.ndim == (rank := tensors[node.inputs[0]].ndim):
        return reduced
    axes = tuple(node.attributes.get("axes", tensors.get(node.input(1), ())))
    return np.expand_dims(reduced, axes or tuple(range(rank)))


def _sum(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    data, gradient = (
        tensors[node.inputs[0]],
        _with_reduced_axes(node, tensors, arrived[node.output]),
    )
    share = 1 if node.op == "ReduceSum" else gradient.size / max(data.size, 1)
    return [np.broadcast_to(gradient * share, data.shape)]


def _extreme(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    gradient, found = (
        _with_reduced_axes(node, tensors, t[node.output]) for t in (arrived, tensors)
    )
    return [gradient * (tensors[node.inputs[0]] == found)]


def _concat(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    axis = node.attributes["axis"]
    ends = np.cumsum([tensors[name].shape[axis] for name in node.inputs])
    return np.split(arrived[node.output], ends[:-1], axis)


def _split(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    parts = [arrived[n] if n in arrived else np.zeros_like(tensors[n]) for n in node.outputs]
    return [np.concatenate(parts, node.attributes.get("axis", 0))]


def _transpose(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    order = node.attributes.get("perm")
    return [arrived[node.output].transpose(None if order is None else np.argsort(order))]


def _pool(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    data, result = tensors[node.inputs[0]], tensors[node.output]
    window = Window.of(node, node.attributes["kernel_shape"], data.shape[2:], result.shape[2:])
    pulled = np.zeros_like(data)
    left = arrived[node.output] / (1 if node.op == "MaxPool" else len(window.offsets))
    for _, fine, coarse in window.regions():
        if node.op == "MaxPool":  # Of equal maxima, the first takes all.
            taken = left[coarse] * (data[fine] == result[coarse])
            left[coarse] -= taken
            pulled[fine] += taken
        else:
            pulled[fine] += left[coarse]
    return [pulled]


def _softmax(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    shares, gradient = tensors[node.output], arrived[node.output]
    mean = (gradient * shares).sum(node.attributes.get("axis", -1), keepdims=True)
    return [shares * (gradient - mean)]


def _normalization(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    x, gradient = tensors[node.inputs[0]], arrived[node.output] * tensors[node.inputs[1]]
    axes = tuple(range(node.attributes.get("axis", -1) % x.ndim, x.ndim))
    if node.op == "LayerNormalization":
        x, gradient = (each - each.mean(axes, keepdims=True) for each in (x, gradient))
    power = np.square(x).mean(axes, keepdims=True) + node.attributes.get("epsilon", 1e-5)
    return [(gradient - x * (gradient * x).mean(axes, keepdims=True) / power) / np.sqrt(power)]


def _where(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    chosen, gradient = tensors[node.inputs[0]], arrived[node.output]
    return [gradient, gradient * chosen, gradient * ~chosen]


def _product(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    left, right = (tensors[name] for name in node.inputs)
    gradient = arrived[node.output]
    if right.ndim == 1:
        return [gradient[..., None] * right, gradient[..., None] * left]
    if left.ndim == 1:
        return [(right @ gradient[..., None])[..., 0], left[:, None] * gradient[..., None, :]]
    return [gradient @ right.swapaxes(-1, -2), left.swapaxes(-1, -2) @ gradient]


VJPS: dict[str, Vjp] = {
    **dict.fromkeys(DERIVATIVES, _elementwise),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast"), _reshape),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), _sum),
    "AveragePool": _pool,
    "Concat": _concat,
    "GlobalMaxPool": _extreme,
    "LayerNormalization": _normalization,
    "RMSNormalization": _normalization,
    "Where": _where,
    "MatMul": _product,
    "MaxPool": _pool,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}
