"""Read an ONNX file."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx_ir.passes import common

from quantkit.errors import QuantkitError, located
from quantkit.graph.external_data import external_data_files, take_external_weights
from quantkit.graph.nesting import check_extent
from quantkit.graph.network import MOST_INLINE_BYTES, Network
from quantkit.graph.opsets import runnable, with_oldest_ir


def load_network(path: Path) -> Network:
    """The model as it was exported, with its functions inlined and its nodes in order."""
    if not path.is_file():
        raise QuantkitError(f"{path}: no such model file. Give an ONNX file with --model.")
    with located(path):
        try:
            network = _read(path)
        except QuantkitError:
            raise
        except Exception as error:  # protobuf, onnx and onnx-ir each raise their own.
            raise QuantkitError(
                f"cannot be read as an ONNX model ({error}). Export or copy it again."
            ) from error
        if not (network.nodes and network.inputs and network.outputs):
            raise QuantkitError(
                "holds no ONNX graph with inputs and outputs. Export or copy it again."
            )
        return runnable(network)


def is_quantized(network: Network) -> bool:
    marks = ("QuantizeLinear", "DequantizeLinear", "QLinear", "ConvInteger", "MatMulInteger")
    return any(mark in node.op for node in network.nodes for mark in marks)


def stored_files(path: Path) -> list[Path]:
    """The model's file, and the side files that hold its weights."""
    return [path, *sorted(external_data_files(_message(path), path))]


def _message(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def _read(path: Path) -> Network:
    proto = _message(path)
    check_extent(proto)
    apart = take_external_weights(proto, path)
    proto.graph.initializer.extend(map(_dense, proto.graph.sparse_initializer))
    model = ir.from_proto(proto)
    common.InlinePass()(model)
    model.graph.sort()
    return with_oldest_ir(Network.of(ir.to_proto(model), apart))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    if np.prod(sparse.dims, dtype=float) * values.itemsize > MOST_INLINE_BYTES:
        raise QuantkitError(
            f"the sparse weight {sparse.values.name!r} is too large. Save it dense."
        )
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)
