"""Forms of an operator that a target can list as `unsupported`, while it runs the other forms."""

from collections.abc import Callable

from quantkit.graph.network import Node

OPERATOR_FORMS: dict[str, tuple[str, Callable[[Node], object]]] = {
    "DilatedAveragePool": ("AveragePool", lambda node: "dilations" in node.attributes),
    # Its last windows reach past the pads, and runtimes differ in what they count there.
    "OverhangingAveragePool": (
        "AveragePool",
        lambda node: node.attributes.get("ceil_mode") and node.attributes.get("count_include_pad"),
    ),
    "CenterCropPadOnAxes": ("CenterCropPad", lambda node: "axes" in node.attributes),
    "PadOnAxes": ("Pad", lambda node: node.input(3)),
    "CubicResize": ("Resize", lambda node: node.attributes.get("mode") == "cubic"),
    "ResizeOnAxes": ("Resize", lambda node: "axes" in node.attributes),
}


def forms_of(node: Node) -> list[str]:
    return [name for name, (op, fits) in OPERATOR_FORMS.items() if node.op == op and fits(node)]
