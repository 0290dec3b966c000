"""The backend for onnxruntime on a CPU.

It copies the QDQ file, and checks that a default session runs its layers as integer kernels.
"""

from pathlib import Path

from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace, save_model
from quantkit.backends.checks import Reference, RuntimeLayer, check_integer_layers
from quantkit.backends.chip_model import ChipModel
from quantkit.graph.load import load_network
from quantkit.graph.session import optimized_nodes, run_with_defaults
from quantkit.run.folder import QUANTIZED_MODEL

MODEL = "model.onnx"
LAYER_WORDS = ("Conv", "Gemm", "MatMul")
INTEGER_KERNELS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat")


def export_onnxruntime(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    file = workspace.folder / MODEL
    save_model(load_network(workspace.run / QUANTIZED_MODEL), file)
    outputs = run_with_defaults(file, reference.feeds)
    layers = [
        RuntimeLayer(node.name, node.op_type in INTEGER_KERNELS)
        for node in optimized_nodes(file, workspace.scratch)
        if any(word in node.op_type for word in LAYER_WORDS)
    ]
    device = DeviceModel(
        files=[MODEL],
        inputs=model.input_ports(),
        outputs=model.output_ports(),
        example=Path(__file__).with_name("scripts") / "example.py",
        runtime="onnxruntime",
        golden_outputs=outputs,
    )
    checks = [check_integer_layers(model, layers), reference.check_accuracy(outputs, "onnxruntime")]
    notes = ["The kernels were those of this CPU. Time the model on your own."]
    return Exported(device, checks, notes)


BACKEND = Backend(export_onnxruntime)
