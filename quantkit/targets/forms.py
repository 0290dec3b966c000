"""The special forms of operators, which a target can list as `unsupported` or `refused`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantkit.graph.network import Node


@dataclass(frozen=True)
class Form:
    op: str
    condition: str  # for the manual
    fits: Callable[["Node"], object]


def _with(op: str, *flags: str) -> Form:
    condition = " and ".join(f"`{flag}`" for flag in flags)
    return Form(op, f"with {condition}", lambda node: all(map(node.attributes.get, flags)))


def _where(op: str, attribute: str, value: object) -> Form:
    condition = f"whose `{attribute}` is {value}"
    return Form(op, condition, lambda node: node.attributes.get(attribute) == value)


def _is_3d(node: "Node") -> bool:
    return 3 in {len(node.attributes.get(key, ())) for key in ("kernel_shape", "strides")}


def _is_dilated(node: "Node") -> bool:
    return bool(max(node.attributes.get("dilations", [1])) > 1)


# Users' target files and stored runs have these names: do not change them.
FORMS = {
    "LastArgMax": _with("ArgMax", "select_last_index"),
    "LastArgMin": _with("ArgMin", "select_last_index"),
    "CeilModeAveragePool": _with("AveragePool", "ceil_mode"),
    "DilatedAveragePool": _with("AveragePool", "dilations"),
    # Its last windows reach past the pads, and runtimes differ in what they count there.
    "OverhangingAveragePool": _with("AveragePool", "ceil_mode", "count_include_pad"),
    "CenterCropPadOnAxes": _with("CenterCropPad", "axes"),
    "Conv3d": Form("Conv", "in 3-D", _is_3d),
    "DilatedConv3d": Form(
        "Conv",
        "in 3-D, with a dilation over 1",
        lambda node: _is_dilated(node) and len(node.attributes["dilations"]) == 3,
    ),
    "DilatedConvTranspose": Form("ConvTranspose", "with a dilation over 1", _is_dilated),
    "ShapedConvTranspose": _with("ConvTranspose", "output_shape"),
    "ExclusiveCumSum": _with("CumSum", "exclusive"),
    "ReverseCumSum": _with("CumSum", "reverse"),
    "CubicGridSample": Form(
        "GridSample", "that is cubic", lambda node: "cubic" in node.attributes.get("mode", "")
    ),
    "L1Normalization": _where("LpNormalization", "p", 1),
    "CeilModeMaxPool": _with("MaxPool", "ceil_mode"),
    "DilatedMaxPool": Form("MaxPool", "with a dilation over 1", _is_dilated),
    "MaxPool3d": Form("MaxPool", "in 3-D", _is_3d),
    "MaxPoolWithIndices": Form("MaxPool", "with two outputs", lambda node: len(node.outputs) > 1),
    "FloatMod": _with("Mod", "fmod"),
    "PadOnAxes": Form("Pad", "with `axes`", lambda node: node.input(3)),
    "WrapPad": _where("Pad", "mode", "wrap"),
    "CroppingResize": _where("Resize", "coordinate_transformation_mode", "tf_crop_and_resize"),
    "CubicResize": _where("Resize", "mode", "cubic"),
    "ResizeOnAxes": _with("Resize", "axes"),
    "MaxRoiAlign": _where("RoiAlign", "mode", "max"),
    "ReducingScatterND": Form(
        "ScatterND",
        "with a `reduction`",
        lambda node: node.attributes.get("reduction", "none") != "none",
    ),
}


def forms_of(node: "Node") -> list[str]:
    return [name for name, form in FORMS.items() if node.op == form.op and form.fits(node)]
