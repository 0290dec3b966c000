"""Passes for the forms of Resize, Pad and the pools that a runtime lacks, or computes wrongly."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from quantkit.graph.editing import Editor, Replacement, output_name
from quantkit.graph.older_opsets.sampling import COORDINATES, SCALES, pads_of
from quantkit.graph.operators.decompositions import MissingFeatureError
from quantkit.graph.passes.opset import RULES, with_constants_folded
from quantkit.targets.passes.images import spell_out_resize

LAST_PLAIN_OPSET = 17  # Later ones added axes, antialiasing, wrapping and dilations.
OLDER_OPS = ("AveragePool", "Pad", "Resize")
HALF_PIXEL = ("half_pixel", "pytorch_half_pixel")


def older_forms(editor: Editor) -> Iterator[str]:
    """Avoid what the newer opsets added to AveragePool, Pad and Resize."""
    draft = Editor(editor.network)
    while changed := [name for node in draft.nodes(*OLDER_OPS) for name in _as_older(draft, node)]:
        yield from changed
        draft = with_constants_folded(draft)
    editor.model = draft.model


def _as_older(editor: Editor, node: ir.Node) -> Iterator[str]:
    new, name = Replacement(editor, node), output_name(node)
    for rule in RULES:
        if node.op_type in rule.ops and rule.since > LAST_PLAIN_OPSET:
            with suppress(MissingFeatureError):
                if results := rule.write(new):
                    new.finish(results)
                    yield name
                    return


def plain_resizes(editor: Editor) -> Iterator[str]:
    """Write each Resize that is not a usual one of an image with Gathers or MatMuls."""
    for node in editor.nodes("Resize"):
        new = Replacement(editor, node)
        if not _is_plain(new):
            yield from spell_out_resize(new)


def _is_plain(new: Replacement) -> bool:
    """Runtimes take the factor from the sizes, and have one or two ways to round a position."""
    before, after = (new.tensor(value).sizes for value in (new.x, new.node.outputs[0]))
    if not (before and after and len(before) == 4 and before[:2] == after[:2]):
        return False
    factors, scales = np.divide(after, before), new.constant(SCALES)
    if scales is not None and scales.size and not np.allclose(scales, factors):
        return False
    mode, coordinates = new.attribute("mode", "nearest"), new.attribute(COORDINATES, "half_pixel")
    if mode != "nearest":
        return bool(mode == "linear")
    rounding = new.attribute("nearest_mode", "round_prefer_floor")
    if coordinates in HALF_PIXEL:  # With a whole factor, it repeats each pixel.
        return rounding.startswith("round") and not (factors % 1).any()
    return bool(coordinates == "asymmetric" and rounding == "floor")


def half_pixel_resizes_as_matmuls(editor: Editor) -> Iterator[str]:
    """Replace each linear Resize at half pixels, unless it scales an image by whole factors."""
    for node in editor.nodes("Resize"):
        new = Replacement(editor, node)
        before, after = (new.tensor(value).sizes for value in (new.x, node.outputs[0]))
        is_at_half_pixels = "half_pixel" in new.attribute(COORDINATES, "half_pixel")
        if not (new.attribute("mode") == "linear" and is_at_half_pixels and before and after):
            continue
        has_rest = np.remainder(after, before).any() and np.remainder(before, after).any()
        if has_rest or not _is_plain(new):
            yield from spell_out_resize(new)


def average_pools_without_pads(editor: Editor) -> Iterator[str]:
    """Take the padding that an AveragePool counts out of it, and into a Pad."""
    for node in editor.nodes("AveragePool"):
        new, name = Replacement(editor, node), output_name(node)
        if new.attribute("count_include_pad") and pads_of(new).any():
            padded: ir.Value = new.op("Pad", new.x, np.pad(pads_of(new), ((0, 0), (2, 0))).ravel())
            new.finish(new.again(padded, pads=None))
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
