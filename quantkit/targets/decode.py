"""Find the decode: the end of the graph that the host runs, if the chip has no float operators.

It starts at each float operator that no quantized layer follows. It holds all that comes after
them, and reaches back through Sigmoid, Softmax and changes of layout. So the chip's outputs are
usually those of its last layers, each with its own scale.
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
    """Return the fused ops, with those of the decode marked and in float."""
    quantized = (fused.nodes[0] for fused in fused_ops if not fused.float_reason)
    layers = {node for node in quantized if kind_of(node) is Kind.LAYER}
    if not layers:  # Nothing would be left for the chip.
        return list(fused_ops)
    feeding = feeding_layers(network, layers)
    tail = [fused for fused in fused_ops if feeding.isdisjoint(fused.outputs)]
    data_ops = {fused for fused in tail if fused.outputs[0] in network.live}
    starts = {fused for fused in data_ops if fused.float_reason}
    decode = _with_followers(tail, _with_cheap_sources(tail, _with_followers(tail, starts)))
    decode &= data_ops  # Shape arithmetic is copied to whichever half needs it.
    return [
        replace(fused, in_decode=True, float_reason=fused.float_reason or FloatReason.DECODING)
        if fused in decode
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
