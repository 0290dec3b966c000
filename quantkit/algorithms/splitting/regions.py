"""Find the regions of a graph in which no channel touches another.

A region starts at dense layers, passes through channel-wise operators (activations, depthwise
layers, pools, sums, Concat), and ends at dense layers. Each channel of a starting layer gets an
id, which follows it through the region. An Add or Mul of two tensors merges their ids.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.layer_blocks import dense_layers
from quantkit.graph.channel_axis import axis_after, joins_channels
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network, Node
from quantkit.graph.operators import OPERATORS
from quantkit.graph.queries import operands
from quantkit.targets.plan import Plan
from quantkit.utils.arrays import Array
from quantkit.utils.disjoint_sets import DisjointSets


@dataclass(frozen=True, eq=False)
class Region:
    count: int  # of ids
    ids: Mapping[str, Array]  # of each tensor's channels
    axes: Mapping[str, int]


def is_depthwise(network: Network, node: Node) -> bool:
    linear = Linear.of(network, node)
    return bool(linear and linear.groups > 1 and linear.shape[:2] == (linear.groups, 1))


def find_regions(network: Network, plan: Plan, frozen: Collection[str]) -> list[Region]:
    """A region with a `frozen` tensor, or with an operator that cannot be split, is left out."""
    flow = _Flow(network, plan)
    for node in network.nodes:
        flow.cross(node)
    blocked = {*flow.blocked, *frozen, *network.outputs}
    return [flow.region(names) for names in flow.linked.groups() if blocked.isdisjoint(names)]


class _Flow:
    def __init__(self, network: Network, plan: Plan) -> None:
        self._network, self._dense = network, dense_layers(network, plan)
        self._ids: dict[str, Array] = {}
        self._axes: dict[str, int] = {}
        self._same: DisjointSets[int] = DisjointSets()
        self._count = 0
        self.linked: DisjointSets[str] = DisjointSets()
        self.blocked: set[str] = set()

    def region(self, names: Sequence[str]) -> Region:
        roots = {name: [self._same.root(i) for i in self._ids[name].tolist()] for name in names}
        known = np.unique(np.concatenate(list(roots.values())))
        ids = {name: np.searchsorted(known, each) for name, each in roots.items()}
        return Region(len(known), ids, {name: self._axes[name] for name in names})

    def cross(self, node: Node) -> None:
        sources = [name for name in node.reads if name in self._ids]
        if node in self._dense:
            self._cross_dense(node)
        elif sources and node.op != "Shape" and not self._cross_channel_wise(node):
            self.blocked.update(sources)

    def _cross_dense(self, node: Node) -> None:
        data, sizes = node.inputs[0], self._network.tensors[node.output].sizes
        linear = Linear(node, self._network.constants[node.inputs[1]].shape)
        if not sizes or (data in self._axes and self._axes[data] != linear.input_axis % len(sizes)):
            self.blocked.add(data)
        if sizes:
            ids = self._count + np.arange(sizes[linear.output_axis])
            self._count += len(ids)
            self._same.add(*ids.tolist())
            self._add(node.output, ids, linear.output_axis % len(sizes), [])

    def _cross_channel_wise(self, node: Node) -> bool:
        network = self._network
        sources = [name for name in node.inputs if name in self._ids]
        if node.op not in OPERATORS or len(node.outputs) > 1 or not sources:
            return False
        others = [name for name in operands(node) if name not in sources]
        if not network.constants.keys() >= set(others) or (others and node.op == "Concat"):
            return False
        ids, axes = [self._ids[name] for name in sources], {self._axes[name] for name in sources}
        if len(axes) == 1 and joins_channels(network, node, *axes):
            self._add(node.output, np.concatenate(ids), axes.pop(), sources)
            return True
        if not (is_depthwise(network, node) and axes == {1}):
            after = {axis_after(network, node, name, self._axes[name]) for name in sources}
            if len(after) > 1 or None in after:
                return False
            axes = {axis for axis in after if axis is not None}
        for same in zip(*(each.tolist() for each in ids), strict=True) if len(ids) > 1 else ():
            self._same.join(*same)
        self._add(node.output, ids[0], axes.pop(), sources)
        return True

    def _add(self, name: str, ids: Array, axis: int, sources: Sequence[str]) -> None:
        self._ids[name], self._axes[name] = ids, axis
        self.linked.join(name, *sources)
