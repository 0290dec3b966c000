"""A pass for a chip that has a fused normalization, but only along the last axis."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.graph.editing import Editor, Replacement
from quantkit.graph.passes.decompose import decompose_node
from quantkit.graph.passes.norm_spellings import SpelledNorm, find_spelled_norms


def layer_norms_of_last_axis(editor: Editor) -> Iterator[str]:
    """Write a layer or RMS normalization of one axis as one operator, and spell out any other.

    In float16, the squares of a spelled-out one overflow for values over 255.
    """
    for node in editor.nodes("LayerNormalization"):
        new = Replacement(editor, node)
        is_last = new.attribute("axis", -1) in (-1, (new.tensor(new.x).rank or 0) - 1)
        if not is_last or len(node.outputs) > 1:
            yield decompose_node(new)
    for norm in find_spelled_norms(editor.network):
        yield from _as_one_operator(editor, norm)


def _as_one_operator(editor: Editor, norm: SpelledNorm) -> Iterator[str]:
    formula, deviation = norm.formula, norm.formula.deviation
    sizes, values = editor.network.tensors[norm.input].sizes, editor.values()
    op = "LayerNormalization" if deviation.is_centred else "RMSNormalization"
    offset_fits = deviation.is_centred or formula.offset is None
    is_usual = len(deviation.axes) == 1 and not (deviation.floor or deviation.margin)
    if not (sizes and is_usual and offset_fits and onnx.defs.has(op, editor.network.opset)):
        return
    [axis] = deviation.axes
    rows = [
        np.moveaxis(np.broadcast_to(parameter, sizes), axis, -1).reshape(-1, sizes[axis])
        for parameter in (formula.gain, 0 if formula.offset is None else formula.offset)
    ]
    last = values[norm.output].producer()
    if last and all((each == each[0]).all() for each in rows):
        new, order = Replacement(editor, last), list(range(len(sizes)))
        order[axis], order[-1] = order[-1], order[axis]

        def swapped(x: ir.Value) -> ir.Value:
            return x if order == sorted(order) else new.op("Transpose", x, perm=order)

        parameters = [each[0].astype(np.float32) for each in rows[: 1 + deviation.is_centred]]
        x, epsilon = swapped(values[norm.input]), float(deviation.epsilon)
        new.finish(swapped(new.op(op, x, *parameters, epsilon=epsilon)))
        yield norm.output
