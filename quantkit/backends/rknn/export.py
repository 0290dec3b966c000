"""Export files for Rockchip's toolkits. docs/rknn.md describes the rules that the files follow."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from quantkit.analysis.records.common import Check
from quantkit.backends.export_job import ExportJob, ExportResult, save_model, worst_db
from quantkit.backends.rknn.packages import RKNN
from quantkit.backends.rknn.qlinear import with_qlinear_convs
from quantkit.data.inputs import Input
from quantkit.graph.network import Network, Node, Tensor
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of
from quantkit.quant.encoding import Encodings
from quantkit.simulate.lower import lower
from quantkit.utils.arrays import Array, Feed
from quantkit.utils.units import count_text, listed

TOOLKIT1_PLATFORMS = ("rv1126", "rv1109", "rk1808", "rk3399pro")
# At level 3, its default, the toolkit skips some of the quantization steps in the file.
OPTIMIZATION_LEVEL = 2
# The toolkit stores a Mul's constant in 16 bits. With a scale that is this many times smaller, each
# of our 8-bit levels is one of its levels, so no value changes.
LEVELS_IN_16_BITS = 257
FP16_LAYER = re.compile(r"\] \d+ +((?:Conv|Gemm|\w*MatMul)\w*) +FLOAT\w* +[CN]PU .* \w+:(\S+)")


def export_rknn(job: ExportJob) -> ExportResult:
    if job.target.platform in TOOLKIT1_PLATFORMS:
        return _export_for_toolkit1(job)
    save_model(lower(*_channels_first(job)), job.folder / "model.onnx")
    shutil.copyfile(RKNN.scripts / "build_rknn.py", job.folder / "build.py")
    (job.folder / "build.json").write_text(json.dumps(_settings(job), indent=1) + "\n")
    notes = [f"Feed {_input_description(model_input)}." for model_input in job.inputs]
    if not RKNN.python(job.python):
        note = "Nothing was built or checked. Run build.py with rknn-toolkit2, or export again."
        return [], [*notes, f"{note} {RKNN.how_to_install}"]
    feeds = job.save_inputs(
        [{i.name: _denormalize(i, feed[i.name]) for i in job.inputs} for feed in job.feeds]
    )
    log = RKNN.run(job.folder / "build.py", job.scratch, "--check", feeds, python=job.python)
    (job.folder / "build.log").write_text(log, encoding="utf-8")
    vendor_outputs, vendor_scales = (
        job.load_outputs(),
        json.loads((job.scratch / "scales.json").read_bytes()),
    )
    checks = [
        _scales_kept(job.encodings, vendor_scales),
        _no_fp16(job, log),
        job.check_accuracy(vendor_outputs, "RKNN's simulator"),
    ]
    notes.append(
        f"RKNN's simulator is {_distance(job, vendor_outputs)} from ours. No board was used."
    )
    return checks, notes


def _export_for_toolkit1(job: ExportJob) -> ExportResult:
    """Write three forms of the model, for chips that need the first-generation RKNN toolkit."""
    qlinear = with_qlinear_convs(job.network, job.encodings)
    save_model(job.quantized, job.folder / "model.qdq.onnx")
    save_model(qlinear, job.folder / "model.qlinear.onnx")
    # This released file name means the float model with dequantized weights.
    save_model(job.with_dequantized_weights, job.folder / "model.refitted.onnx")
    vendor_outputs = job.outputs(qlinear)
    return [job.check_accuracy(vendor_outputs, "onnxruntime's QLinearConv")], [
        f"The QLinearConv form is {_distance(job, vendor_outputs)} from the QDQ form.",
        "This chip's toolkit was not run. Try model.qlinear.onnx and model.qdq.onnx with its "
        "quantization off; if both fail, let it quantize model.refitted.onnx.",
    ]


def _normalization(model_input: Input) -> tuple[list[float], list[float]] | None:
    """Return the mean and std that the chip applies to pixels; None if it applies none."""
    if (
        model_input.options.mean is None
        or model_input.options.preprocess
        or len(model_input.layout or "") != 4
    ):
        return None
    mean, std = (
        np.broadcast_to(v or 1, model_input.axis("c") or 1)
        for v in (model_input.options.mean, model_input.options.std)
    )
    return mean.tolist(), std.tolist()


def _input_description(model_input: Input) -> str:
    name, color = model_input.name, model_input.options.color.upper()
    pixels = f"as {color} pixels from 0 to 255; mean and std are built in"
    return f"{name!r} {pixels if _normalization(model_input) else 'as the float model takes it'}"


def _settings(job: ExportJob) -> dict[str, Any]:
    settings = {"target_platform": job.target.platform, "optimization_level": OPTIMIZATION_LEVEL}
    pairs = [_normalization(model_input) for model_input in job.inputs]
    if not any(pairs):
        return settings
    channels = [[*(job.network.tensors[i.name].sizes or ()), 1, 1][1] for i in job.inputs]
    filled = [
        pair or ([0] * count, [1] * count) for pair, count in zip(pairs, channels, strict=True)
    ]
    return settings | {"mean_values": [p[0] for p in filled], "std_values": [p[1] for p in filled]}


def _denormalize(model_input: Input, values: Array) -> Array:
    """Convert normalized values back to the pixels that the chip takes."""
    if not (pair := _normalization(model_input)):
        return values
    values = values.transpose(0, 3, 1, 2) if model_input.layout == "nhwc" else values
    mean, std = (np.reshape(part, (-1, 1, 1)) for part in pair)
    return np.asarray(values * std + mean, np.float32)


def _channels_first(job: ExportJob) -> tuple[Network, Encodings]:
    """Change NHWC image inputs to NCHW, because the toolkit applies mean and std along axis 1."""
    network, encodings = job.network, job.encodings
    for name in (i.name for i in job.inputs if i.layout == "nhwc" and _normalization(i)):
        tensor, nchw_name = network.tensors[name], f"{name}_nchw"
        shape = tuple((tensor.sizes or ())[axis] for axis in (0, 3, 1, 2))
        values = [
            Tensor(tensor.dtype, shape).declared(nchw_name) if n == name else v
            for n, v in network.inputs.items()
        ]
        to_nhwc = Node(helper.make_node("Transpose", [nchw_name], [name], perm=[0, 2, 3, 1]))
        network = replace(
            network, inputs={v.name: v for v in values}, nodes=[to_nhwc, *network.nodes]
        )
        if name in encodings.tensors:
            encodings |= Encodings({nchw_name: encodings.tensors[name]})
    return network, encodings


def _scales_kept(encodings: Encodings, vendor_scales: dict[str, list[float]]) -> Check:
    """Check that the toolkit kept our scales.

    The toolkit renames tensors, so each of its scales is searched for among all of ours.
    """
    constant_scales = (
        np.ravel(constant.scale) / divisor
        for constant in encodings.constants.values()
        for divisor in ((1,) if constant.scale.ndim else (1, LEVELS_IN_16_BITS))
    )
    our_scales = np.sort(
        np.concatenate([[e.scale for e in encodings.tensors.values()], *constant_scales])
    )
    changed = [
        name
        for name, scales in vendor_scales.items()
        if (
            np.searchsorted(our_scales, np.multiply(scales, 0.99999))
            == np.searchsorted(our_scales, np.multiply(scales, 1.00001))
        ).any()
    ]
    summary = f"{len(changed)} of {len(vendor_scales)}" + (
        f" ({listed(changed)})" if changed else ""
    )
    return Check(
        name="tensors whose scale RKNN changed",
        passed=bool(vendor_scales) and not changed,
        found=summary,
        limit="0",
    )


def _no_fp16(job: ExportJob, log: str) -> Check:
    """Check that the toolkit runs no more layers in fp16 than the run left in float."""
    if "Network Layer Information" not in log:
        return Check(name="layers in fp16", passed=False, found="not in the log", limit="known")
    names = [name for _, name in FP16_LAYER.findall(log)]
    layers = [node for node in job.network.nodes if kind_of(node) is Kind.LAYER]
    planned = sum(
        node.inputs[0] not in job.encodings.tensors
        or (node.inputs[1] in job.network.constants and node not in job.layers)
        for node in layers
    )
    summary = f"{len(names)} ({listed(names)})" if names else "0"
    return Check(
        name="layers in fp16",
        passed=len(names) <= planned,
        found=summary,
        limit=f"the run's own {planned}",
    )


def _distance(job: ExportJob, vendor_outputs: Sequence[Feed]) -> str:
    """Describe the difference from our simulator, in steps if all outputs are quantized."""
    simulated, output_encodings = (
        job.outputs(job.quantized),
        job.encodings.only(job.network.outputs).tensors,
    )
    if output_encodings.keys() != job.network.outputs.keys():
        return f"{worst_db(simulated, vendor_outputs):.0f} dB"
    pairs = list(zip(simulated, vendor_outputs, strict=True))
    steps = max(
        np.abs(a[n] - b[n]).max() / e.scale for a, b in pairs for n, e in output_encodings.items()
    )
    return f"at most {count_text(round(steps), 'step')}"
