"""The backend for Intel's OpenVINO.

It converts the QDQ file to OpenVINO's IR, and checks that its layers run in 8 bits there.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace, save_model
from quantkit.backends.checks import Reference, RuntimeLayer, check_integer_layers
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.toolchain import Toolchain, load_outputs, save_feeds
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.load import load_network
from quantkit.graph.network import Network, declared_shape
from quantkit.graph.operators.table import Kind
from quantkit.graph.provenance import BEFORE_QUANTIZE
from quantkit.graph.queries import kind_of
from quantkit.run.folder import QUANTIZED_MODEL

SCRIPTS = Path(__file__).with_name("scripts")
OPENVINO = Toolchain("openvino", "openvino", SCRIPTS, "`pip install --no-deps openvino`")
GRAPH, WEIGHTS = "model.xml", "model.bin"
# What OpenVINO calls a layer with weights. Its MatMul multiplies two activations.
LAYER_TYPES = ("Convolution", "Deconvolution", "FullyConnected")
# OpenVINO can turn these into arithmetic with a constant for each channel.
FUSED_AS_CONSTANTS = ("Expand", "Pad")


def export_openvino(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    scratch = workspace.scratch
    source = scratch.absolute() / QUANTIZED_MODEL
    save_model(_with_barriers(load_network(workspace.run / QUANTIZED_MODEL), model), source)
    converted = (workspace.folder / GRAPH).absolute()
    feeds = save_feeds(scratch, reference.feeds)
    OPENVINO.run("to_openvino.py", scratch, source, converted, feeds, python=workspace.python)
    outputs = load_outputs(scratch, model.output_ports())
    layers = [
        RuntimeLayer(name, precision in ("u8", "i8"))
        for name, op, precision in json.loads((scratch / "kernels.json").read_bytes())
        if op in LAYER_TYPES
    ]
    device = DeviceModel(
        files=[GRAPH, WEIGHTS],
        inputs=model.input_ports(),
        outputs=model.output_ports(),
        example=SCRIPTS / "example.py",
        runtime="OpenVINO",
        golden_outputs=outputs,
    )
    checks = [check_integer_layers(model, layers), reference.check_accuracy(outputs, "OpenVINO")]
    notes = ["OpenVINO ran on this CPU. Its GPU and NPU plugins were not run."]
    return Exported(device, checks, notes)


def _with_barriers(quantized: Network, model: ChipModel) -> Network:
    """Put a Max that changes nothing before the quantizers that OpenVINO would fuse wrongly.

    After a Concat of a layer's rows, each row gets its own zero point, and the layer runs in float
    or fails. With dynamic shapes, a fused constant keeps only its first channel.
    """
    names = set(_joined_rows(model))
    if any(None in (declared_shape(value) or ()) for value in quantized.inputs.values()):
        names.update(node.output for node in model.network.nodes if node.op in FUSED_AS_CONSTANTS)
    new, unrounded = NetworkBuilder(quantized), {name + BEFORE_QUANTIZE for name in names}
    for node in quantized.nodes:
        if node.output in unrounded:
            new.prefix = node.output
            result = new.add(node.changed(outputs=[f"{node.output}_unfused"]))
            new.op("Max", result, np.finfo(np.float32).min, output=node.output)
        else:
            new.add(node)
    return new.result()


def _joined_rows(model: ChipModel) -> Iterator[str]:
    """Yield the result of each Concat that feeds a layer, and that does not join its channels."""
    network = model.network
    for layer in model.layers:
        channel_axis = -1 if layer.op == "MatMul" else 1
        for node in network.upstream(layer.inputs[:1], lambda each: kind_of(each) is Kind.MOVE):
            rank = network.tensors[node.output].rank or 1
            if node.op == "Concat" and (node.attributes["axis"] - channel_axis) % rank:
                yield node.output


BACKEND = Backend(export_openvino)
