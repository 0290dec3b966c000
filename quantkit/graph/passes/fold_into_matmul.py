"""Fold a Mul by a per-column constant into the weight and bias of the MatMul before it."""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editor import Editor, constant, is_op, sole_reader, with_constant


def fold_into_matmul(editor: Editor) -> Iterator[str]:
    for layer in editor.nodes("MatMul"):
        weight = constant(layer, 1)
        if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
            continue
        add = sole_reader(layer.outputs[0])
        bias = with_constant(add) if add is not None and is_op(add, "Add") else None
        last = add if add is not None and bias else layer
        if (node := sole_reader(last.outputs[0])) is None or not is_op(node, "Mul"):
            continue
        if not (operands := with_constant(node)) or operands[1].shape not in (
            (),
            (1,),
            weight.shape[1:],
        ):
            continue
        editor.set_constant(layer, 1, weight * operands[1])
        if bias:
            editor.set_constant(last, int(last.inputs[0] is bias[0]), bias[1] * operands[1])
        editor.replace(node, last.outputs[0])
        yield str(last.outputs[0].name)
