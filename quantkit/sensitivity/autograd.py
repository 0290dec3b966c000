"""Carry a gradient from a float graph's results back to every tensor before them.

With a random gradient at the results, its square at a tensor estimates how much of an error there
reaches the results. One pass thus weighs every tensor at once.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx

from quantkit.graph.evaluate import Function, function_of, run_node
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network, Node
from quantkit.graph.operators import Kind
from quantkit.graph.queries import is_elementwise, kind_of, operands
from quantkit.sensitivity.vjp import VJPS, Tensors, Vjp
from quantkit.utils.arrays import Array, Feed

NUDGE = np.float32(0.01)
# Past this, float32 cannot number a tensor's elements.
MOST_NUMBERED = 2**24


class Autograd:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._origins: dict[Node, tuple[Any, Feed]] = {}
        self._functions: dict[Node, Function] = {}

    def can_cross(self, node: Node) -> bool:
        return self._vjp(node) is not None

    def backward(
        self, tensors: Tensors, output_gradients: Tensors, unwanted: Collection[str] = ()
    ) -> Iterator[tuple[str, Array]]:
        """Each tensor that the seeds depend on, with its gradient, from the last to the first."""
        waiting = dict(output_gradients)
        for node in reversed(self._network.nodes):
            arrived = {name: waiting.pop(name) for name in node.outputs if name in waiting}
            yield from arrived.items()
            wanted = (name not in unwanted for name in self._network.live.intersection(node.reads))
            if not (arrived and any(wanted)) or (vjp_rule := self._vjp(node)) is None:
                continue
            for name, part in zip(node.inputs, vjp_rule(node, tensors, arrived), strict=False):
                if name in self._network.live and tensors[name].dtype == np.float32:
                    part = _unbroadcast(part, tensors[name].shape)
                    waiting[name] = waiting[name] + part if name in waiting else part
        yield from waiting.items()

    def _vjp(self, node: Node) -> Vjp | None:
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
        if node.op in VJPS:
            return VJPS[node.op]
        if is_elementwise(network, node):
            return self._function
        if kind_of(node) is Kind.MOVE and network.tensors[node.inputs[0]].size < MOST_NUMBERED:
            return self._move
        return None

    def _layer(self, node: Node, tensors: Tensors, arrived: Tensors) -> list[Array]:
        data, weight = tensors[node.inputs[0]], tensors[node.inputs[1]]
        return [Linear(node, weight.shape).vjp(weight, arrived[node.output], data.shape)]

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
