"""Convert the graph to another opset."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from quantkit.errors import QuantkitError
from quantkit.graph.editor import Editor


def convert_opset(editor: Editor, opset: int) -> Iterator[str]:
    old = editor.network.opset
    if old == opset:
        return
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(editor.model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise QuantkitError(
            f"the model cannot be converted from opset {old} to {opset}: "
            f"{str(error).rpartition('failed: ')[2].strip()}. Export it at opset {opset}."
        ) from error
    editor.model = ir.from_proto(converted)
    if old < 11:
        # ONNX's converter leaves the new defaults, which sample half a pixel further on.
        for node in editor.nodes("Resize"):
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    yield f"opset {old} to {opset}"
