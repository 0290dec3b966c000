"""Rename a tensor whose name the lowering needs for another tensor's integers or scale."""

from collections.abc import Iterator

import onnx_ir as ir

from quantkit.errors import QuantkitError
from quantkit.graph.editor import Editor
from quantkit.graph.suffixes import SUFFIXES


def rename_reserved(editor: Editor) -> Iterator[str]:
    values = ir.convenience.create_value_mapping(editor.model.graph)
    for name, value in values.items():
        for suffix in SUFFIXES:
            if name.endswith(suffix) and (stem := name.removesuffix(suffix)) in values:
                pair = (value, values[stem])
                inner = [v for v in pair if not (v.is_graph_input() or v.is_graph_output())]
                if not inner:
                    raise QuantkitError(
                        f"quantkit needs the name {name!r} for {stem!r}. Rename it."
                    )
                inner[0].name = editor.unique_name(f"{inner[0].name}_")
                yield name
