"""Passes for a chip that takes only a few axes, or works only along the last one."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.graph.editing import (
    Editor,
    Replacement,
    is_op,
    operand,
    output_name,
    sole_reader,
)
from quantkit.graph.passes.decompose import decompose_node
from quantkit.graph.passes.norm_spellings import SpelledNorm, find_spelled_norms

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


def einsums_as_matmuls(editor: Editor) -> Iterator[str]:
    """Replace each plain product of two tensors, such as 'bij,bjk->bik'."""
    for node in editor.nodes("Einsum"):
        new, name = Replacement(editor, node), output_name(node)
        terms, _, result = new.attribute("equation").replace(" ", "").partition("->")
        first, _, second = terms.partition(",")
        are_plain = all(t.isalpha() and len(set(t)) == len(t) for t in (first, second, result))
        if are_plain and set(first) ^ set(second) <= set(result):
            product = _product(new, first, second, result)
            if product:
                new.finish(product)
                yield name


def _product(new: Replacement, first: str, second: str, result: str) -> ir.Value | None:
    x, other = new.x, operand(new.node, 1)
    x_sizes, other_sizes = new.tensor(x).sizes, new.tensor(other).sizes
    if not (x_sizes and other_sizes):
        return None
    sizes = dict(zip(first + second, x_sizes + other_sizes, strict=True))
    if x_sizes != tuple(sizes[letter] for letter in first):  # The inputs broadcast.
        return None
    batch = [letter for letter in first if letter in second and letter in result]
    summed = [letter for letter in first if letter not in result]
    rows = [letter for letter in first if letter not in second]
    columns = [letter for letter in second if letter not in first]

    def grouped(value: ir.Value, term: str, *groups: list[str]) -> ir.Value:
        perm = [term.index(letter) for group in groups for letter in group]
        shape = [math.prod(sizes[letter] for letter in group) for group in groups]
        if value.const_value is not None:
            return new.value(value.const_value.numpy().transpose(perm).reshape(shape))
        return new.op("Reshape", new.op("Transpose", value, perm=perm), shape)

    x, other = (
        grouped(x, first, batch, rows, summed),
        grouped(other, second, batch, summed, columns),
    )
    letters = batch + rows + columns
    product = new.op("Reshape", new.op("MatMul", x, other), [sizes[letter] for letter in letters])
    return new.op("Transpose", product, perm=list(map(letters.index, result)))


def layer_norms_of_last_axis(editor: Editor) -> Iterator[str]:
    """Write a layer or RMS normalization of one axis as one operator, and spell out any other.

    In float16, the squares of a spelled-out one overflow for values over 255.
    """
    for node in editor.nodes("LayerNormalization"):
        new = Replacement(editor, node)
        is_last = new.attribute("axis", -1) in (-1, (new.tensor(new.x).rank or 0) - 1)
        if not is_last or len(node.outputs) > 1:
            yield decompose_node(new)
    for norm in find_spelled_norms(editor.network):
        yield from _as_one_operator(editor, norm)


def _as_one_operator(editor: Editor, norm: SpelledNorm) -> Iterator[str]:
    formula, deviation = norm.formula, norm.formula.deviation
    sizes, values = editor.network.tensors[norm.input].sizes, editor.values()
    op = "LayerNormalization" if deviation.is_centred else "RMSNormalization"
    offset_fits = deviation.is_centred or formula.offset is None
    is_usual = len(deviation.axes) == 1 and not (deviation.floor or deviation.margin)
    if not (sizes and is_usual and offset_fits and onnx.defs.has(op, editor.network.opset)):
        return
    [axis] = deviation.axes
    rows = [
        np.moveaxis(np.broadcast_to(parameter, sizes), axis, -1).reshape(-1, sizes[axis])
        for parameter in (formula.gain, 0 if formula.offset is None else formula.offset)
    ]
    last = values[norm.output].producer()
    if last and all((each == each[0]).all() for each in rows):
        new, order = Replacement(editor, last), list(range(len(sizes)))
        order[axis], order[-1] = order[-1], order[axis]

        def swapped(x: ir.Value) -> ir.Value:
            return x if order == sorted(order) else new.op("Transpose", x, perm=order)

        parameters = [each[0].astype(np.float32) for each in rows[: 1 + deviation.is_centred]]
        x, epsilon = swapped(values[norm.input]), float(deviation.epsilon)
        new.finish(swapped(new.op(op, x, *parameters, epsilon=epsilon)))
        yield norm.output
