"""Convert the graph to an older opset, which ONNX's own converter can rarely do.

Operators that the old opset lacks are decomposed, constant inputs become attributes again, and
attributes that it lacks are dropped. The equivalence check fails if a dropped attribute mattered.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.errors import QuantkitError
from quantkit.graph.editor import Editor, constant, has_input, operand

Emit = Callable[..., ir.Value]


def lower_opset(editor: Editor, opset: int) -> Iterator[str]:
    if (old := editor.network.opset) <= opset:
        return
    for node in [node for node in editor.model.graph if node.domain == ""]:
        if not onnx.defs.has(node.op_type, opset) or _softmax_needs_transpose(editor, node, opset):
            _decompose(editor, node, opset)
    for node in ir.traversal.RecursiveGraphIterator(editor.model.graph):
        if node.domain == "" and onnx.defs.has(node.op_type, opset):
            _fit_schema(editor, node, opset)
    editor.model.opset_imports[""] = opset
    yield f"opset {old} to {opset}"


def _fit_schema(editor: Editor, node: ir.Node, opset: int) -> None:
    """Change the node's inputs and attributes to those of its schema in the old opset."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    if node.op_type in ("Softmax", "LogSoftmax") and "axis" not in node.attributes:
        node.attributes.add(ir.AttrInt64("axis", -1 if editor.network.opset >= 13 else 1))
    newer = onnx.defs.get_schema(node.op_type, editor.network.opset)
    for index in reversed(range(schema.max_input, len(node.inputs))):
        name, values = newer.inputs[index].name, constant(node, index)
        if has_input(node, index) and (values is None or name not in schema.attributes):
            raise _unsupported(node, f"its input {name!r}", opset)
        if values is not None:
            node.attributes.add(ir.AttrInt64s(name, values.ravel().tolist()))
        node.resize_inputs(index)
    for name in set(node.attributes) - set(schema.attributes):
        del node.attributes[name]
    if node.op_type == "Resize":  # Before opset 13, an unused input is an empty tensor.
        for index in (i for i in (1, 2) if schema.since_version < 13 and not has_input(node, i)):
            node.replace_input_with(index, editor.add_constant("unused", np.zeros(0, np.float32)))


def _softmax_needs_transpose(editor: Editor, node: ir.Node, opset: int) -> bool:
    """Return whether a Softmax's axis must be moved to the end.

    Before opset 13, a Softmax normalizes over its axis and all later axes together.
    """
    if node.op_type not in ("Softmax", "LogSoftmax") or not opset < 13 <= editor.network.opset:
        return False
    rank = editor.tensor(node.outputs[0]).rank or 1
    return node.attributes.get_int("axis", -1) % rank != rank - 1


def _decompose(editor: Editor, node: ir.Node, opset: int) -> None:
    last = node

    def emit(op: str, *inputs: ir.Value | float, **attributes: Any) -> ir.Value:
        nonlocal last
        values = [
            item
            if isinstance(item, ir.Value)
            else editor.add_constant("number", np.array(item, "f"))
            for item in inputs
        ]
        last = editor.insert(last, op, values, **attributes)
        return last.outputs[0]

    x, rank = operand(node, 0), editor.tensor(node.outputs[0]).rank or 0
    match node.op_type:
        case "HardSwish":
            y = emit("Mul", x, emit("HardSigmoid", x, alpha=1 / 6, beta=0.5))
        case "Swish":
            y = emit("Mul", x, emit("Sigmoid", x))
        case "Mish":
            y = emit("Mul", x, emit("Tanh", emit("Softplus", x)))
        case "Gelu":
            gate = emit("Add", emit("Erf", emit("Mul", x, math.sqrt(0.5))), 1.0)
            y = emit("Mul", emit("Mul", x, gate), 0.5)
        case "LayerNormalization":
            y = _layer_norm(emit, node, rank)
        case "Softmax" | "LogSoftmax":
            order, axis = list(range(rank)), node.attributes.get_int("axis", -1)
            order[axis], order[-1] = order[-1], order[axis]
            y = emit(node.op_type, emit("Transpose", x, perm=order), axis=-1)
            y = emit("Transpose", y, perm=order)
        case _:
            raise _unsupported(node, "this operator", opset)
    editor.replace(node, y)


def _layer_norm(emit: Emit, node: ir.Node, rank: int) -> ir.Value:
    axis = node.attributes.get_int("axis", -1)
    axes, x = list(range(axis, 0 if axis < 0 else rank)), operand(node, 0)
    centred = emit("Sub", x, emit("ReduceMean", x, axes=axes))
    variance = emit("ReduceMean", emit("Pow", centred, 2.0), axes=axes)
    std = emit("Sqrt", emit("Add", variance, node.attributes.get_float("epsilon", 1e-5)))
    y = emit("Mul", emit("Div", centred, std), operand(node, 1))
    return emit("Add", y, operand(node, 2)) if has_input(node, 2) else y


def _unsupported(node: ir.Node, feature: str, opset: int) -> QuantkitError:
    return QuantkitError(
        f"{node.op_type} {node.name!r}: opset {opset} does not have {feature}. "
        "Export the model at the target's opset, or cut before this node with --outputs."
    )
