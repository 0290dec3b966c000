"""Rewrite `x * Clip(x + 3, 0, 6) / 6` as `x * HardSigmoid(x)`, which targets run as one operator.

An earlier pass has turned the division into a Mul. It may come before or after the product.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, constant, is_op, operand, sole_reader, with_constant
from quantkit.utils.arrays import Array


def fuse_hard_swish(editor: Editor) -> Iterator[str]:
    for clip in editor.nodes("Clip"):
        x = _other_operand(operand(clip, 0).producer(), "Add", 3)
        if x is None or not (
            _equals_scalar(constant(clip, 1), 0) and _equals_scalar(constant(clip, 2), 6)
        ):
            continue
        first = sole_reader(clip.outputs[0])
        second = sole_reader(first.outputs[0]) if first is not None else None
        divides_product = (
            second is not None and is_op(first, "Mul") and _other_operand(second, "Mul", 1 / 6)
        )
        if first is not None and _other_operand(first, "Mul", 1 / 6):
            last = first
            result = editor.insert(last, "HardSigmoid", [x], alpha=1 / 6, beta=0.5)
        elif first is not None and second is not None and divides_product and x in first.inputs:
            last = second
            gate = editor.insert(last, "HardSigmoid", [x], alpha=1 / 6, beta=0.5)
            result = editor.insert(gate, "Mul", [x, gate.outputs[0]])
        else:
            continue
        editor.replace(last, result.outputs[0])
        yield str(result.outputs[0].name)


def _equals_scalar(array: Array | None, number: float) -> bool:
    return array is not None and array.size == 1 and bool(np.isclose(array.item(), number, 1e-6))


def _other_operand(node: ir.Node | None, op: str, number: float) -> ir.Value | None:
    """If the node is `op` with the constant operand `number`, return its other operand."""
    operands = with_constant(node) if node is not None and is_op(node, op) else None
    return operands[0] if operands and _equals_scalar(operands[1], number) else None
