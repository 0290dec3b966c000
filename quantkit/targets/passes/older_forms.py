"""A pass for a runtime that reads a new opset, but not all that it added."""

from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir

from quantkit.graph.editing import Editor, Replacement, output_name
from quantkit.graph.operators.decompositions import MissingFeatureError
from quantkit.graph.passes.opset import RULES, with_constants_folded

LAST_PLAIN_OPSET = 17  # Later ones added axes, antialiasing, wrapping and dilations.
OLDER_OPS = ("AveragePool", "Pad", "Resize")


def older_forms(editor: Editor) -> Iterator[str]:
    """Avoid what the newer opsets added to AveragePool, Pad and Resize."""
    draft = Editor(editor.network)
    while changed := [name for node in draft.nodes(*OLDER_OPS) for name in _as_older(draft, node)]:
        yield from changed
        draft = with_constants_folded(draft)
    editor.model = draft.model


def _as_older(editor: Editor, node: ir.Node) -> Iterator[str]:
    new, name = Replacement(editor, node), output_name(node)
    for rule in RULES:
        if node.op_type in rule.ops and rule.since > LAST_PLAIN_OPSET:
            with suppress(MissingFeatureError):
                if results := rule.write(new):
                    new.finish(results)
                    yield name
                    return
