"""Carry a gradient from a float graph's results back to every tensor before them.

With a random gradient at the results, its square at a tensor estimates how much of an error there
reaches the results. One pass thus weighs every tensor at once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from quantkit.arrays import Array, Feed
from quantkit.graph.network import Network, Node
from quantkit.operators import Kind, is_elementwise, kind_of, operands
from quantkit.simulate.linear import Linear
from quantkit.simulate.probes import Function, function_of, run_node
from quantkit.simulate.slopes import SLOPES
from quantkit.simulate.windows import Window

Tensors = Mapping[str, Array]
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast")
SUMS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")
NUDGE = np.float32(0.01)
# Past this, float32 cannot number a tensor's elements.
MOST_NUMBERED = 2**24


class Gradients:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._origins: dict[Node, tuple[Any, Feed]] = {}
        self._functions: dict[Node, Function] = {}

    def can_cross(self, node: Node) -> bool:
        return self._rule(node) is not None

    def backward(
        self, tensors: Tensors, seeds: Tensors, unwanted: Collection[str] = ()
    ) -> Iterator[tuple[str, Array]]:
        """Each tensor that the seeds depend on, with its gradient, from the last to the first."""
        waiting = dict(seeds)
        for node in reversed(self._network.nodes):
            arrived = {name: waiting.pop(name) for name in node.outputs if name in waiting}
            yield from arrived.items()
            wanted = (name not in unwanted for name in self._network.live.intersection(node.reads))
            if not (arrived and any(wanted)) or (rule := self._rule(node)) is None:
                continue
            for name, part in zip(node.inputs, rule(node, tensors, arrived), strict=False):
                if name in self._network.live and tensors[name].dtype == np.float32:
                    part = _unbroadcast(part, tensors[name].shape)
                    waiting[name] = waiting[name] + part if name in waiting else part
        yield from waiting.items()

    def _rule(self, node: Node) -> Callable[[Node, Tensors, Tensors], list[Array]] | None:
        network = self._network
        if any(
            network.tensors[name].dtype != np.float32
            for name in (*node.inputs[node.op == "Where" :][:1], node.output)
        ):
            return None
        if not any(
            n in network.live and network.tensors[n].dtype == np.float32 for n in node.reads
        ):
            return None
        if Linear.of(network, node):
            return self._layer
        if node.op in SLOPES:
            return _elementwise
        if node.op in RESHAPES:
            return _reshape
        if node.op in SUMS:
            return _sum
        if is_elementwise(network, node):
            return self._function
        if node.op in _RULES:
            return _RULES[node.op]
        if kind_of(node) is Kind.MOVE and network.tensors[node.inputs[0]].size < MOST_NUMBERED:
            return self._move
        return None

    def _layer(self, node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
        data, weight = tensors[node.inputs[0]], tensors[node.inputs[1]]
        return [Linear(node, weight.shape).pull_back(weight, arrived[node.output], data.shape)]

    def _function(self, node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
        """Any other activation, by finite differences."""
        if node not in self._functions:
            self._functions[node] = function_of(self._network, [node])
        function, x = self._functions[node], tensors[node.inputs[0]]
        return [arrived[node.output] * (function(x + NUDGE) - function(x - NUDGE)) / (2 * NUDGE)]

    def _move(self, node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
        """Moving the numbers of the elements shows where each output comes from."""
        data = tensors[node.inputs[0]]
        key = (
            data.shape,
            [tensors[name].tobytes() for name in node.reads if name not in operands(node)],
        )
        known, origins = self._origins.get(node, (None, {}))
        if known != key:
            numbers = np.arange(1, data.size + 1, dtype=np.float32).reshape(data.shape)
            given = {name: tensors[name] for name in node.reads} | {node.inputs[0]: numbers}
            moved = run_node(self._network, _nearest(node), given)
            origins = {n: a.clip(0, data.size).astype(np.int32).ravel() for n, a in moved.items()}
            self._origins[node] = (key, origins)
        sums = [np.bincount(origins[n], g.ravel(), data.size + 1) for n, g in arrived.items()]
        return [np.stack(sums).sum(axis=0)[1:].astype(np.float32).reshape(data.shape)]


def _nearest(node: Node) -> Node:
    """An interpolating Resize spreads a gradient much as a nearest one does."""
    if node.op != "Resize":
        return node
    copy = onnx.NodeProto(op_type=node.op, input=node.inputs, output=node.outputs)
    copy.attribute.extend(a for a in node.proto.attribute if a.name not in ("mode", "antialias"))
    return Node(copy)


def _unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.reshape(gradient.sum(axes), shape)


def _elementwise(node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
    inputs = [tensors[name] if name else None for name in node.inputs]
    slopes = SLOPES[node.op](node, tensors[node.output], *inputs)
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


_RULES = {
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
