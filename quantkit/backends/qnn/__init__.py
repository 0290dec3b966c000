"""The backend for Qualcomm's Hexagon NPU.

It writes the QDQ file for onnxruntime's QNN provider, and checks it on the HTP backend. For
Qualcomm's own converters, it also writes a float model with encodings in AIMET's format.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace, save_model
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.qnn.refusals import refusals
from quantkit.backends.toolchain import Toolchain, load_outputs, save_feeds
from quantkit.formatting import listed
from quantkit.graph.load import load_network
from quantkit.quant.encoding import QuantizedArray
from quantkit.run.folder import QUANTIZED_MODEL
from quantkit.run.records.common import Check

SCRIPTS = Path(__file__).with_name("scripts")
QNN = Toolchain("qnn", "onnxruntime_qnn", SCRIPTS, "`pip install onnxruntime-qnn`")
MODEL, AIMET_MODEL, AIMET_ENCODINGS = "model.onnx", "model.aimet.onnx", "model.aimet.encodings"
OPTIONS = "provider_options.json"
RUNTIME = "QNN's HTP backend"


def export_qnn(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    folder, scratch = workspace.folder, workspace.scratch
    save_model(load_network(workspace.run / QUANTIZED_MODEL), folder / MODEL)
    # Rounding the dequantized weights again gives our integers, which the original ones would not.
    save_model(model.with_dequantized_weights, folder / AIMET_MODEL)
    (folder / AIMET_ENCODINGS).write_text(json.dumps(_aimet_encodings(model), indent=1) + "\n")
    # The example reads these too, so that it runs what was checked.
    options = {"offload_graph_io_quantization": "0", "soc_model": model.target.platform or "0"}
    (folder / OPTIONS).write_text(json.dumps(options, indent=1) + "\n")
    device = DeviceModel(
        files=[MODEL, OPTIONS],
        inputs=model.input_ports(),
        outputs=model.output_ports(),
        example=SCRIPTS / "example.py",
    )
    notes = [f"{AIMET_MODEL} and its encodings are for Qualcomm's converters, which were not run."]
    if not QNN.python(workspace.python):
        return Exported(device, notes=[*notes, f"Nothing was checked. {QNN.how_to_install}"])

    feeds = save_feeds(scratch, reference.feeds)
    QNN.run("run_htp.py", scratch, folder / MODEL, folder / OPTIONS, feeds, python=workspace.python)
    outputs = load_outputs(scratch, device.outputs)
    placement = _check_placement(json.loads((scratch / "on_cpu.json").read_bytes()))
    if not placement.passed:
        notes.append("Cut those nodes off with --outputs, or leave onnxruntime's CPU fallback on.")
    notes.append(f"{RUNTIME} ran on this computer. No board was used.")
    checks = [placement, reference.check_accuracy(outputs, RUNTIME)]
    return Exported(replace(device, runtime=RUNTIME, golden_outputs=outputs), checks, notes)


def _check_placement(on_cpu: list[list[str]]) -> Check:
    """`on_cpu` has the operator and the name of each node that the NPU did not take."""
    nodes = [f"{op} {name!r}" for op, name in on_cpu if not op.endswith("uantizeLinear")]
    return Check(
        name="nodes that fall back to the CPU",
        passed=not on_cpu,
        found=f"{len(on_cpu)} ({listed(nodes)})" if nodes else str(len(on_cpu)),
        limit="0",
    )


def _aimet_encodings(model: ChipModel) -> dict[str, Any]:
    """Return the encodings in version 1.0.0 of AIMET's format.

    Biases are left out: their scale is always the input's times the weight's.
    """
    activation_spec, weight_spec = model.target.activation_spec, model.target.weight_spec
    constants = model.encodings.constants
    weights = dict.fromkeys(layer.inputs[1] for layer in model.layers)
    activations = [
        _entry(name, each.dtype, each.scale, each.zero_point, activation_spec.symmetric)
        for name, each in model.encodings.tensors.items()
        if name in model.network.producer or name in model.network.inputs
    ]
    # AIMET counts the constant operand of an Add or a Mul as an activation.
    operands = [
        _constant_entry(name, array, activation_spec.symmetric)
        for name, array in constants.items()
        if name not in weights and array.file_type not in ("int32", "float32")
    ]
    return {
        "version": "1.0.0",
        "activation_encodings": activations + operands,
        "param_encodings": [
            _constant_entry(name, constants[name], weight_spec.symmetric) for name in weights
        ],
        "quantizer_args": {
            "activation_bitwidth": activation_spec.bits,
            "dtype": "int",
            "is_symmetric": weight_spec.symmetric,
            "param_bitwidth": weight_spec.bits,
            "per_channel_quantization": weight_spec.granularity != "tensor",
            "quant_scheme": "post_training_tf",
        },
        "excluded_layers": [],
    }


def _constant_entry(name: str, array: QuantizedArray, symmetric: bool) -> dict[str, Any]:
    return _entry(name, array.file_type, array.scale, array.zero_point, symmetric)


def _entry(
    name: str, integers: str, scale: ArrayLike, zero_point: ArrayLike, symmetric: bool
) -> dict[str, Any]:
    """In AIMET, value = (integer + offset) x scale, and the integers of any type start at 0."""
    unsigned, _, bits = integers.partition("int")
    lowest = 0 if unsigned else -(2 ** (int(bits) - 1))
    return {
        "name": name,
        "enc_type": "PER_CHANNEL" if np.ndim(scale) else "PER_TENSOR",
        "dtype": "INT",
        "bw": int(bits),
        "is_sym": symmetric,
        "scale": np.ravel(scale).tolist(),
        "offset": (lowest - np.ravel(zero_point).astype(int)).tolist(),
    }


BACKEND = Backend(export_qnn, refusals=refusals)
