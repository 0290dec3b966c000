"""Faults of a driver, a converter or a firmware, put into an export's quantized graph.

A fault is a function that gives the nodes that replace one node, or None if it does not apply.
"""

from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper

from quantkit.graph.network import Node
from quantkit.graph.provenance import AFTER_QUANTIZE, BEFORE_QUANTIZE

PLACES = (0.1, 0.5, 0.9)  # of a fault in one layer, in the graph's order


def faulty_graphs(model):
    """Yield each fault that this ChipModel can have, and the graph."""
    for kind, fault in IN_ALL_LAYERS.items():
        changes = possible(model, fault)
        if changes:
            yield kind, changed(model.quantized, changes)
    for kind, fault in IN_ONE_LAYER.items():
        changes = list(possible(model, fault).items())
        for index in sorted({int(share * len(changes)) for share in PLACES if changes}):
            yield kind, changed(model.quantized, dict([changes[index]]))


def possible(model, fault):
    """Return the nodes that replace each node that can have this fault."""
    changes = {node: fault(model, node) for node in model.quantized.nodes}
    return {node: new for node, new in changes.items() if new}


def changed(network, changes):
    nodes = [new for node in network.nodes for new in changes.get(node, [node])]
    return replace(network, nodes=nodes)


def make(op, inputs, output, **attributes):
    return Node(helper.make_node(op, inputs, [output], **attributes))


def with_input(node, index, op, *constants, **attributes):
    """Return nodes that pass one input of `node` through another operator first."""
    result, inputs = f"{node.output}_fault", list(node.inputs)
    names = [f"{result}_{number}" for number in range(len(constants))]
    nodes = [
        make("Constant", [], name, value=numpy_helper.from_array(np.asarray(value)))
        for name, value in zip(names, constants, strict=True)
    ]
    nodes.append(make(op, [inputs[index], *names], result, **attributes))
    inputs[index] = result
    return [*nodes, node.changed(inputs)]


def input_encoding(model, node):
    return model.encodings.tensors.get(node.inputs[0].removesuffix(AFTER_QUANTIZE))


def is_layer(model, node):
    return node.op == "Conv" and input_encoding(model, node)


def lost_relu6(model, node):
    if node.op == "Clip" and model.quantized.constants.get(node.input(1)) == 0:
        return [make("Relu", node.inputs[:1], node.output)]
    return None


def other_activation(model, node):
    if node.op in ("LeakyRelu", "HardSwish"):
        return [make("Relu", node.inputs[:1], node.output)]
    if (
        node.op == "Sigmoid"
        and node.output.removesuffix(BEFORE_QUANTIZE) not in model.network.outputs
    ):
        return [make("HardSigmoid", node.inputs, node.output)]
    return None


def lost_activation(model, node):
    if node.op in ("Relu", "LeakyRelu", "Clip", "HardSwish"):
        return [make("Identity", node.inputs[:1], node.output)]
    return None


def truncation(model, node):
    if node.op == "QuantizeLinear" and node.inputs[0].endswith(BEFORE_QUANTIZE):
        source = model.quantized.producer[node.inputs[0]]
        if source.op in ("Conv", "Relu", "LeakyRelu", "Clip"):
            return with_input(
                node, 0, "Sub", model.quantized.constants[node.inputs[1]] / np.float32(2)
            )
    return None


def zero_point(model, node):
    if is_layer(model, node):
        return with_input(node, 0, "Add", np.float32(4 * input_encoding(model, node).scale))
    return None


def scale(model, node):
    if is_layer(model, node):
        return with_input(node, 0, "Mul", np.float32(1.1))
    return None


def lost_bias(model, node):
    if is_layer(model, node) and node.input(2):
        return [node.changed(node.inputs[:2])]
    return None


def shifted_padding(model, node):
    if is_layer(model, node) and any(node.attributes.get("pads", ())):
        top, left, bottom, right = node.attributes["pads"]
        step = 1 if top else -1
        return [node.changed(pads=[top - step, left - step, bottom + step, right + step])]
    return None


def padding_with_zero(model, node):
    if is_layer(model, node) and any(node.attributes.get("pads", ())):
        top, left, bottom, right = node.attributes["pads"]
        pads = [0, 0, top, left, 0, 0, bottom, right]
        value = input_encoding(model, node).dequantize(np.array(0))
        return with_input(node.changed(pads=[0] * 4), 0, "Pad", np.int64(pads), np.float32(value))
    return None


def other_interpolation(model, node):
    if node.op == "Resize":
        mode = "nearest" if node.attributes.get("mode") == "linear" else "linear"
        return [node.changed(mode=mode)]
    return None


def swapped_colours(model, node):
    for each in model.inputs:
        if node.inputs[:1] == (each.name,):
            return with_input(node, 0, "Gather", np.int64([2, 1, 0]), axis=each.layout.index("c"))
    return None


IN_ALL_LAYERS = {
    "no limit of 6 in any Relu6": lost_relu6,
    "another activation": other_activation,
    "truncation for rounding": truncation,
    "padding with 0 for the zero point": padding_with_zero,
    "nearest for bilinear, or the reverse": other_interpolation,
    "red and blue swapped": swapped_colours,
}
IN_ONE_LAYER = {
    "one activation lost": lost_activation,
    "one zero point 4 steps off": zero_point,
    "one scale 10% off": scale,
    "one bias lost": lost_bias,
    "one padding shifted": shifted_padding,
}
