"""Which channels can be scaled without changing the float function, and which only together.

Each output channel of a layer gets a number, and the numbers flow through the graph as values
would. An Add ties the channels that it joins. An operator that scaling would disturb ties its
input to FIXED.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from quantkit.graph.evaluate import run_node
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network, Node
from quantkit.graph.norms import Norm, find_norms
from quantkit.graph.operators import OPERATORS
from quantkit.graph.queries import only_moves, operands
from quantkit.graph.shapes import ShapeInference
from quantkit.targets.plan import Layer, Plan
from quantkit.utils.arrays import Array, by_channel
from quantkit.utils.disjoint_sets import DisjointSets

FIXED = 0
# f(s * x) = s * f(x) for any s > 0.
HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "Abs", "Neg")
JOINS = ("Add", "Sub", "Sum", "Mean", "Max", "Min")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
WITHIN_CHANNELS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "Pad")


@dataclass(frozen=True)
class ChannelGroups:
    """Channels with one number take one factor. That of number FIXED is 1."""

    count: int
    tensors: dict[str, Array]  # each broadcasts to its tensor
    inputs: dict[Layer, Array]  # one a channel
    outputs: dict[Layer, Array]
    scaled: dict[str, Array]  # constants that take their channels' factors
    unscaled: dict[str, Array]  # and those that undo them
    clips: list[Node]  # scaled channels must stay under their bounds


def find_channel_groups(network: Network, plan: Plan, fixed: Iterable[str] = ()) -> ChannelGroups:
    """The graph's outputs keep their values, and so do the tensors named in `fixed`."""
    flow = _Flow(network)
    norms = {node: norm for norm in find_norms(network) for node in norm.nodes}
    for fused in plan.fused_ops:
        linear = (
            Linear.of(network, fused.nodes[0]) if fused.layer and not fused.float_reason else None
        )
        for node in fused.nodes:
            if fused.layer and linear and node.output == fused.layer.output:
                flow.cross_layer(fused.layer, linear)
            elif norm := norms.get(node):
                if node is norm.nodes[-1]:
                    flow.cross_norm(norm)
            elif not (linear and node is linear.node) and node.output in network.live:
                flow.cross(node)
    for name in (*network.outputs, *fixed):
        flow.fix(name)
    number = np.zeros(flow.count, int)
    for index, members in enumerate(flow.ties.groups()):  # FIXED came first, so it stays 0.
        number[members] = index
    return ChannelGroups(
        int(number.max()) + 1,
        {name: number[found] for name, found in flow.numbers.items()},
        {layer: number[found] for layer, found in flow.inputs.items()},
        {layer: number[found] for layer, found in flow.outputs.items()},
        {name: number[found] for name, found in flow.scaled.items()},
        {name: number[found] for name, found in flow.unscaled.items()},
        flow.clips,
    )


