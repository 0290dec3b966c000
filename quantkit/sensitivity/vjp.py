"""Vector-Jacobian products (VJPs): an operator's input gradients from its output gradients."""

from collections.abc import Callable, Mapping

import numpy as np

from quantkit.graph.network import Node
from quantkit.graph.windows import Window
from quantkit.sensitivity.derivatives import DERIVATIVES
from quantkit.utils.arrays import Array

Tensors = Mapping[str, Array]
# Takes the node, all forward tensors, and the gradients at the node's outputs.
Vjp = Callable[[Node, Tensors, Tensors], list[Array]]


def _elementwise(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    inputs = [tensors[name] if name else None for name in node.inputs]
    slopes = DERIVATIVES[node.op](node, tensors[node.output], *inputs)
    gradient = gradients[node.output]
    return [gradient if slope is None else gradient * slope for slope in slopes]


def _reshape(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    return [gradients[node.output].reshape(tensors[node.inputs[0]].shape)]


def _with_reduced_axes(node: Node, tensors: Tensors, reduced: Array) -> Array:
    """Restore the axes that a reduction removed, with size 1."""
    if reduced.ndim == (rank := tensors[node.inputs[0]].ndim):
        return reduced
    axes = tuple(node.attributes.get("axes", tensors.get(node.input(1), ())))
    return np.expand_dims(reduced, axes or tuple(range(rank)))


def _sum(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    data, gradient = (
        tensors[node.inputs[0]],
        _with_reduced_axes(node, tensors, gradients[node.output]),
    )
    factor = 1 if node.op == "ReduceSum" else gradient.size / max(data.size, 1)
    return [np.broadcast_to(gradient * factor, data.shape)]


def _min_or_max(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    gradient, extreme = (
        _with_reduced_axes(node, tensors, t[node.output]) for t in (gradients, tensors)
    )
    return [gradient * (tensors[node.inputs[0]] == extreme)]


def _concat(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    axis = node.attributes["axis"]
    ends = np.cumsum([tensors[name].shape[axis] for name in node.inputs])
    return np.split(gradients[node.output], ends[:-1], axis)


def _split(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    parts = [gradients[n] if n in gradients else np.zeros_like(tensors[n]) for n in node.outputs]
    return [np.concatenate(parts, node.attributes.get("axis", 0))]


def _transpose(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    order = node.attributes.get("perm")
    return [gradients[node.output].transpose(None if order is None else np.argsort(order))]


def _pool(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    data, result = tensors[node.inputs[0]], tensors[node.output]
    window = Window.of(node, node.attributes["kernel_shape"], data.shape[2:], result.shape[2:])
    input_gradient = np.zeros_like(data)
    remaining = gradients[node.output] / (1 if node.op == "MaxPool" else len(window.offsets))
    for _, input_region, output_region in window.regions():
        if node.op == "MaxPool":  # If maxima are equal, the first takes the whole gradient.
            taken = remaining[output_region] * (data[input_region] == result[output_region])
            remaining[output_region] -= taken
            input_gradient[input_region] += taken
        else:
            input_gradient[input_region] += remaining[output_region]
    return [input_gradient]


def _softmax(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    probabilities, gradient = tensors[node.output], gradients[node.output]
    mean = (gradient * probabilities).sum(node.attributes.get("axis", -1), keepdims=True)
    return [probabilities * (gradient - mean)]


def _normalization(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    x, gradient = tensors[node.inputs[0]], gradients[node.output] * tensors[node.inputs[1]]
    axes = tuple(range(node.attributes.get("axis", -1) % x.ndim, x.ndim))
    if node.op == "LayerNormalization":
        x, gradient = (array - array.mean(axes, keepdims=True) for array in (x, gradient))
    variance = np.square(x).mean(axes, keepdims=True) + node.attributes.get("epsilon", 1e-5)
    return [
        (gradient - x * (gradient * x).mean(axes, keepdims=True) / variance) / np.sqrt(variance)
    ]


def _where(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    condition, gradient = tensors[node.inputs[0]], gradients[node.output]
    return [gradient, gradient * condition, gradient * ~condition]


def _matmul(node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
    left, right = (tensors[name] for name in node.inputs)
    gradient = gradients[node.output]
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
    "GlobalMaxPool": _min_or_max,
    "LayerNormalization": _normalization,
    "RMSNormalization": _normalization,
    "Where": _where,
    "MatMul": _matmul,
    "MaxPool": _pool,
    "ReduceMax": _min_or_max,
    "ReduceMin": _min_or_max,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}
