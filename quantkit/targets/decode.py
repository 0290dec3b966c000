"""Find the decode: the float end of the graph, which no quantized layer follows.

It holds all that comes after its first float operators. It also reaches back through Sigmoid,
Softmax and changes of layout, so that each of the last layers has a scale of its own.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from quantkit.graph.network import Network
from quantkit.graph.operators import LAYOUT_OPERATORS, Kind
from quantkit.graph.queries import feeding_layers, kind_of
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import FusedOp

LOGIT_READERS = ("Sigmoid", "Softmax")


def with_decode(network: Network, fused_ops: Sequence[FusedOp]) -> list[FusedOp]:
    """For a chip without float operators, mark the fused ops that the host runs in float."""
    tail = _tail(network, fused_ops)
    starts = {fused for fused in tail if fused.float_reason and fused.outputs[0] in network.live}
    decode = _with_followers(tail, _with_cheap_sources(tail, _with_followers(tail, starts)))
    return _marked(network, fused_ops, decode, in_decode=True)


def with_float_concats(network: Network, fused_ops: Sequence[FusedOp]) -> list[FusedOp]:
    """For any other chip, start the float decoding at the Concats that gather its inputs.

    In 8 bits, they would force the widest range of a detector's strides on all of them.
    """
    if not (starts := {op for op in fused_ops if op.float_reason is FloatReason.DECODING}):
        return list(fused_ops)
    tail = _tail(network, fused_ops)
    sources = _with_cheap_sources(tail, starts)
    concats = {op for op in sources if op.nodes[0].op == "Concat" and not op.float_reason}
    return _marked(network, fused_ops, _with_followers(tail, concats), in_decode=False)


def _tail(network: Network, fused_ops: Sequence[FusedOp]) -> list[FusedOp]:
    """Return the fused ops after the last quantized layers; none if there is no such layer."""
    quantized = (fused.nodes[0] for fused in fused_ops if not fused.float_reason)
    layers = {node for node in quantized if kind_of(node) is Kind.LAYER}
    feeding = feeding_layers(network, layers)
    return [fused for fused in fused_ops if layers and feeding.isdisjoint(fused.outputs)]


def _marked(
    network: Network, fused_ops: Sequence[FusedOp], decode: Collection[FusedOp], in_decode: bool
) -> list[FusedOp]:
    """Shape arithmetic is not marked, because it is copied to wherever it is needed."""
    return [
        replace(fused, in_decode=in_decode, float_reason=fused.float_reason or FloatReason.DECODING)
        if fused in decode and fused.outputs[0] in network.live
        else fused
        for fused in fused_ops
    ]


def _with_followers(tail: Sequence[FusedOp], decode: Collection[FusedOp]) -> set[FusedOp]:
    found, written = set(decode), set[str]()
    for fused in tail:
        if fused in found or any(written.intersection(node.reads) for node in fused.nodes):
            found.add(fused)
            written.update(fused.outputs)
    return found


def _with_cheap_sources(tail: Sequence[FusedOp], decode: Collection[FusedOp]) -> set[FusedOp]:
    """Add the operators in front of the decode that would only lose precision on the chip."""
    found, read = set(decode), set[str]()
    for fused in reversed(tail):
        first, *others = fused.nodes
        is_cheap = not others and first.op in (*LAYOUT_OPERATORS, *LOGIT_READERS)
        if fused in found or (is_cheap and read.intersection(fused.outputs)):
            found.add(fused)
            read.update(name for node in fused.nodes for name in node.reads)
    return found
