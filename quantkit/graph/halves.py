"""Cut a network in two, so that the second half reads the outputs of the first, and join them."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import onnx

from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import SHAPE_READERS, Network, Tensor
from quantkit.graph.shapes import trace


def halves(network: Network, later: Collection[str]) -> tuple[Network, Network]:
    """Return the network without the nodes that write the tensors `later`, and those nodes.

    The second half has all outputs of the network. It passes on those that the first computes.
    """
    read = {name for node in network.nodes if node.output in later for name in node.reads}
    at_hand = {*later, *network.inputs, *network.outputs, *read}
    needed, nodes = set(network.outputs), []
    for node in reversed(network.nodes):
        # Shape arithmetic is copied, except where it needs a tensor that only the first half has.
        is_copied = node.output not in network.live and (
            node.op not in SHAPE_READERS or node.inputs[0] in at_hand
        )
        if needed.intersection(node.outputs) and (node.output in later or is_copied):
            needed.update(node.reads)
            nodes.append(node)
    needed -= {name for node in nodes for name in node.outputs}
    first = first_half(network, [name for name in network.producer if name in needed])
    inputs = {name: value for name, value in network.inputs.items() if name in needed}
    second = replace(network, nodes=nodes[::-1], inputs={**first.outputs, **inputs})
    return first, without_dead_code(second.with_header(metadata_props=[]))


def first_half(network: Network, outputs: Iterable[str]) -> Network:
    """Return the part of the network that computes these tensors, with the inputs that it reads."""
    general = trace(network, {}).tensors  # for every size of the inputs, not only the traced one

    def declared(name: str) -> onnx.ValueInfoProto:
        if name in network.outputs:
            return network.outputs[name]
        if general[name].rank is not None:
            return general[name].declared(name)
        traced = network.tensors[name]
        return Tensor(traced.dtype, (None,) * (traced.rank or 0)).declared(name)

    first = without_dead_code(replace(network, outputs={name: declared(name) for name in outputs}))
    read = {name for node in first.nodes for name in node.reads}
    return replace(first, inputs={n: value for n, value in first.inputs.items() if n in read})


def joined(first: Network, second: Network) -> Network:
    """Return the network that runs one half after the other."""
    nodes = [node for node in second.nodes if node.output not in first.producer]
    inputs = {name: value for name, value in second.inputs.items() if name not in first.outputs}
    return replace(
        first,
        nodes=[*first.nodes, *nodes],
        constants={**first.constants, **second.constants},
        inputs={**first.inputs, **inputs},
        outputs=second.outputs,
    )
