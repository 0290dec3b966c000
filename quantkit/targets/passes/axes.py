"""A pass for a chip whose operators take only a few axes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.editing import (
    Editor,
    Replacement,
    is_op,
    operand,
    output_name,
    sole_reader,
)

IMAGE_AXES, MATMUL_AXES, TRANSPOSE_AXES = 4, 4, 5


def fewer_axes(editor: Editor) -> Iterator[str]:
    """Merge the axes that an operator treats alike, where it has too many."""
    writers = {
        "MatMul": _matmul,
        "Transpose": _transpose,
        **dict.fromkeys(("ArgMax", "ArgMin"), _best_index),
        **dict.fromkeys(
            ("GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization"), _by_channel
        ),
    }
    for node in editor.nodes(*writers):
        new, name = Replacement(editor, node), output_name(node)
        before, after = (new.tensor(value).sizes for value in (new.x, node.outputs[0]))
        merged = writers[node.op_type](new, before) if before and after else None
        if merged:
            # A Reshape that follows takes the merged tensor, so that the large rank is gone.
            reader = sole_reader(node.outputs[0])
            final = new.tensor(reader.outputs[0]).sizes if reader else None
            if reader and final and is_op(reader, "Reshape"):
                reader.replace_input_with(0, merged)
                reader.replace_input_with(1, new.value(final))
            else:
                new.finish(new.op("Reshape", merged, after))
            yield name


def _reshaped(new: Replacement, x: ir.Value, sizes: Sequence[int]) -> ir.Value:
    source = x.producer()
    return new.op(
        "Reshape", operand(source, 0) if source and is_op(source, "Reshape") else x, sizes
    )


def _matmul(new: Replacement, sizes: Sequence[int]) -> ir.Value | None:
    other = operand(new.node, 1)
    other_sizes = new.tensor(other).sizes or ()
    if len(sizes) <= MATMUL_AXES or not (len(other_sizes) == 2 or other_sizes[:-2] == sizes[:-2]):
        return None
    if len(other_sizes) > 2:
        other = _reshaped(new, other, [-1, *other_sizes[-2:]])
    return new.again(_reshaped(new, new.x, [-1, *sizes[-2:]]), other)


def _transpose(new: Replacement, sizes: Sequence[int]) -> ir.Value | None:
    """Axes of size 1 are dropped, and neighbours that stay neighbours become one."""
    if len(sizes) <= TRANSPOSE_AXES:
        return None
    if math.prod(sizes) == 1:
        return new.x
    order = [axis for axis in new.attribute("perm", range(len(sizes))[::-1]) if sizes[axis] > 1]
    places = np.argsort(np.argsort(order))
    firsts = np.array(order)[np.diff(places, prepend=-2) != 1]
    merged = np.multiply.reduceat(sizes, np.sort(firsts))
    perm = np.argsort(np.argsort(firsts)).tolist()
    return new.again(_reshaped(new, new.x, merged.tolist()), perm=perm)


def _by_channel(new: Replacement, sizes: Sequence[int]) -> ir.Value | None:
    if len(sizes) <= IMAGE_AXES:
        return None
    return new.again(_reshaped(new, new.x, [*sizes[:3], -1]), *new.node.inputs[1:])


def _best_index(new: Replacement, sizes: Sequence[int]) -> ir.Value | None:
    """With the axes of an image, onnxruntime transposes the indices, which the HTP cannot."""
    if len(sizes) < IMAGE_AXES or new.attribute("select_last_index"):
        return None
    axis = new.attribute("axis", 0) % len(sizes)
    columns = _reshaped(new, new.x, [math.prod(sizes[:axis]), sizes[axis], -1])
    return new.again(columns, axis=1, keepdims=0)
