"""Cut a planned graph into segments that can be run one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantkit.graph.network import Network, Node
from quantkit.targets.plan import Step


@dataclass(frozen=True)
class Segment:
    """A layer, with the steps up to the next one."""

    steps: Sequence[Step]
    nodes: Sequence[Node]
    outputs: Sequence[str]  # what later segments read of it
    carried: frozenset[str]  # all that later segments read, of this one and earlier ones


def segments(network: Network, steps: Sequence[Step]) -> Iterator[Segment]:
    runs: list[list[Step]] = []
    for step in steps:
        if step.layer or not runs:
            runs.append([])
        runs[-1].append(step)
    nodes = [[node for step in run for node in step.nodes] for run in runs]
    last_read = {name: i for i, own in enumerate(nodes) for node in own for name in node.reads}
    carried = frozenset(network.inputs)
    for i, (run, own) in enumerate(zip(runs, nodes, strict=True)):
        outputs = [name for node in own for name in node.outputs if last_read.get(name, i) > i]
        carried = frozenset(name for name in (*carried, *outputs) if last_read.get(name, i) > i)
        yield Segment(run, own, outputs, carried)
