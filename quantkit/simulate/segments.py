"""Cut a planned graph into segments that can be run one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantkit.graph.network import Network, Node
from quantkit.targets.plan import FusedOp


@dataclass(frozen=True)
class Segment:
    """A layer, and the fused ops that follow it up to the next layer."""

    fused_ops: Sequence[FusedOp]
    nodes: Sequence[Node]
    outputs: Sequence[str]  # its tensors that later segments read
    carried: frozenset[str]  # tensors of this and earlier segments that later segments read


def segments(network: Network, fused_ops: Sequence[FusedOp]) -> Iterator[Segment]:
    groups: list[list[FusedOp]] = []
    for fused in fused_ops:
        if fused.layer or not groups:
            groups.append([])
        groups[-1].append(fused)
    nodes = [[node for fused in group for node in fused.nodes] for group in groups]
    last_read = {
        name: i
        for i, group_nodes in enumerate(nodes)
        for node in group_nodes
        for name in node.reads
    }
    carried = frozenset(network.inputs)
    for i, (group, group_nodes) in enumerate(zip(groups, nodes, strict=True)):
        outputs = [
            name for node in group_nodes for name in node.outputs if last_read.get(name, i) > i
        ]
        carried = frozenset(name for name in (*carried, *outputs) if last_read.get(name, i) > i)
        yield Segment(group, group_nodes, outputs, carried)
