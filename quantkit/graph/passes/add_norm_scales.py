"""Let equalization scale channels on both sides of each layer normalization, which runs in float.

A Mul by ones is inserted before the norm. It can undo any scaling of the residual sum's channels,
and the norm's gain can apply a new scaling. This moves outlier channels into the weights, so the
sums can stay in 8 bits. If both layers and a sum read the norm's result, each side gets a copy that
is quantized separately.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, is_op
from quantkit.graph.norms import find_norms


def add_norm_scales(editor: Editor) -> Iterator[str]:
    network, graph = editor.network, editor.model.graph
    values = ir.convenience.create_value_mapping(graph)
    for norm in find_norms(network):
        gain = network.constants.get(norm.parameters[0]) if norm.parameters else None
        source, result = values[norm.input], values[norm.output]
        if gain is None or gain.ndim != 1 or gain.dtype != np.float32 or not source.producer():
            continue
        norm_nodes = [values[node.output].producer() for node in norm.nodes]
        ones = editor.add_constant(f"{norm.output}_unscaling", np.ones_like(gain))
        _insert_before_uses(
            editor, source, "Mul", [ones], [use for use in source.uses() if use.node in norm_nodes]
        )
        layers = [use for use in result.uses() if is_op(use.node, "MatMul", "Gemm")]
        sums = [use for use in result.uses() if is_op(use.node, "Add")]
        for uses in (layers, sums) if layers and sums else ():
            _insert_before_uses(editor, result, "Identity", [], uses)
        yield norm.output


def _insert_before_uses(
    editor: Editor,
    value: ir.Value,
    op: str,
    others: list[ir.Value],
    uses: Sequence[tuple[ir.Node, int]],
) -> None:
    producer = value.producer()
    assert producer is not None
    new = editor.insert(producer, op, [value, *others]).outputs[0]
    for node, index in uses:
        node.replace_input_with(index, new)
