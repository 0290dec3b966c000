"""Fold an Add or Mul by a per-channel constant into the layer before it."""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editor import Editor, layer_before, parameters, per_channel, with_constant


def fold_bias_and_scale(editor: Editor) -> Iterator[str]:
    for node in editor.nodes("Add", "Mul"):
        if (operands := with_constant(node)) is None or not (layer := layer_before(operands[0])):
            continue
        weight, bias = parameters(layer)
        if (values := per_channel(operands[1], len(bias), weight.ndim)) is None:
            continue
        if node.op_type == "Add":
            editor.scale_and_shift(layer, np.ones_like(values), values)
        else:
            editor.scale_and_shift(layer, values, np.zeros_like(values))
        editor.replace(node, layer.outputs[0])
        yield str(layer.outputs[0].name)
