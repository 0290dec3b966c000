"""Read an ONNX file."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes import common

from quantkit.errors import QuantkitError
from quantkit.graph.network import Network

# Before this version, every weight had to be a graph input too.
OLDEST_IR = 4


def load_network(path: Path) -> Network:
    """The model as it was exported, with its functions inlined and its nodes in order."""
    if not path.is_file():
        raise QuantkitError(f"{path}: no such model file. Give an ONNX file with --model.")
    try:
        model = ir.from_proto(onnx.load(path, format="protobuf"))
        common.InlinePass()(model)
        model.graph.sort()
        network = network_of(model)
    except Exception as error:  # protobuf, onnx and onnx-ir each raise their own.
        raise QuantkitError(
            f"{path}: cannot be read as an ONNX model ({error}). Export or copy it again."
        ) from error
    if not (network.nodes and network.inputs and network.outputs):
        raise QuantkitError(
            f"{path}: holds no ONNX graph with inputs and outputs. Export or copy it again."
        )
    return network


def network_of(model: ir.Model) -> Network:
    """A view of the model, marked with the oldest IR version that can hold it."""
    network = Network.of(ir.to_proto(model))
    needed = helper.find_min_ir_version_for(network.header.opset_import, ignore_unknown=True)
    network.header.ir_version = max(needed, OLDEST_IR)
    return network


def is_quantized(network: Network) -> bool:
    marks = ("QuantizeLinear", "DequantizeLinear", "QLinear", "ConvInteger", "MatMulInteger")
    return any(mark in node.op for node in network.nodes for mark in marks)


def stored_size(path: Path) -> int:
    """The bytes of the model's file, and of the side files that hold its weights."""
    tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    sides = {item.value for t in tensors for item in t.external_data if item.key == "location"}
    return sum(file.stat().st_size for file in (path, *(path.parent / side for side in sides)))
