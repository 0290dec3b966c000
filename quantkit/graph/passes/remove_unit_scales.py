"""Replace a Mul by ones with an Identity, or with an Expand if the ones may add to the shape.

A normalization keeps its Mul, because equalization can put factors into it.
"""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editor import Editor, with_constant
from quantkit.graph.norms import find_norms
from quantkit.graph.passes.remove_identities import remove_identity
from quantkit.graph.queries import broadcasts_into


def remove_unit_scales(editor: Editor) -> Iterator[str]:
    in_norms = {node.output for norm in find_norms(editor.network) for node in norm.nodes}
    for node in editor.nodes("Mul"):
        name, operands = str(node.outputs[0].name), with_constant(node)
        if name in in_norms or operands is None or (operands[1] != 1).any():
            continue
        data, ones = operands
        node.replace_input_with(0, data)
        if broadcasts_into(ones.shape, editor.tensor(data).shape):
            node.op_type = "Identity"
            node.resize_inputs(1)
            remove_identity(editor, node)
        else:
            node.op_type = "Expand"
            node.replace_input_with(
                1, editor.add_constant(f"{name}_shape", np.array(ones.shape, np.int64))
            )
        yield name
