"""Convert the graph to a newer opset."""

from collections.abc import Iterator

from quantkit.graph.editor import Editor, editable
from quantkit.graph.opsets import converted


def convert_opset(editor: Editor, opset: int) -> Iterator[str]:
    if (old := editor.network.opset) < opset:
        editor.model = editable(converted(editor.network, opset))
        yield f"opset {old} to {opset}"
