"""The backend for Intel's OpenVINO.

It converts the QDQ file to OpenVINO's IR, and checks that its layers run in 8 bits there.
"""

import json
from pathlib import Path

from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace
from quantkit.backends.checks import Reference, RuntimeLayer, check_integer_layers
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.toolchain import Toolchain, load_outputs, save_feeds
from quantkit.run.folder import QUANTIZED_MODEL

SCRIPTS = Path(__file__).with_name("scripts")
OPENVINO = Toolchain("openvino", "openvino", SCRIPTS, "`pip install --no-deps openvino`")
GRAPH, WEIGHTS = "model.xml", "model.bin"
# What OpenVINO calls a layer with weights. Its MatMul multiplies two activations.
LAYER_TYPES = ("Convolution", "Deconvolution", "FullyConnected")


def export_openvino(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    scratch = workspace.scratch
    source = (workspace.run / QUANTIZED_MODEL).absolute()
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


BACKEND = Backend(export_openvino)
