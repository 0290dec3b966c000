"""Write each fully connected layer as a Gemm with a 1-D bias and without `alpha` or `beta`.

An integer kernel cannot apply these two factors, and a MatMul has no bias input.
"""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editor import Editor, channels, constant, has_input, per_channel


def canonicalize_gemm(editor: Editor) -> Iterator[str]:
    for node in editor.nodes("MatMul", "Gemm"):
        weight, bias = constant(node, 1), constant(node, 2)
        if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
            continue
        if node.op_type == "MatMul":
            if editor.tensor(node.outputs[0]).rank == 2:
                node.op_type = "Gemm"
                yield str(node.outputs[0].name)
            continue
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        flat = None if bias is None else per_channel(bias, channels(node), rank=2)
        if has_input(node, 2) and flat is None:
            continue
        if alpha == beta == 1 and (bias is None or bias.shape == (channels(node),)):
            continue
        editor.set_constant(node, 1, weight * alpha)
        if flat is not None:
            editor.set_constant(node, 2, flat * beta)
        node.attributes.pop("alpha", None)
        node.attributes.pop("beta", None)
        yield str(node.outputs[0].name)
