"""Passes for the forms of Pad that a chip lacks, or computes wrongly."""

from collections.abc import Iterator

import numpy as np

from quantkit.graph.editing import Editor, Replacement, output_name
from quantkit.graph.older_opsets import END


def negative_pads_as_slices(editor: Editor) -> Iterator[str]:
    for node in editor.nodes("Pad"):
        new, name = Replacement(editor, node), output_name(node)
        pads = new.constant(1)
        if pads is None or pads.min(initial=0) >= 0 or new.input(3):
            continue
        before, after = np.minimum(pads, 0).reshape(2, -1)
        y = new.op("Slice", new.x, -before, np.where(after, after, END))
        new.finish(new.again(y, pads.clip(0), new.input(2)) if pads.max() > 0 else y)
        yield name


def pads_of_zeros(editor: Editor) -> Iterator[str]:
    """Write a Pad that has a value as one with zeros, and add the value to the borders."""
    for node in editor.nodes("Pad"):
        new, name = Replacement(editor, node), output_name(node)
        pads, value, shape = new.constant(1), new.constant(2), new.tensor(new.x).shape
        if pads is None or value is None or shape is None or new.input(3):
            continue
        widths = pads.reshape(2, -1).T
        sizes = [size if pair.any() else 1 for size, pair in zip(shape, widths, strict=True)]
        is_constant = new.attribute("mode", "constant") == "constant"
        if is_constant and value.any() and pads.min() >= 0 and None not in sizes:
            borders = np.pad(
                np.zeros(np.array(sizes), value.dtype), widths, constant_values=value.item()
            )
            new.finish(new.op("Add", new.again(new.x, pads), borders))
            yield name
