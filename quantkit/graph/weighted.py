"""Find every operator that counts as a layer, also those that never run in 8 bits."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass

import onnx

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import LAYER_OPERATORS

# Classic machine-learning models keep their weights in attributes.
MODEL_OPERATORS = ("Classifier", "Regressor", "TreeEnsemble")


@dataclass(frozen=True)
class Weighted:
    """A layer, with the shapes of the matrices among its constants."""

    node: Node
    weights: tuple[tuple[int, ...], ...]

    @property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.weights))


def layers_in(network: Network, node: Node) -> list[Weighted]:
    """Return the node if it is a layer, or else the layers in its bodies, such as a Loop's."""
    shapes = {n: network.constants[n].shape for n in node.reads if n in network.constants}
    return list(_layers(node, shapes))


def _layers(node: Node, shapes: MutableMapping[str, tuple[int, ...]]) -> Iterator[Weighted]:
    weights = tuple(shapes[name] for name in node.inputs if len(shapes.get(name, ())) > 1)
    is_custom = not onnx.defs.has(node.op)
    if node.op in LAYER_OPERATORS or (is_custom and (weights or node.op.endswith(MODEL_OPERATORS))):
        yield Weighted(node, weights)
    for body in (item.g for item in node.proto.attribute if item.HasField("g")):
        inner = ChainMap(dict(_constant_shapes(body)), shapes)
        for proto in body.node:
            yield from _layers(Node(proto), inner)


def _constant_shapes(body: onnx.GraphProto) -> Mapping[str, tuple[int, ...]]:
    of_nodes = {n.output[0]: n.attribute[0].t for n in body.node if n.op_type == "Constant"}
    tensors = {tensor.name: tensor for tensor in body.initializer} | of_nodes
    return {name: tuple(tensor.dims) for name, tensor in tensors.items()}
