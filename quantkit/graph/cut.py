"""Cut a network: at other outputs or input shapes, in two halves, or down to a few nodes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import onnx

from quantkit.arrays import Array, Feed, Shape, fits
from quantkit.errors import QuantkitError, suggestion
from quantkit.graph.network import Network, Node, Tensor, declared_shape, outputs_of, reads_of
from quantkit.graph.operators.table import Trait
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace

Function = Callable[[Array], Array]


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
        array = actual.get(name)
        if not isinstance(array, np.ndarray):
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
    nodes = network.upstream(network.outputs)
    needed = reads_of(nodes) | network.outputs.keys()
    constants = {name: value for name, value in network.constants.items() if name in needed}
    return replace(network, nodes=nodes, constants=constants)


def _declare_outputs(network: Network) -> Network:
    tensors = trace(network, {}).tensors
    outputs = dict(network.outputs)
    for name, old in network.outputs.items():
        if tensors[name].shape is not None or not old.HasField("type"):
            outputs[name] = tensors[name].declared(name)
    return replace(network, outputs=outputs)


def halves(network: Network, later: Collection[str]) -> tuple[Network, Network]:
    """Return the network without the nodes that write the tensors `later`, and those nodes.

    The second half has all outputs of the network. It passes on those that the first computes.
    """
    read = reads_of(node for node in network.nodes if node.output in later)
    at_hand = {*later, *network.inputs, *network.outputs, *read}

    def is_in_second(node: Node) -> bool:
        # Shape arithmetic is copied, except where it needs a tensor that only the first half has.
        can_be_copied = not node.has(Trait.READS_SHAPE) or node.inputs[0] in at_hand
        return node.output in later or (node.output not in network.live and can_be_copied)

    nodes = network.upstream(network.outputs, through=is_in_second)
    needed = reads_of(nodes).union(network.outputs) - outputs_of(nodes)
    first = first_half(network, [name for name in network.producer if name in needed])
    inputs = {name: value for name, value in network.inputs.items() if name in needed}
    second = replace(network, nodes=nodes, inputs={**first.outputs, **inputs})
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
    read = reads_of(first.nodes)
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


def run_node(network: Network, node: Node, values: Mapping[str, Array]) -> Feed:
    """Run one node. `values` must hold all of its inputs except the network's constants."""
    feed = {name: values[name] for name in node.reads if name in values}
    constants = {n: network.constants[n] for n in node.reads if n not in feed}
    subgraph = replace(network, constants=constants).segment([node], node.outputs)
    return Session(subgraph, optimize=False).run(feed)


def function_of(network: Network, nodes: Sequence[Node]) -> Function:
    """Return a chain of element-wise nodes as a function from array to array."""
    # Without their names, most functions of a model are equal, and so they share a session.
    old_names = dict.fromkeys(name for node in nodes for name in (*node.reads, *node.outputs))
    names = {name: f"t{number}" for number, name in enumerate(old_names)}
    part = network.segment(nodes, [])
    header = network.header
    nameless = Network(
        onnx.ModelProto(ir_version=header.ir_version, opset_import=header.opset_import),
        [node.renamed(names).changed(name="") for node in nodes],
        {names[name]: array for name, array in part.constants.items()},
        {names[n]: Tensor.of(value.type).declared(names[n]) for n, value in part.inputs.items()},
        {},
    )
    model = nameless.with_outputs([names[nodes[-1].output]]).to_proto()
    return partial(_applied, model.SerializeToString())


def _applied(model: bytes, values: Array) -> Array:
    session = _session_of(model)
    [results] = session.run({session.inputs[0]: np.asarray(values, np.float32)}).values()
    return results.reshape(values.shape)


@lru_cache(64)
def _session_of(model: bytes) -> Session:
    return Session(Network.of(onnx.load_from_string(model)), optimize=False, arena=False)
