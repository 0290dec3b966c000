"""Files for Rockchip's toolkits. docs/rknn.md has the rules that they follow."""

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

FIRST_TOOLKIT = ("rv1126", "rv1109", "rk1808", "rk3399pro")
# At level 3, the toolkit's default, it skips roundings that the file holds.
OPTIMIZATION_LEVEL = 2
FP16_LAYER = re.compile(r"\] \d+ +((?:Conv|Gemm|\w*MatMul)\w*) +FLOAT\w* +[CN]PU .* \w+:(\S+)")


def export_rknn(job: ExportJob) -> ExportResult:
    if job.target.platform in FIRST_TOOLKIT:
        return _for_first_toolkit(job)
    save_model(lower(*_channels_first(job)), job.folder / "model.onnx")
    shutil.copyfile(RKNN.scripts / "build_rknn.py", job.folder / "build.py")
    (job.folder / "build.json").write_text(json.dumps(_settings(job), indent=1) + "\n")
    notes = [f"Feed {_feeding(target)}." for target in job.inputs]
    if not RKNN.python(job.python):
        later = "Nothing was built or checked. Run build.py with rknn-toolkit2, or export again."
        return [], [*notes, f"{later} {RKNN.how_to_install}"]
    feeds = job.send([{i.name: _raw(i, feed[i.name]) for i in job.inputs} for feed in job.feeds])
    log = RKNN.run(job.folder / "build.py", job.scratch, "--check", feeds, python=job.python)
    (job.folder / "build.log").write_text(log, encoding="utf-8")
    theirs, used = job.received(), json.loads((job.scratch / "scales.json").read_bytes())
    checks = [
        _scales_kept(job.encodings, used),
        _no_fp16(job, log),
        job.as_accurate(theirs, "RKNN's simulator"),
    ]
    notes.append(f"RKNN's simulator is {_distance(job, theirs)} from ours. No board was used.")
    return checks, notes


def _for_first_toolkit(job: ExportJob) -> ExportResult:
    qlinear = with_qlinear_convs(job.network, job.encodings)
    save_model(job.quantized, job.folder / "model.qdq.onnx")
    save_model(qlinear, job.folder / "model.qlinear.onnx")
    save_model(job.with_dequantized_weights, job.folder / "model.refitted.onnx")
    theirs = job.outputs(qlinear)
    return [job.as_accurate(theirs, "onnxruntime's QLinearConv")], [
        f"The QLinearConv form is {_distance(job, theirs)} from the QDQ form.",
        "This chip's toolkit was not run. Try model.qlinear.onnx and model.qdq.onnx with its "
        "quantization off; failing those, let it quantize model.refitted.onnx.",
    ]


def _normalization(target: Input) -> tuple[list[float], list[float]] | None:
    """What the chip is to apply to pixels. None for an input that is fed as it is."""
    if target.options.mean is None or target.options.preprocess or len(target.layout or "") != 4:
        return None
    mean, std = (
        np.broadcast_to(v or 1, target.axis("c") or 1)
        for v in (target.options.mean, target.options.std)
    )
    return mean.tolist(), std.tolist()


def _feeding(target: Input) -> str:
    pixels = f"as {target.options.color.upper()} pixels from 0 to 255; mean and std are built in"
    return f"{target.name!r} {pixels if _normalization(target) else 'as the float model takes it'}"


def _settings(job: ExportJob) -> dict[str, Any]:
    settings = {"target_platform": job.target.platform, "optimization_level": OPTIMIZATION_LEVEL}
    pairs = [_normalization(target) for target in job.inputs]
    if not any(pairs):
        return settings
    channels = [[*(job.network.tensors[i.name].sizes or ()), 1, 1][1] for i in job.inputs]
    whole = [
        pair or ([0] * count, [1] * count) for pair, count in zip(pairs, channels, strict=True)
    ]
    return settings | {"mean_values": [p[0] for p in whole], "std_values": [p[1] for p in whole]}


def _raw(target: Input, values: Array) -> Array:
    if not (pair := _normalization(target)):
        return values
    values = values.transpose(0, 3, 1, 2) if target.layout == "nhwc" else values
    mean, std = (np.reshape(part, (-1, 1, 1)) for part in pair)
    return np.asarray(values * std + mean, np.float32)


def _channels_first(job: ExportJob) -> tuple[Network, Encodings]:
    """The toolkit applies mean and std along axis 1."""
    network, encodings = job.network, job.encodings
    for name in (i.name for i in job.inputs if i.layout == "nhwc" and _normalization(i)):
        tensor, turned = network.tensors[name], f"{name}_nchw"
        shape = tuple((tensor.sizes or ())[axis] for axis in (0, 3, 1, 2))
        values = [
            Tensor(tensor.dtype, shape).declared(turned) if n == name else v
            for n, v in network.inputs.items()
        ]
        back = Node(helper.make_node("Transpose", [turned], [name], perm=[0, 2, 3, 1]))
        network = replace(network, inputs={v.name: v for v in values}, nodes=[back, *network.nodes])
        if name in encodings.tensors:
            encodings |= Encodings({turned: encodings.tensors[name]})
    return network, encodings


def _scales_kept(ours: Encodings, theirs: dict[str, list[float]]) -> Check:
    """The toolkit renames tensors, so each of its scales is looked for among all of ours."""
    stored = (np.ravel(each.scale) for each in ours.constants.values())
    known = np.sort(np.concatenate([[e.scale for e in ours.tensors.values()], *stored]))
    changed = [
        name
        for name, scales in theirs.items()
        if (
            np.searchsorted(known, np.multiply(scales, 0.99999))
            == np.searchsorted(known, np.multiply(scales, 1.00001))
        ).any()
    ]
    found = f"{len(changed)} of {len(theirs)}" + (f" ({listed(changed)})" if changed else "")
    return Check(
        name="tensors whose scale RKNN changed",
        passed=bool(theirs) and not changed,
        found=found,
        limit="0",
    )


def _no_fp16(job: ExportJob, log: str) -> Check:
    if "Network Layer Information" not in log:
        return Check(name="layers in fp16", passed=False, found="not in the log", limit="known")
    names = [name for _, name in FP16_LAYER.findall(log)]
    layers = [node for node in job.network.nodes if kind_of(node) is Kind.LAYER]
    meant = sum(
        node.inputs[0] not in job.encodings.tensors
        or (node.inputs[1] in job.network.constants and node not in job.layers)
        for node in layers
    )
    found = f"{len(names)} ({listed(names)})" if names else "0"
    return Check(
        name="layers in fp16",
        passed=len(names) <= meant,
        found=found,
        limit=f"the run's own {meant}",
    )


def _distance(job: ExportJob, theirs: Sequence[Feed]) -> str:
    ours, rounded = job.outputs(job.quantized), job.encodings.only(job.network.outputs).tensors
    if rounded.keys() != job.network.outputs.keys():
        return f"{worst_db(ours, theirs):.0f} dB"
    pairs = list(zip(ours, theirs, strict=True))
    steps = max(np.abs(a[n] - b[n]).max() / e.scale for a, b in pairs for n, e in rounded.items())
    return f"at most {count_text(round(steps), 'step')}"
