"""Passes that give a convolution the work of an operator which a chip has only in a slow form."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.editing import (
    Editor,
    Replacement,
    constant,
    is_op,
    is_plain_layer,
    operand,
    output_name,
    sole_reader,
)
from quantkit.graph.passes.folding import batch_norm_as_affine


def batch_norms_as_convs(editor: Editor) -> Iterator[str]:
    """Write each BatchNormalization that was not folded as a layer, with a weight to quantize."""
    for node in editor.nodes("BatchNormalization"):
        new, name = Replacement(editor, node), output_name(node)
        affine, rank = batch_norm_as_affine(node), new.tensor(new.x).rank
        if affine is None or rank not in (2, 3, 4):
            continue
        scale, shift = affine.astype(np.float32)
        if rank == 2:
            new.finish(new.op("Gemm", new.x, np.diag(scale), shift))
        else:
            kernel = [1] * (rank - 2)
            weight = scale.reshape(-1, 1, *kernel)
            new.finish(new.op("Conv", new.x, weight, shift, group=len(scale), kernel_shape=kernel))
        yield name


def pixel_shuffles_as_blocks(editor: Editor) -> Iterator[str]:
    """Reorder the outputs of the Conv before a pixel shuffle, so that it becomes a plain one.

    The shuffle (mode CRD) is a transpose of five axes. An NPU has an operator for mode DCR.
    """
    for node in editor.nodes("DepthToSpace"):
        conv = operand(node, 0).producer()
        if node.attributes.get_string("mode") != "CRD" or not (conv and is_op(conv, "Conv")):
            continue
        is_dense = is_plain_layer(conv) and conv.attributes.get_int("group", 1) == 1
        if not (is_dense and sole_reader(conv.outputs[0])):
            continue
        places = node.attributes.get_int("blocksize", 1) ** 2
        for index in (1, 2):
            values = constant(conv, index)
            if values is not None:
                order = np.arange(len(values)).reshape(-1, places).T.ravel()
                editor.set_constant(conv, index, values[order])
        node.attributes["mode"] = ir.AttrString("mode", "DCR")
        yield output_name(node)
