"""Give each layer its own copy of its input, for targets that quantize only layer inputs."""

from collections.abc import Iterator

import onnx_ir as ir

from quantkit.graph.editor import Editor, constant, operand, sole_reader
from quantkit.graph.operators import OPERATORS, Kind

LAYERS = [op for op, operator in OPERATORS.items() if operator.kind is Kind.LAYER]


def unshare_inputs(editor: Editor) -> Iterator[str]:
    layers = [node for node in editor.nodes(*LAYERS) if constant(node, 1) is not None]
    for layer in [node for node in layers if not sole_reader(operand(node, 0))]:
        layer_input = ir.val(editor.unique_name(f"{layer.outputs[0].name}_input"))
        copy = ir.node("Identity", [layer.inputs[0]], outputs=[layer_input], name=layer_input.name)
        editor.model.graph.insert_before(layer, copy)
        layer.replace_input_with(0, layer_input)
        yield str(layer_input.name)
