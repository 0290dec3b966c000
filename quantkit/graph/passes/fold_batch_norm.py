"""Fold a BatchNormalization into the layer before it, if nothing else reads that layer."""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editor import Editor, constant, layer_before, operand


def fold_batch_norm(editor: Editor) -> Iterator[str]:
    for node in editor.nodes("BatchNormalization"):
        layer = layer_before(operand(node, 0))
        constants = [
            array.astype(float) for i in range(1, 5) if (array := constant(node, i)) is not None
        ]
        if layer is None or len(constants) < 4 or len(node.outputs) > 1:
            continue
        gain, offset, mean, variance = constants
        scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        editor.scale_and_shift(layer, scale, offset - mean * scale)
        editor.replace(node, layer.outputs[0])
        yield str(layer.outputs[0].name)
