"""Change a network's interface: cut it at other outputs, or pin the shapes of its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from quantkit.errors import QuantkitError, suggestion
from quantkit.graph.network import Network, Node, Tensor
from quantkit.graph.shapes import declared_shape, trace
from quantkit.utils.arrays import Feed, Shape, fits


def cut(network: Network, outputs: Sequence[str]) -> Network:
    """Return the part of the network that computes these tensors, with them as its outputs."""
    for name in outputs:
        if name not in network.producer:
            node_outputs = [node.output for node in network.nodes if node.name == name]
            hint = f" That is a node; its output is {node_outputs[0]!r}." if node_outputs else ""
            raise QuantkitError(
                f"--outputs: no node makes a tensor {name!r}."
                f"{hint or suggestion(name, network.producer) or ' Give the names of tensors.'}"
            )
    return _declare_outputs(without_dead_code(network.with_outputs(outputs)))


def pin_shapes(network: Network, shapes: Mapping[str, Shape]) -> Network:
    """Declare these input shapes, and infer the output shapes from them."""
    inputs = {
        name: Tensor(Tensor.of(value.type).dtype, shapes[name]).declared(name)
        for name, value in network.inputs.items()
    }
    return _declare_outputs(replace(network, inputs=inputs))


def fix_declarations(network: Network, actual: Feed) -> Network:
    """Declare only the rank of each input or output whose declared shape is missing or wrong.

    onnxruntime accepts such shapes, but ONNX's checker does not. `actual` holds the inputs and
    outputs of one real run.
    """

    def fixed(name: str, declared: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        if not isinstance(array := actual.get(name), np.ndarray):
            return declared
        shape = declared_shape(declared)
        if shape is not None and fits(array.shape, shape):
            return declared
        return Tensor(array.dtype, (None,) * array.ndim).declared(name)

    return replace(
        network,
        inputs={name: fixed(name, value) for name, value in network.inputs.items()},
        outputs={name: fixed(name, value) for name, value in network.outputs.items()},
    )


def without_dead_code(network: Network) -> Network:
    needed = set(network.outputs)
    nodes: list[Node] = []
    for node in reversed(network.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.reads)
            nodes.append(node)
    constants = {name: value for name, value in network.constants.items() if name in needed}
    return replace(network, nodes=nodes[::-1], constants=constants)


def _declare_outputs(network: Network) -> Network:
    tensors = trace(network, {}).tensors
    outputs = {
        name: old
        if tensors[name].shape is None and old.HasField("type")
        else tensors[name].declared(name)
        for name, old in network.outputs.items()
    }
    return replace(network, outputs=outputs)
