"""Write a QDQ graph's convolutions as QLinearConv, for toolchains that accept no other form."""

from dataclasses import replace

import numpy as np
from onnx import helper

from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of
from quantkit.graph.suffixes import INTEGERS, SCALE, ZERO_POINT
from quantkit.quant.encoding import Encodings
from quantkit.simulate.lower import lower
from quantkit.utils.arrays import Array


def with_qlinear_convs(network: Network, encodings: Encodings) -> Network:
    lowered = lower(network, encodings)
    constants, replaced = dict(lowered.constants), {}
    for conv in network.nodes:
        if conv.op != "Conv" or conv.inputs[1] not in encodings.constants:
            continue
        clamp = None if conv.output in encodings.tensors else network.sole_reader(conv.output)
        result = (clamp or conv).output
        if clamp and (
            kind_of(clamp) is not Kind.CLAMP or clamp.reads[1:] - network.constants.keys()
        ):
            continue
        inputs = [name + part for name in conv.inputs[:2] for part in (INTEGERS, SCALE, ZERO_POINT)]
        inputs += [
            result + SCALE,
            result + ZERO_POINT,
            *(name + INTEGERS for name in conv.inputs[2:]),
        ]
        nodes = [helper.make_node("QLinearConv", inputs, [result + INTEGERS], conv.proto.name)]
        nodes[0].attribute.extend(conv.proto.attribute)
        bounds = encodings.tensors[result].quantize(_bounds(network, clamp))
        # A Clip is needed if the clamp's bounds are narrower than the encoding's range.
        if bounds.tolist() != [np.iinfo(bounds.dtype).min, np.iinfo(bounds.dtype).max]:
            names = [f"{result}{INTEGERS}_{word}" for word in ("wide", "least", "most")]
            constants |= {names[1]: np.array(bounds[0]), names[2]: np.array(bounds[1])}
            nodes[0].output[0] = names[0]
            nodes.append(helper.make_node("Clip", names, [result + INTEGERS]))
        replaced[result + INTEGERS] = list(map(Node, nodes))
    all_nodes = [new for node in lowered.nodes for new in replaced.get(node.output, [node])]
    return without_dead_code(replace(lowered, nodes=all_nodes, constants=constants))


def _bounds(network: Network, clamp: Node | None) -> Array:
    if clamp is None or clamp.op == "Relu":
        return np.array([0 if clamp else -np.inf, np.inf])
    ends = zip((clamp.input(1), clamp.input(2)), (-np.inf, np.inf), strict=True)
    return np.array([network.constants[name].item() if name else end for name, end in ends])
