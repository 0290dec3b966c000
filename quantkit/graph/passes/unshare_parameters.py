"""Give each node its own copy of a shared weight, bias or operand, and give each layer a bias.

A constant's quantization depends on its reader: for example, a bias's scale depends on the layer's
input. When each constant has one reader, its name is enough to identify its encoding.
"""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editor import (
    Editor,
    constant,
    has_input,
    is_plain_layer,
    operand,
    parameters,
    sole_reader,
)
from quantkit.graph.operators import OPERATORS, InputRole


def unshare_parameters(editor: Editor) -> Iterator[str]:
    for node in reversed(editor.nodes(*OPERATORS)):  # The first reader keeps the name.
        for index in range(len(node.inputs)):
            array = constant(node, index)
            if array is None or OPERATORS[node.op_type].role(index) is InputRole.PARAMETER:
                continue
            if array.dtype == np.float32 and not sole_reader(operand(node, index)):
                editor.set_constant(node, index, array)
                yield str(operand(node, index).name)
        if is_plain_layer(node) and not has_input(node, 2):
            editor.set_constant(node, 2, parameters(node)[1])
            yield str(operand(node, 2).name)
