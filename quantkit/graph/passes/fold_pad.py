"""Move a Pad into the Conv that reads it, if it adds only zeros and only to spatial axes."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, constant, has_input, is_op, operand
from quantkit.utils.arrays import Array


def fold_pad(editor: Editor) -> Iterator[str]:
    for conv in editor.nodes("Conv"):
        pad = operand(conv, 0).producer()
        if pad is None or (added := _spatial_zeros(pad)) is None:
            continue
        if conv.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        pads = added + np.array(conv.attributes.get_ints("pads", [0] * len(added)))
        conv.attributes.pop("auto_pad", None)
        conv.attributes["pads"] = ir.AttrInt64s("pads", pads.tolist())
        conv.replace_input_with(0, pad.inputs[0])
        yield str(pad.outputs[0].name)


def _spatial_zeros(node: ir.Node) -> Array | None:
    """Return the spatial pads of a Pad node that adds only spatial zeros, or else None."""
    if not is_op(node, "Pad") or node.attributes.get_string("mode", "constant") != "constant":
        return None
    pads, fill = constant(node, 1), constant(node, 2)
    if pads is None or has_input(node, 3) or (has_input(node, 2) and (fill is None or fill.any())):
        return None
    sides = pads.reshape(2, -1)
    return None if sides[:, :2].any() or sides.min() < 0 else sides[:, 2:].ravel()
