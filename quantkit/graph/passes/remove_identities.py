"""Remove nodes that do nothing at inference: Identity, Dropout, and a Cast to the same type."""

from collections.abc import Iterator

import onnx_ir as ir

from quantkit.graph.editor import Editor, has_input, operand


def remove_identities(editor: Editor) -> Iterator[str]:
    for node in editor.nodes("Identity", "Dropout", "Cast"):
        source, result = operand(node, 0), node.outputs[0]
        before, after = editor.tensor(source).dtype, editor.tensor(result).dtype
        if node.op_type == "Cast" and (before is None or before != after):
            continue
        if has_input(node, 2) or any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
            continue
        if remove_identity(editor, node):
            yield str(result.name)


def remove_identity(editor: Editor, node: ir.Node) -> bool:
    """Remove a node that only copies, unless both names are needed. Return whether it is gone."""
    source, result = operand(node, 0), node.outputs[0]
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
        editor.model.graph.remove(node, safe=True)
    elif source.producer() is not None and not source.is_graph_output():
        editor.replace(node, source)
    return node.graph is None
