"""Replace every tensor that depends only on constants and fixed shapes with a constant.

This includes weights in Constant nodes, or after an Unsqueeze or a Transpose. Graph outputs, and
constants that would become too large, keep their nodes.
"""

from collections.abc import Iterator

from quantkit.graph.editor import Editor
from quantkit.graph.shapes import ShapeInference


def fold_constants(editor: Editor) -> Iterator[str]:
    known = ShapeInference(editor.network, {}).values
    for node in reversed(list(editor.model.graph)):
        if any(value.name not in known or value.is_graph_output() for value in node.outputs):
            continue
        replacements = {
            editor.add_constant(f"{value.name}_folded", known[str(value.name)]): value
            for value in node.outputs
            if value.uses()
        }
        for new, old in replacements.items():
            old.replace_all_uses_with(new)
            new.name = old.name
        editor.model.graph.remove(node, safe=True)
        yield str(node.outputs[0].name)
