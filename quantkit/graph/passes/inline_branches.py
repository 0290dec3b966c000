"""Replace an If whose condition is a constant by the branch that it takes.

Tracing exporters create such If nodes around every Squeeze, and around whole sub-networks.
"""

from collections.abc import Iterator

import onnx_ir as ir

from quantkit.graph.editor import Editor, constant


def inline_branches(editor: Editor) -> Iterator[str]:
    graph = editor.model.graph
    for node in editor.nodes("If"):
        if (condition := constant(node, 0)) is None:
            continue
        branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
        inner, results, initializers = list(branch), list(branch.outputs), dict(branch.initializers)
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(inner)
        for value in (
            *initializers.values(),
            *(value for inner_node in inner for value in inner_node.outputs),
        ):
            if value.name:
                value.name = editor.unique_name(value.name)  # Another branch may use the same name.
        for value in initializers.values():
            graph.register_initializer(value)
        graph.insert_before(node, inner)
        for old, result in zip(node.outputs, results, strict=True):
            new = ir.val(old.name, type=old.type, shape=old.shape)
            graph.insert_before(node, ir.node("Identity", [result], outputs=[new]))
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(node)
        yield str(node.outputs[0].name)
