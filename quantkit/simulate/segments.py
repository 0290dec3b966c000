"""Cut a planned graph into segments that can be run one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantkit.graph.network import Network, Node
from quantkit.targets.plan import FusedOp


@dataclass(frozen=True)
class Segment:
    """A layer, with the steps up to the next one."""

    fused_ops: Sequence[FusedOp]
    nodes: Sequence[Node]
    outputs: Sequence[str]  # what later segments read of it
    carried: frozenset[str]  # all that later segments read, of this one and earlier ones


def segments(network: Network, fused_ops: Sequence[FusedOp]) -> Iterator[Segment]:
    runs: list[list[FusedOp]] = []
    for fused in fused_ops:
        if fused.layer or not runs:
            runs.append([])
        runs[-1].append(fused)
    nodes = [[node for fused in run for node in fused.nodes] for run in runs]
    last_read = {name: i for i, own in enumerate(nodes) for node in own for name in node.reads}
    carried = frozenset(network.inputs)
    for i, (run, own) in enumerate(zip(runs, nodes, strict=True)):
        outputs = [name for node in own for name in node.outputs if last_read.get(name, i) > i]
        carried = frozenset(name for name in (*carried, *outputs) if last_read.get(name, i) > i)
        yield Segment(run, own, outputs, carried)
