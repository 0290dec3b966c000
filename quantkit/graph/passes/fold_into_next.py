"""Fold a Mul or Add by a per-channel constant into the layer after it.

An Add cannot be folded into a padded convolution, because the Add does not shift the padding.
"""

from collections.abc import Iterator

import onnx_ir as ir

from quantkit.graph.editor import (
    Editor,
    is_op,
    is_plain_layer,
    operand,
    parameters,
    per_channel,
    sole_reader,
    with_constant,
)


def fold_into_next(editor: Editor) -> Iterator[str]:
    for layer in filter(is_plain_layer, editor.nodes("Conv")):
        while (node := (x := operand(layer, 0)).producer()) is not None and sole_reader(x):
            if not is_op(node, "Mul", "Add") or (operands := with_constant(node)) is None:
                break
            (weight, bias), groups = parameters(layer), layer.attributes.get_int("group", 1)
            values = per_channel(operands[1], groups * weight.shape[1], weight.ndim)
            has_all_channels = (editor.tensor(operands[0]).shape or ())[1:2] == (
                groups * weight.shape[1],
            )
            if (
                values is None
                or not has_all_channels
                or (node.op_type == "Add" and _is_padded(layer))
            ):
                break
            kernels = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
            products = (kernels * values.reshape(groups, 1, -1, 1)).reshape(weight.shape)
            if node.op_type == "Mul":
                editor.set_constant(layer, 1, products)
            else:
                editor.set_constant(layer, 2, bias + products.reshape(len(bias), -1).sum(axis=1))
            layer.replace_input_with(0, operands[0])
            editor.model.graph.remove(node, safe=True)
            yield str(x.name)


def _is_padded(layer: ir.Node) -> bool:
    is_same = layer.attributes.get_string("auto_pad", "").startswith("SAME")
    return is_same or any(layer.attributes.get_ints("pads", []))
