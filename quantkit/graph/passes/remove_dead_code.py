"""Remove the nodes and constants on which no output depends."""

from collections.abc import Iterator

from quantkit.graph.cut import without_dead_code
from quantkit.graph.editor import Editor


def remove_dead_code(editor: Editor) -> Iterator[str]:
    alive, graph = without_dead_code(editor.network), editor.model.graph
    for node, view in list(zip(graph, editor.network.nodes, strict=True)):
        if view.output not in alive.producer:
            graph.remove(node)
            yield view.output
    for name in [name for name in graph.initializers if name not in alive.constants]:
        del graph.initializers[name]
        yield name