class _Flow:
    def __init__(self, network: Network) -> None:
        self.network = network
        shapes = {name: network.tensors[name].shape or () for name in network.inputs}
        self.parameters = ShapeInference(network, shapes).values
        self.ties: DisjointSets[int] = DisjointSets()
        self.ties.add(FIXED)
        self.count = 1
        self.numbers: dict[str, Array] = {}
        self.inputs: dict[Layer, Array] = {}
        self.outputs: dict[Layer, Array] = {}
        self.scaled: dict[str, Array] = {}
        self.unscaled: dict[str, Array] = {}
        self.clips: list[Node] = []

    def of(self, name: str) -> Array:
        return self.numbers.get(name, np.array(FIXED))

    def tie(self, first: Array, second: Array) -> Array:
        first, second = np.broadcast_arrays(first, second)
        for pair in set(zip(first.ravel().tolist(), second.ravel().tolist(), strict=True)):
            self.ties.join(*pair)
        return first

    def fix(self, name: str) -> None:
        self.ties.join(FIXED, *np.unique(self.of(name)).tolist())

    def cross_layer(self, layer: Layer, linear: Linear) -> None:
        groups, outputs, inputs, _ = linear.kernels(self.network.constants[layer.weight]).shape
        if (rank := self.network.tensors[layer.output].rank) is None:
            return self.fix(layer.data)
        self.inputs[layer] = self._by_channel(layer.data, linear.input_axis, groups * inputs)
        self.outputs[layer] = self._fresh(groups * outputs)
        shape = [1] * rank
        shape[linear.output_axis] = -1
        self.numbers[layer.output] = self.outputs[layer].reshape(shape)
        return None

    def cross_norm(self, norm: Norm) -> None:
        network, shape = self.network, self.network.tensors[norm.output].shape or (None,)

        def is_handle(name: str) -> bool:
            own = network.constants.get(name)
            return own is not None and own.shape == shape[-1:] and len(network.readers[name]) == 1

        if is_handle(norm.unscaling):
            self.unscaled[norm.unscaling] = self._by_channel(norm.input, -1, shape[-1] or 0)
        else:
            self.fix(norm.input)
        if norm.parameters and all(map(is_handle, norm.parameters)):
            self.scaled |= dict.fromkeys(norm.parameters, numbers := self._fresh(shape[-1] or 0))
            self.numbers[norm.output] = _with_rank(numbers, len(shape))

    def _fresh(self, count: int) -> Array:
        self.count += count
        self.ties.add(*range(self.count - count, self.count))
        return np.arange(self.count - count, self.count)

    def _by_channel(self, name: str, axis: int, count: int) -> Array:
        """One number a channel, for a reader that treats all its places alike."""
        if (numbers := self.of(name)).ndim:
            rows = by_channel(numbers, axis)
            numbers = self.tie(rows[:, :1], rows)[:, 0]
        return np.broadcast_to(numbers, count)

    def cross(self, node: Node) -> None:
        if self.numbers.keys().isdisjoint(node.reads):
            return
        passed = self._passed(node) if node.op in OPERATORS else None
        if passed is None:
            for name in node.reads:
                self.fix(name)
        else:
            self.numbers.update(passed)

    def _passed(self, node: Node) -> dict[str, Array] | None:
        network, first = self.network, self.of(node.inputs[0])
        rank = network.tensors[node.output].rank
        if rank is None or self.numbers.keys() & (set(node.reads) - set(operands(node))):
            return None
        if node.op in JOINS:
            return {node.output: _with_rank(reduce(self.tie, map(self.of, node.inputs)), rank)}
        if node.op == "Mul":  # One side carries the factor; the other, such as a gate, cannot.
            carrier, other = node.inputs if node.inputs[0] in self.numbers else node.inputs[::-1]
            self.fix(other)
            return {node.output: _with_rank(self.of(carrier), rank)}
        if node.op == "Clip" and all(n in network.constants for n in node.reads[1:]):
            self.clips.append(node)
            return {node.output: first}
        if node.op in HOMOGENEOUS or (node.op in WITHIN_CHANNELS and self._keeps_channels(node)):
            return {node.output: first}
        if node.op in REDUCTIONS or (only_moves(network, node) and "Pool" not in node.op):
            return self._moved(node)
        return None

    def _keeps_channels(self, node: Node) -> bool:
        numbers = self.of(node.inputs[0])
        before, after = (self.network.tensors[n].shape or () for n in (node.inputs[0], node.output))
        fills = node.op == "Pad" and not only_moves(self.network, node)
        return not fills and numbers.size == numbers.shape[1] and before[1:2] == after[1:2]

    def _moved(self, node: Node) -> dict[str, Array] | None:
        data = operands(node)
        given = {name: self.parameters.get(name) for name in node.reads if name not in data}
        for name in data:
            sizes = self.network.tensors[name].sizes
            shape = self.of(name).shape if node.op in REDUCTIONS else sizes
            if shape is not None:
                given[name] = np.broadcast_to(self.of(name), shape).astype(np.float32, order="C")
        known = {name: value for name, value in given.items() if value is not None}
        if len(known) < len(node.reads):
            return None
        moved = run_node(self.network, node, known)
        if node.op in REDUCTIONS and moved[node.output].size != known[data[0]].size:
            return None
        return {name: _compressed(values).astype(int) for name, values in moved.items()}


def _with_rank(numbers: Array, rank: int) -> Array:
    return numbers.reshape((1,) * (rank - numbers.ndim) + numbers.shape)


def _compressed(values: Array) -> Array:
    """The smallest array that broadcasts to these values."""
    for axis in reversed(range(values.ndim)):
        if values.size and (values == (first := values.take([0], axis))).all():
            values = first
    return values
