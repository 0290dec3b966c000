"""The backend for Rockchip's RKNN toolkits. docs/guides/rknn.md describes its files."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.arrays import Feed
from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace, save_model
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.rknn import checks
from quantkit.backends.rknn.checks import built_layers, distance, estimates
from quantkit.backends.rknn.forms import in_toolkit_forms
from quantkit.backends.rknn.toolkit1 import TOOLKIT1_PLATFORMS, export_for_toolkit1
from quantkit.backends.toolchain import (
    FailedBuildError,
    Toolchain,
    ToolchainError,
    load_outputs,
    save_feeds,
)
from quantkit.data.inputs import Input
from quantkit.formatting import tally
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.network import Network, Tensor
from quantkit.graph.operators.table import FloatReason
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.quant.lowering import lower
from quantkit.report.findings import NO_FLOAT_ARITHMETIC
from quantkit.run.export_file import DevicePort
from quantkit.targets.plan import Plan
from quantkit.targets.target import Target

SCRIPTS = Path(__file__).with_name("scripts")
RKNN = Toolchain("rknn", "rknn", SCRIPTS, "install rknn-toolkit2 as docs/guides/rknn.md says")

TO_NHWC = (0, 2, 3, 1)
NCHW_SUFFIX = "_nchw"

# At level 3, its default, the toolkit skips some of the quantization steps in the file.
OPTIMIZATION_LEVEL = 2
SIMULATOR = "RKNN's simulator"


def export_rknn(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    if model.target.platform in TOOLKIT1_PLATFORMS:
        return export_for_toolkit1(model, reference, workspace)
    network, encodings = _with_channels_first(*in_toolkit_forms(model), model)
    _write_sources(model, lower(network, encodings), workspace.folder)
    inputs = _input_ports(model, reference.feeds)
    outputs = [_port(model, name) for name in model.network.outputs]
    device = DeviceModel(["model.rknn"], inputs, outputs, RKNN.scripts / "example.py")
    if not RKNN.python(workspace.python):
        note = "Nothing was built or checked. Run build.py with rknn-toolkit2, or export again."
        return Exported(device, notes=[f"{note} {RKNN.how_to_install}"])
    log = _build(workspace, [_as_values(inputs, feed) for feed in reference.feeds])
    vendor_outputs = load_outputs(workspace.scratch, model.output_ports())
    layers = built_layers(log)
    vendor_encodings = json.loads((workspace.scratch / "encodings.json").read_bytes())
    results = [
        checks.scales_kept(network, encodings, vendor_encodings),
        checks.no_fp16(model, layers),
        reference.check_accuracy(vendor_outputs, SIMULATOR),
        checks.chip_can_run(model, log),
        checks.ports_kept([*inputs, *outputs], layers, vendor_encodings),
    ]
    rules = json.loads((workspace.folder / "build.json").read_bytes()).get("disable_rules", [])
    notes = [f"The toolkit's rule {rule} failed, so the build is without it." for rule in rules]
    gap = distance(model, reference, vendor_outputs)
    notes.append(f"{SIMULATOR} is {gap} from ours. No board was used.")
    device = replace(
        device,
        runtime=SIMULATOR,
        golden_outputs=vendor_outputs,
        estimates=estimates(log),
        estimated_by=f"rknn-toolkit2, for {model.target.platform}",
    )
    return Exported(device, results, notes)


def refusals(network: Network, plan: Plan, target: Target) -> Iterator[str]:
    """Refuse float operators on a chip that has none. The toolkit or the board would fail."""
    floats = [
        fused
        for fused in plan.fused_ops
        if fused.float_reason not in (None, *NO_FLOAT_ARITHMETIC)
        if not fused.in_decode and fused.outputs[0] in network.live
    ]
    if target.float_operators or not floats:
        return
    first = min(floats, key=lambda fused: fused.float_reason is FloatReason.FLOAT_NEIGHBOURS)
    fix = (
        "Remove it from --keep-float."
        if first.float_reason is FloatReason.REQUESTED
        else "Replace it in the model, or cut before it with --outputs."
    )
    yield (
        f"{target.name} has no float operators, but {first.nodes[0]} would run in float, and "
        "decode.onnx can take only what follows the last 8-bit layer (in float: "
        f"{tally(fused.nodes[0].op for fused in floats)}). {fix}"
    )


def _write_sources(model: ChipModel, quantized: Network, folder: Path) -> None:
    """Write all that builds model.rknn, also on another machine."""
    save_model(quantized, folder / "model.onnx")
    shutil.copyfile(RKNN.scripts / "build_rknn.py", folder / "build.py")
    settings = {"target_platform": model.target.platform, "optimization_level": OPTIMIZATION_LEVEL}
    text = json.dumps(settings | _normalization_settings(model), indent=1)
    (folder / "build.json").write_text(text + "\n")


def _build(workspace: Workspace, feeds: Sequence[Feed]) -> str:
    """Build and simulate the model, and return the log. A failure keeps the log too."""
    script, log_file = workspace.folder / "build.py", workspace.folder / "build.log"
    try:
        log = RKNN.run(
            script,
            workspace.scratch,
            "--check",
            save_feeds(workspace.scratch, feeds),
            python=workspace.python,
        )
    except ToolchainError as error:
        log_file.write_text(error.log, encoding="utf-8")
        raise FailedBuildError(str(error)) from error
    log_file.write_text(log, encoding="utf-8")
    return log


def _as_values(ports: Sequence[DevicePort], feed: Feed) -> Feed:
    """The simulator takes the device's layout, but quantizes the values itself."""
    plain = {"scale": None, "zero_point": None, "type": "float32"}
    ports = [p.model_copy(update=plain) if p.scale or p.type == "float16" else p for p in ports]
    return {port.name: port.to_device(feed[port.model_name]) for port in ports}


