"""A pass for a chip that has no Einsum."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from quantkit.graph.editing import (
    Editor,
    Replacement,
    operand,
    output_name,
)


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
