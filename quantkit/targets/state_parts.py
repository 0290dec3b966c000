"""Match the tensors that are cut out of a float state with those that are packed into it."""

from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from quantkit.graph.network import Network, Node
from quantkit.graph.queries import only_moves, operands
from quantkit.graph.session import Session
from quantkit.utils.arrays import Array, Feed


def matching_parts(
    network: Network, state: str, result: str, quantized: Container[str]
) -> Iterator[tuple[str, str]]:
    """Yield pairs of quantized tensors. The first holds values that the second had one step ago.

    The nodes that pack and unpack the state are run on numbers that say where each value is from.
    """
    moves = [node for node in network.nodes if _is_plain_move(network, node)]
    packing, wanted = list[Node](), {result}
    for node in reversed(moves):
        if any(name in wanted and name not in quantized for name in node.outputs):
            packing.insert(0, node)
            wanted.update(operands(node))
    unpacking, reached = list[Node](), {state}
    for node in moves:
        if all(name in reached and name not in quantized for name in operands(node)):
            unpacking.append(node)
            reached.update(node.outputs)
    sources, parts = (sorted(filter(quantized.__contains__, names)) for names in (wanted, reached))
    if not (sources and parts and network.tensors[state].sizes == network.tensors[result].sizes):
        return
    numbers = {source: number for number, source in enumerate(sources, 1)}
    packed = _run(network, packing, numbers, [result])[result]
    for part, origins in _run(network, unpacking, {state: packed}, parts).items():
        yield from ((part, source) for source in sources if numbers[source] in origins)


def _is_plain_move(network: Network, node: Node) -> bool:
    """Return whether the node moves activations of known sizes, with constant parameters."""
    if not only_moves(network, node) or {*node.reads} - network.constants.keys() != {
        *operands(node)
    }:
        return False
    tensors = [network.tensors[name] for name in (*operands(node), *node.outputs)]
    return all(tensor.size and tensor.dtype == np.float32 for tensor in tensors)


def _run(
    network: Network,
    nodes: Sequence[Node],
    given: Mapping[str, Array | int],
    outputs: Sequence[str],
) -> Feed:
    """Run the nodes. Their inputs that are not given are zero."""
    session = Session(network.segment(nodes, outputs), optimize=False)
    shapes = {name: network.tensors[name].sizes or () for name in session.inputs}
    return session.run(
        {n: np.full(shape, given.get(n, 0), np.float32) for n, shape in shapes.items()}
    )
