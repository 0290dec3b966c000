"""Convert a model whose layers compute in float16 or float64 to float32.

The graph's inputs and outputs keep their types, and each gets a Cast.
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
    dtypes = {
        ir.DataType.from_numpy(np.dtype(dtype)) for dtype in OTHER_FLOATS if np.dtype(dtype) in used
    }
    if not dtypes:
        return
    interface = {
        value: value.dtype for value in (*graph.inputs, *graph.outputs) if value.dtype in dtypes
    }
    for body in editor.model.graphs():
        for value in (
            *body.inputs,
            *body.initializers.values(),
            *(v for n in body for v in n.outputs),
        ):
            if value.const_value is not None and value.const_value.dtype in dtypes:
                value.const_value = _widened(value.const_value)
                yield str(value.name)
            if value.dtype in dtypes:
                value.dtype = FLOAT
        for node in body:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in dtypes:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
                elif name in ("to", "dtype") and attribute.value in dtypes:
                    node.attributes[name] = ir.AttrInt64(name, FLOAT)
    for value, dtype in interface.items():
        assert dtype is not None
        (_cast_input if value.is_graph_input() else _cast_output)(editor, value, dtype)
        yield str(value.name)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _cast_input(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    value.dtype, uses = dtype, list(value.uses())
    wide = ir.val(editor.unique_name(f"{value.name}_float32"))
    editor.model.graph.insert_before(
        editor.model.graph[0], ir.node("Cast", [value], {"to": FLOAT}, outputs=[wide])
    )
    for node, index in uses:
        node.replace_input_with(index, wide)


def _cast_output(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    graph, name = editor.model.graph, value.name
    value.name = editor.unique_name(f"{name}_float32")
    narrow = ir.val(name, dtype, value.shape)
    graph.append(ir.node("Cast", [value], {"to": dtype}, outputs=[narrow]))
    graph.outputs[graph.outputs.index(value)] = narrow
