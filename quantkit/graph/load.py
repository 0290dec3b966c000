"""Read an ONNX file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir.passes import common

from quantkit.errors import GRAPH_NESTING, GRAPH_NODES, QuantkitError, located
from quantkit.graph.network import MOST_INLINE_BYTES, Network, Node, all_nodes, bodies
from quantkit.graph.opsets import runnable, with_oldest_ir
from quantkit.graph.storage import external_data_files, take_external_weights, with_weights_on_disk

_DOMAIN_ALIAS = "ai.onnx"


def load_network(path: Path) -> Network:
    """Load the model as it was exported, with its functions inlined and its nodes sorted."""
    # It imports onnxruntime, which `diff` must not wait for.
    from quantkit.graph.passes.decompose import without_unreadable_operators

    if not path.is_file():
        raise QuantkitError(f"{path}: no such model file. Give the model's file with --model.")
    with located(path):
        try:
            network = _read(path)
        except QuantkitError:
            raise
        except Exception as error:  # protobuf, onnx and onnx-ir raise different error types.
            raise QuantkitError(
                f"cannot be read as an ONNX model ({error}). Export or copy it again."
            ) from error
        if not (network.nodes and network.inputs and network.outputs):
            raise QuantkitError(
                "holds no ONNX graph with inputs and outputs. Export or copy it again."
            )
        return with_weights_on_disk(without_unreadable_operators(runnable(network)))


def is_quantized(network: Network) -> bool:
    patterns = ("QuantizeLinear", "DequantizeLinear", "QLinear", "ConvInteger", "MatMulInteger")
    return any(pattern in node.op for node in network.nodes for pattern in patterns)


def stored_files(path: Path) -> list[Path]:
    """Return the model's file and its external data files."""
    return [path, *sorted(external_data_files(_load_proto(path), path))]


def _load_proto(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def _read(path: Path) -> Network:
    proto = _load_proto(path)
    _check_graph_size(proto)
    large_weights = take_external_weights(proto, path)
    _standardize(proto)
    proto.graph.initializer.extend(map(_dense, proto.graph.sparse_initializer))
    model = ir.from_proto(proto)
    common.InlinePass()(model)
    model.graph.sort()
    return with_oldest_ir(Network.of(ir.to_proto(model), large_weights))


def with_positive_resize_axes(traced: Network) -> Network:
    """Count each Resize's axes from the front. Up to 1.26, onnxruntime crashes on the others."""

    def respelled(node: Node) -> Node:
        axes = node.attributes.get("axes") if node.op == "Resize" else None
        rank = traced.tensors[node.inputs[0]].rank if axes else None
        if not (axes and rank):
            return node
        return node.changed(axes=[axis + rank if axis < 0 else axis for axis in axes])

    return replace(traced, nodes=list(map(respelled, traced.nodes)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    if np.prod(sparse.dims, dtype=float) * values.itemsize > MOST_INLINE_BYTES:
        raise QuantkitError(
            f"the sparse weight {sparse.values.name!r} is too large. Save it dense."
        )
    dense = np.zeros(sparse.dims, values.dtype)
    places = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
    dense.flat[places] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _check_graph_size(model: onnx.ModelProto) -> None:
    """Raise an error if the graph would be too large or too deep after inlining its functions.

    This runs before inlining, because functions that each call the next twice grow exponentially.
    """
    functions = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    count, pending = 0, [(model.graph.node, 0)]
    while pending:
        nodes, depth = pending.pop()
        count += len(nodes)
        GRAPH_NESTING.check(depth)
        GRAPH_NODES.check(count)
        for node in nodes:
            pending += [(body.node, depth + 1) for body in bodies(node)]
            called = functions.get((node.domain, node.op_type, node.overload))
            if called is not None:
                pending.append((called, depth + 1))


def _standardize(model: onnx.ModelProto) -> None:
    """Replace, in place, the spellings that onnxruntime accepts but on which ONNX's tools fail."""
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        versions = {
            "" if item.domain == _DOMAIN_ALIAS else item.domain: item.version for item in imports
        }
        del imports[:]
        imports.extend(helper.make_opsetid(*pair) for pair in versions.items())
    graphs = [model.graph]
    for node in all_nodes(model):
        graphs += bodies(node)
        if node.domain == _DOMAIN_ALIAS:
            node.domain = ""
        if node.op_type == "MeanVarianceNormalization" and not node.attribute:
            # ONNX's shape inference forgets this default.
            node.attribute.append(helper.make_attribute("axes", [0, 2, 3]))
    for graph in graphs:
        _clear_sizes_under(0, *graph.input, *graph.value_info)
        _clear_sizes_under(1, *graph.output)


def _clear_sizes_under(smallest: int, *values: onnx.ValueInfoProto) -> None:
    """Some exporters declare a dynamic axis as -1, or that of an output as 0."""
    for value in values:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < smallest:
                dim.ClearField("dim_value")