def _input_ports(model: ChipModel, feeds: Sequence[Feed]) -> list[DevicePort]:
    """The runtime takes every input of four axes with axis 1 last, whatever that axis means."""
    inputs, ports = {each.name: each for each in model.inputs}, []
    for name in model.network.inputs:
        if _takes_pixels(inputs[name]):
            ports.append(_pixel_port(model, inputs[name], feeds))
        else:
            has_four_axes = model.example[name].ndim == len(TO_NHWC)
            ports.append(_port(model, name, TO_NHWC if has_four_axes else None))
    return ports


def _normalization_settings(model: ChipModel) -> dict[str, list[list[float]]]:
    """Return the toolkit's mean and std. If one input has them, all must."""
    if not any(map(_takes_pixels, model.inputs)):
        return {}
    means, stds = [], []
    for each in model.inputs:
        sizes = model.network.tensors[each.name].sizes or ()
        channels = sizes[1] if len(sizes) > 1 else 1
        mean, std = [0.0], [1.0]
        if _takes_pixels(each):
            channels = each.axis("c") or 1
            mean, std = list(each.options.mean or mean), list(each.options.std or std)
        means.append(np.broadcast_to(mean, channels).tolist())
        stds.append(np.broadcast_to(std, channels).tolist())
    return {"mean_values": means, "std_values": stds}


def _with_channels_first(
    network: Network, encodings: Encodings, model: ChipModel
) -> tuple[Network, Encodings]:
    """Change NHWC image inputs to NCHW, because the toolkit applies mean and std along axis 1."""
    images = [each.name for each in model.inputs if each.layout == "nhwc" and _takes_pixels(each)]
    new, inputs = NetworkBuilder(network), {}
    for name, declared in network.inputs.items():
        if name in images:
            tensor, nchw_name = network.tensors[name], name + NCHW_SUFFIX
            batch, height, width, channels = tensor.sizes or ()
            declared = Tensor(tensor.dtype, (batch, channels, height, width)).declared(nchw_name)
            new.op("Transpose", nchw_name, output=name, name="", perm=TO_NHWC)
            if name in encodings.tensors:
                encodings |= Encodings({nchw_name: encodings.tensors[name]})
        inputs[declared.name] = declared
    new.nodes += network.nodes
    return replace(new.result(), inputs=inputs), encodings


def _takes_pixels(model_input: Input) -> bool:
    options = model_input.options
    is_normalized = options.mean is not None and not options.preprocess
    return is_normalized and len(model_input.layout or "") == len(TO_NHWC)


def _pixel_port(model: ChipModel, model_input: Input, feeds: Sequence[Feed]) -> DevicePort:
    """Arrays may hold other values than whole pixels. The runtime takes those as floats."""
    name, is_nhwc = model_input.name, model_input.layout == "nhwc"
    port = model.port(
        name,
        name + NCHW_SUFFIX if is_nhwc else name,
        dtype="float32",
        permutation=None if is_nhwc else TO_NHWC,
        takes_pixels=True,
    )
    pixels = np.stack([port.to_device(feed[name]) for feed in feeds])
    are_whole = np.allclose(pixels, np.clip(np.rint(pixels), 0, 255), atol=0.01)
    return port.model_copy(update={"type": "uint8"}) if are_whole else port


def _port(model: ChipModel, name: str, permutation: tuple[int, ...] | None = None) -> DevicePort:
    """The chip has int8 for our uint8, and float16 for floats."""
    if encoding := model.encodings.tensors.get(name):
        shift = 128 if encoding.dtype == "uint8" else 0
        signed = Encoding(encoding.scale, encoding.zero_point - shift, "int8")
        return model.port(name, encoding=signed, permutation=permutation)
    port = model.port(name, permutation=permutation)
    return port.model_copy(update={"type": "float16"}) if np.dtype(port.type).kind == "f" else port


BACKEND = Backend(export_rknn, built_later=("model.rknn",), refusals=refusals)
