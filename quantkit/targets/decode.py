"""Find the decode: the float end of the graph, which no quantized layer follows.

It holds all that comes after its first float operators. It also reaches back through Sigmoid,
Softmax and changes of layout, so that each of the last layers has a scale of its own.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.network import Network, Node, reads_of
from quantkit.graph.operators.table import FloatReason, Kind, Trait
from quantkit.graph.queries import feeding_layers, kind_of
from quantkit.quant.weights import Layer
from quantkit.targets.plan import EncodingGroup, Exempt, FusedOp

ON_CHIP = "__chip"
LOGIT_READERS = ("Sigmoid", "Softmax")
# Beyond this, a Sigmoid is within 0.00005 of 0 or 1, far under any threshold for a score.
SIGMOID_FLAT = 10.0


def with_decode(network: Network, fused_ops: Sequence[FusedOp]) -> list[FusedOp]:
    """For a chip without float operators, mark the fused ops that the host runs in float."""
    tail = _tail(network, fused_ops)
    starts = {fused for fused in tail if fused.float_reason and fused.outputs[0] in network.live}
    decode = _with_followers(tail, _with_cheap_sources(tail, _with_followers(tail, starts)))
    marked = _marked(network, fused_ops, decode, in_decode=True)
    if not decode:
        return marked
    # A copy stays quantized, so that the output which it passes on keeps its encoding.
    return [replace(op, in_decode=True) if _copies_output(network, op) else op for op in marked]


def with_output_copies(network: Network, decoded: Collection[str]) -> Network:
    """Give the chip its own name for each output that the decode passes on, and copy it there.

    For an output that is also an input, onnxruntime up to 1.25 returns memory that it does not own.
    """
    passed_on = (network.outputs.keys() & network.producer.keys()).difference(decoded)
    on_chip = {name: name + ON_CHIP for name in sorted(passed_on)}
    new = NetworkBuilder(network)
    for node in network.nodes:
        new.add(node.renamed(on_chip))
        for name in node.outputs:
            if name in on_chip:
                new.op("Identity", on_chip[name], output=name, name=f"{name}__copy")
    tensors = {source: network.tensors[name] for name, source in on_chip.items()}
    return replace(new.result(), tensors={**network.tensors, **tensors})


def with_float_concats(network: Network, fused_ops: Sequence[FusedOp]) -> list[FusedOp]:
    """For any other chip, start the float decoding at the Concats that gather its inputs.

    In 8 bits, they would force the widest range of a detector's strides on all of them.
    """
    starts = {fused for fused in fused_ops if fused.float_reason is FloatReason.DECODING}
    if not starts:
        return list(fused_ops)
    tail = _tail(network, fused_ops)
    sources = _with_cheap_sources(tail, starts)
    concats = {op for op in sources if op.nodes[0].op == "Concat" and not op.float_reason}
    return _marked(network, fused_ops, _with_followers(tail, concats), in_decode=False)


def with_logit_limits(
    network: Network, fused_ops: Sequence[FusedOp], groups: Sequence[EncodingGroup]
) -> list[EncodingGroup]:
    """Find the groups that the decode reads as logits, and say where they may be clipped.

    The range that suits the many logits of the background would clip the rare ones of the objects.
    """
    decoding = (op for op in fused_ops if op.in_decode or op.float_reason is FloatReason.DECODING)
    decode = [node for fused in decoding for node in fused.nodes]
    readers = defaultdict(set, {name: {"output"} for name in network.outputs})
    for node in reversed(decode):  # Find the operators that each tensor's values end up in.
        later = {op for name in node.outputs for op in readers[name]}
        for name in node.reads:
            readers[name] |= later if node.has(Trait.LAYOUT) else {node.op}

    def marked(group: EncodingGroup) -> EncodingGroup:
        names = [consumer.tensor for consumer in group.consumers]
        ops = {op for name in names for op in readers[name]}
        on_chip = any(node not in decode for name in names for node in network.readers[name])
        if ops.isdisjoint(LOGIT_READERS) or on_chip:
            return group
        return replace(group, logit_limit=SIGMOID_FLAT if ops == {"Sigmoid"} else math.inf)

    return [marked(group) for group in groups]


def float_expectations(network: Network, fused_ops: Sequence[FusedOp]) -> Exempt:
    """Return each layer that only takes the expected value of a Softmax, and that Softmax.

    A detector's DFL is such a layer. In 8 bits, the rounded probabilities and distances move every
    box, and save almost no time. So they run in float, where only float decoding follows them.
    """
    decoding = {n for op in fused_ops if op.float_reason is FloatReason.DECODING for n in op.nodes}
    if not decoding:
        return {}
    last = feeding_layers(network, decoding) - feeding_layers(network)
    exempt: dict[Node | str, FloatReason] = {}
    for layer in (fused.layer for fused in fused_ops if fused.layer):
        softmax = _softmax(network, layer)
        if softmax and layer.node.output in last:
            exempt[layer.node] = exempt[softmax] = FloatReason.DECODING
    return exempt


def _tail(network: Network, fused_ops: Sequence[FusedOp]) -> list[FusedOp]:
    """Return the fused ops after the last quantized layers; none if there is no such layer."""
    quantized = (fused.nodes[0] for fused in fused_ops if not fused.float_reason)
    layers = {node for node in quantized if kind_of(node) is Kind.LAYER}
    feeding = feeding_layers(network, layers)
    return [fused for fused in fused_ops if layers and feeding.isdisjoint(fused.outputs)]


def _copies_output(network: Network, fused: FusedOp) -> bool:
    node = fused.nodes[0]
    return node.op == "Identity" and not network.readers[node.output]


def _marked(
    network: Network, fused_ops: Sequence[FusedOp], decode: Collection[FusedOp], in_decode: bool
) -> list[FusedOp]:
    """Shape arithmetic is not marked, because it is copied to wherever it is needed."""
    marked = []
    for fused in fused_ops:
        if fused in decode and fused.outputs[0] in network.live:
            reason = fused.float_reason or FloatReason.DECODING
            fused = replace(fused, in_decode=in_decode, float_reason=reason)
        marked.append(fused)
    return marked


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
        is_cheap = not others and (first.has(Trait.LAYOUT) or first.op in LOGIT_READERS)
        if fused in found or (is_cheap and read.intersection(fused.outputs)):
            found.add(fused)
            read |= reads_of(fused.nodes)
    return found


def _softmax(network: Network, layer: Layer) -> Node | None:
    """Return the Softmax that the layer reads, if its weight is one vector: each bin's value."""
    weight, source = network.constants[layer.weight], network.producer.get(layer.data)
    while source and source.has(Trait.LAYOUT):
        source = network.producer.get(source.input(0))
    return source if source and source.op == "Softmax" and weight.size in weight.shape else None
