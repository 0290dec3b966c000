"""Replace a Div by a constant with a Mul, which NPUs support and which can fold into a layer."""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editor import Editor, constant


def divide_as_multiply(editor: Editor) -> Iterator[str]:
    for node in editor.nodes("Div"):
        divisor = constant(node, 1)
        is_data = node.outputs[0].name in editor.network.live  # Shape arithmetic must stay exact.
        if is_data and divisor is not None and divisor.dtype == np.float32 and divisor.all():
            node.op_type = "Mul"
            editor.set_constant(node, 1, 1 / divisor)
            yield str(node.outputs[0].name)
