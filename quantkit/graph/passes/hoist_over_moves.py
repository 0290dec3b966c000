"""Move a layer's bias, BatchNorm and activation in front of the Squeeze or Transpose after it.

They can then be folded into the layer, or fused with it. Paddle and Keras write a 1-D convolution
as a 2-D convolution between such data movement operators.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import (
    Editor,
    constant,
    has_input,
    is_op,
    layer_before,
    operand,
    sole_reader,
    with_constant,
)
from quantkit.utils.arrays import Array

MOVES = ("Squeeze", "Unsqueeze", "Transpose")
ACTIVATIONS = ("Relu", "LeakyRelu", "Clip")


def hoist_over_moves(editor: Editor) -> Iterator[str]:
    for first in editor.nodes(*MOVES):
        source = operand(first, 0)
        if not layer_before(source) or (rank := editor.tensor(source).rank) is None:
            continue
        last, origins = first, _origins(first, list(range(rank)))
        while origins is not None and (node := sole_reader(last.outputs[0])) is not None:
            if is_op(node, *MOVES):
                last, origins = node, _origins(node, origins)
                continue
            if (others := _parameters(editor, node, origins, rank)) is None:
                break
            result = ir.val(editor.unique_name(f"{node.outputs[0].name}_early"))
            inputs, attributes = [first.inputs[0], *others], list(node.attributes.values())
            hoisted = ir.Node(
                "", node.op_type, inputs, attributes, outputs=[result], name=node.name
            )
            editor.model.graph.insert_before(first, hoisted)
            first.replace_input_with(0, result)
            editor.replace(node, last.outputs[0])
            yield str(last.outputs[0].name)
            if is_op(hoisted, *ACTIVATIONS):
                break


def _origins(move: ir.Node, before: list[int]) -> list[int] | None:
    """Return the layer's axis that each axis after the move comes from, or -1 for a new axis."""
    if move.op_type == "Transpose":
        return [before[axis] for axis in move.attributes.get_ints("perm", range(len(before))[::-1])]
    axes = constant(move, 1) if has_input(move, 1) else move.attributes.get_ints("axes")
    if axes is None:
        return None
    if move.op_type == "Squeeze":
        return [int(origin) for origin in np.delete(before, list(axes))]
    rank, rest = len(before) + len(axes), iter(before)
    return [-1 if axis in np.mod(axes, rank) else next(rest) for axis in range(rank)]


def _parameters(
    editor: Editor, node: ir.Node, origins: list[int], rank: int
) -> list[ir.Value | None] | None:
    """Return the node's other inputs, reshaped for use before the moves; None if it cannot move."""
    if is_op(node, "Add", "Mul") and (operands := with_constant(node)):
        values = _by_channel(operands[1], origins)
        if values is None:
            return None
        shaped = values.reshape((-1,) + (1,) * (rank - 2))
        return [editor.add_constant(f"{node.outputs[0].name}_early_operand", shaped)]
    is_norm = is_op(node, "BatchNormalization") and origins[1:2] == [1] and len(node.outputs) == 1
    others = range(1, len(node.inputs))
    all_constant = all(constant(node, i) is not None or not has_input(node, i) for i in others)
    return (
        list(node.inputs[1:]) if all_constant and (is_norm or is_op(node, *ACTIVATIONS)) else None
    )


def _by_channel(array: Array, origins: list[int]) -> Array | None:
    varying = {o for o, size in zip(origins[::-1], array.shape[::-1], strict=False) if size > 1}
    return array.ravel() if array.ndim <= len(origins) and varying <= {1} else None
