"""Compute in float32 what a model's layers compute in float16 or double.

The graph's inputs and outputs keep their types, behind a Cast each.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of

FLOAT = ir.DataType.FLOAT
OTHER_FLOATS = (np.float16, np.float64)


def widen_floats(editor: Editor) -> Iterator[str]:
    network, graph = editor.network, editor.model.graph
    used = {network.tensors[n.output].dtype for n in network.nodes if kind_of(n) is Kind.LAYER}
    kinds = {
        ir.DataType.from_numpy(np.dtype(kind)) for kind in OTHER_FLOATS if np.dtype(kind) in used
    }
    if not kinds:
        return
    ends = {value: value.dtype for value in (*graph.inputs, *graph.outputs) if value.dtype in kinds}
    for body in editor.model.graphs():
        for value in (
            *body.inputs,
            *body.initializers.values(),
            *(v for n in body for v in n.outputs),
        ):
            if value.const_value is not None and value.const_value.dtype in kinds:
                value.const_value = _widened(value.const_value)
                yield str(value.name)
            if value.dtype in kinds:
                value.dtype = FLOAT
        for node in body:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in kinds:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
                elif name in ("to", "dtype") and attribute.value in kinds:
                    node.attributes[name] = ir.AttrInt64(name, FLOAT)
    for value, kind in ends.items():
        assert kind is not None
        (_cast_input if value.is_graph_input() else _cast_output)(editor, value, kind)
        yield str(value.name)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _cast_input(editor: Editor, value: ir.Value, kind: ir.DataType) -> None:
    value.dtype, uses = kind, list(value.uses())
    wide = ir.val(editor.fresh(f"{value.name}_float32"))
    editor.model.graph.insert_before(
        editor.model.graph[0], ir.node("Cast", [value], {"to": FLOAT}, outputs=[wide])
    )
    for node, index in uses:
        node.replace_input_with(index, wide)


def _cast_output(editor: Editor, value: ir.Value, kind: ir.DataType) -> None:
    graph, name = editor.model.graph, value.name
    value.name = editor.fresh(f"{name}_float32")
    narrow = ir.val(name, kind, value.shape)
    graph.append(ir.node("Cast", [value], {"to": kind}, outputs=[narrow]))
    graph.outputs[graph.outputs.index(value)] = narrow
