"""Write each layer normalization or RMS normalization in the spelling that `graph/norms.py` finds.

In any other spelling, its squares and products would be quantized, and lose most of the signal.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor
from quantkit.graph.norm_spellings import SpelledNorm, find_spelled_norms
from quantkit.graph.norms import find_norms
from quantkit.graph.replacement import Replacement
from quantkit.utils.arrays import Array


def canonicalize_norms(editor: Editor) -> Iterator[str]:
    canonical = {node for norm in find_norms(editor.network) for node in norm.nodes}
    for norm in find_spelled_norms(editor.network):
        if norm.core <= canonical or _is_l2_normalization(norm):
            continue
        values = ir.convenience.create_value_mapping(editor.model.graph)
        last = values[norm.output].producer()
        assert last is not None
        new = Replacement(editor, last)
        new.finish([_write(new, values[norm.input], norm)])
        yield norm.output


def _is_l2_normalization(norm: SpelledNorm) -> bool:
    """`x / ReduceL2(x)` runs in float as it is, and toolchains have an operator for it."""
    return {"ReduceL2", "Div"} <= {n.op for n in norm.core} <= {"ReduceL2", "Div", "Clip", "Expand"}


def _write(new: Replacement, x: ir.Value, norm: SpelledNorm) -> ir.Value:
    deviation, rank = norm.deviation, new.editor.network.tensors[norm.input].rank or 0
    axes = [axis - rank for axis in deviation.axes]
    if deviation.is_centred:
        x = new.op("Sub", x, new.along("ReduceMean", x, axes))
    variance = new.along("ReduceMean", new.op("Pow", x, _float32(2)), axes)
    divisor = new.op("Sqrt", new.op("Add", variance, _float32(deviation.epsilon)))
    for op, operand in (("Max", deviation.floor), ("Add", deviation.margin)):
        divisor = new.op(op, divisor, _float32(operand)) if operand else divisor
    y = new.op("Div", x, divisor)
    if norm.offset is not None or (norm.gain != 1).any():
        y = new.op("Mul", y, _float32(norm.gain))
    return y if norm.offset is None else new.op("Add", y, _float32(norm.offset))


def _float32(values: float | Array) -> Array:
    """Leading axes of size 1 are left out, so that a per-channel constant is a vector."""
    array = np.asarray(values, np.float32)
    while array.shape[:1] == (1,):
        array = array.reshape(array.shape[1:])
    return array
