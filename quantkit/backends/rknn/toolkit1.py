"""Export for the first RKNN toolkit, which takes our scales in a uint8 .tflite file."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.backends.backend import Exported, Workspace
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.tflite import MODEL, export_tflite
from quantkit.run.export_file import DevicePort

BUILD = Path(__file__).with_name("scripts") / "build_toolkit1.py"
TOOLKIT1_PLATFORMS = ("rv1126", "rv1109", "rk1808", "rk3399pro")
SETTINGS = {
    "optimization_level": 2,  # The default, 3, has rules that may change the results.
    # Without these two, the ports of the built model may be floats.
    "quantize_input_node": True,
    "merge_dequant_layer_and_output_node": True,
}


def export_for_toolkit1(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    exported = export_tflite(model, reference, workspace)
    settings = {"target_platform": [model.target.platform], **SETTINGS}
    text = json.dumps(settings | _dequantizing(exported.device.inputs), indent=1)
    (workspace.folder / "build.json").write_text(text + "\n")
    shutil.copyfile(BUILD, workspace.folder / "build.py")
    note = (
        f"Rockchip's toolkit was not run, so the checks are of {MODEL}. To make model.rknn from "
        "it, run build.py with rknn-toolkit 1.7.5."
    )
    device = replace(exported.device, files=["model.rknn"])
    return replace(exported, device=device, notes=[*exported.notes, note])


def _dequantizing(inputs: Sequence[DevicePort]) -> dict[str, list[list[float]]]:
    """Return a mean and a std that turn each input's integers into their values.

    The runtime applies them, and then quantizes again. So the same bytes reach the NPU, whether
    the firmware asks for `pass_through` or not.
    """
    means, stds = [], []
    for port in inputs:
        channels = port.shape[-1] if port.shape else 1
        means.append([float(port.zero_point or 0)] * channels)
        stds.append([1 / (port.scale or 1)] * channels)
    return {"mean_values": means, "std_values": stds}
