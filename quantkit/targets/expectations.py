"""Find the layers that only take the expected value of a Softmax, as a detector's DFL does.

In 8 bits, the rounded probabilities and distances move every box, and save almost no time. Where
the decoding after such a layer runs in float, the layer and its Softmax therefore do too.
"""

from collections.abc import Sequence

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import LAYOUT_OPERATORS
from quantkit.graph.queries import feeding_layers
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import Exempt, FusedOp, Layer


def float_expectations(network: Network, fused_ops: Sequence[FusedOp]) -> Exempt:
    """Return each such layer that only float decoding follows, and its Softmax."""
    layers = (fused.layer for fused in fused_ops if fused.layer)
    softmaxes = {layer.node: node for layer in layers if (node := _softmax(network, layer))}
    if not softmaxes:
        return {}
    decoding = {n for op in fused_ops if op.float_reason is FloatReason.DECODING for n in op.nodes}
    last = feeding_layers(network, decoding) - feeding_layers(network)
    pairs = (pair for pair in softmaxes.items() if pair[0].output in last)
    return {node: FloatReason.DECODING for pair in pairs for node in pair}


def _softmax(network: Network, layer: Layer) -> Node | None:
    """Return the Softmax that the layer reads, if its weight is one vector: each bin's value."""
    weight, source = network.constants[layer.weight], network.producer.get(layer.data)
    while source and source.op in LAYOUT_OPERATORS:
        source = network.producer.get(source.input(0))
    return source if source and source.op == "Softmax" and weight.size in weight.shape else None
