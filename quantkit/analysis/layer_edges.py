"""The edges of the report's graph: which layers and graph inputs each layer reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from quantkit.analysis.records.report import LayerLoss
from quantkit.graph.network import Network, Node
from quantkit.graph.weighted import layers_in


class Sources(NamedTuple):
    """The layers and inputs that a tensor depends on. Each set is a bit mask, to stay small."""

    nearest: int  # those that reach it without passing a layer
    behind: int  # those that reach it through a layer


def upstream_layers(network: Network) -> dict[str, list[str]]:
    """Return the nearest layers or graph inputs before each layer. A layer is named by its output.

    In a chain of residual sums, every earlier layer is a nearest one. Only the latest skip
    connection is kept, so the edges do not grow with the square of the depth. Each layer that is
    left out still has a path through the others.
    """
    names = list(network.inputs)  # by their bit
    sources = {name: Sources(1 << bit, 0) for bit, name in enumerate(names)}
    upstream: dict[str, list[str]] = {}
    for node in network.nodes:
        reads = network.live.intersection(node.reads) if node.output in network.live else ()
        nearest, behind = _joined({sources[name] for name in reads})
        # A Loop or an If may hold several layers. They are shown side by side.
        if layers := [layer.node.output for layer in layers_in(network, node)]:
            upstream |= {name: [names[bit] for bit in _set_bits(nearest)] for name in layers}
            nearest, behind = (2 ** len(layers) - 1) << len(names), nearest | behind
            names += layers
        sources |= dict.fromkeys(node.outputs, Sources(nearest, behind))
    return upstream


def merged_upstream(parts: Sequence[LayerLoss], origins: Mapping[str, Node]) -> list[str]:
    """Return what the parts of one layer read, with each split layer under the user's name."""

    def whole(name: str) -> str:
        return origins[name].output if name in origins else name

    names = dict.fromkeys(whole(name) for part in parts for name in part.upstream)
    return [name for name in names if name != whole(parts[0].output)]


def _joined(operands: set[Sources]) -> Sources:
    if len(operands) == 1:
        return operands.pop()
    nearest = behind = 0
    for operand in operands:
        nearest |= operand.nearest & ~operand.behind
        behind |= operand.behind
    return Sources(nearest, behind)


def _set_bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
