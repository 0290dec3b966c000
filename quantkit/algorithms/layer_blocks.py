"""Find dense layers, and write copies of them that have only some of their channels."""

import numpy as np

from quantkit.graph.linear import Linear
from quantkit.graph.network import Network, Node
from quantkit.graph.queries import weight_axis
from quantkit.graph.writer import GraphWriter
from quantkit.targets.plan import Layer, Plan
from quantkit.utils.arrays import Array

ALL = slice(None)


def layer_nodes(network: Network, layer: Layer) -> list[Node]:
    """Return the layer's node, and for a MatMul also the Add of its bias."""
    return list(dict.fromkeys([layer.node, network.producer[layer.output]]))


def write_layer_block(
    writer: GraphWriter,
    layer: Layer,
    suffix: str,
    replaced: dict[str, list[str]],
    rows: Array | slice = ALL,
    columns: Array | slice = ALL,
    data: str = "",
    bias_share: float = 1,
) -> str:
    """Return the block's output. New names are the old ones plus `suffix`; `replaced` gets them."""
    network, axis = writer.network, weight_axis(layer.node)
    nodes, weight = (
        layer_nodes(network, layer),
        np.moveaxis(network.constants[layer.weight], axis, 0),
    )
    names = {
        old: old + suffix for old in (layer.weight, layer.bias, *(n.output for n in nodes)) if old
    }
    writer.constant(names[layer.weight], np.moveaxis(weight[rows][:, columns], 0, axis))
    if layer.bias:
        bias = np.broadcast_to(network.constants[layer.bias], len(weight))
        writer.constant(names[layer.bias], bias[rows] * bias_share)
    for old, new in names.items() if suffix else ():
        replaced.setdefault(old, []).append(new)
    names[layer.data] = data or layer.data
    for node in nodes:
        inputs = [names.get(name, name) for name in node.inputs]
        writer.nodes.append(node.changed(inputs, [names[node.output]], node.name + suffix))
    return names[layer.output]


def dense_layers(network: Network, plan: Plan) -> dict[Node, Layer]:
    """The layers in which every output channel reads every input channel."""
    return {
        layer.node: layer
        for layer in (fused.layer for fused in plan.fused_ops if fused.layer)
        if (linear := Linear.of(network, layer.node)) and linear.groups == 1
    }
