"""Passes for the forms of Resize that a chip lacks, or computes wrongly."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from quantkit.graph.cut import run_node
from quantkit.graph.editing import (
    Editor,
    Replacement,
    output_name,
)
from quantkit.graph.older_opsets.sampling import (
    COORDINATES,
    SCALES,
    as_matrices,
)
from quantkit.graph.operators.decompositions import MissingFeatureError

HALF_PIXEL = ("half_pixel", "pytorch_half_pixel")


def cubic_resize_as_matmuls(editor: Editor) -> Iterator[str]:
    for node in editor.nodes("Resize"):
        if node.attributes.get_string("mode") == "cubic":
            yield from spell_out_resize(Replacement(editor, node))


def aligned_resize_as_matmuls(editor: Editor) -> Iterator[str]:
    """Replace each linear Resize that aligns its corners or its centre."""
    for node in editor.nodes("Resize"):
        new = Replacement(editor, node)
        is_aligned = new.attribute(COORDINATES) in ("align_corners", "half_pixel_symmetric")
        if is_aligned and new.attribute("mode") == "linear":
            yield from spell_out_resize(new)


def fractional_resize_as_matmuls(editor: Editor) -> Iterator[str]:
    """Replace each linear Resize that neither multiplies nor divides a size by a whole number."""
    for node in editor.nodes("Resize"):
        new = Replacement(editor, node)
        before, after = _sizes(new)
        is_whole = not (before and after) or not np.any(
            np.maximum(before, after) % np.minimum(before, after)
        )
        if new.attribute("mode") == "linear" and not is_whole:
            yield from spell_out_resize(new)


def half_pixel_resizes_as_matmuls(editor: Editor) -> Iterator[str]:
    """Replace each linear Resize at half pixels, unless it scales an image by whole factors."""
    for node in editor.nodes("Resize"):
        new = Replacement(editor, node)
        before, after = _sizes(new)
        is_at_half_pixels = "half_pixel" in new.attribute(COORDINATES, "half_pixel")
        if not (new.attribute("mode") == "linear" and is_at_half_pixels and before and after):
            continue
        has_rest = np.remainder(after, before).any() and np.remainder(before, after).any()
        if has_rest or not _is_plain(new):
            yield from spell_out_resize(new)


def shifted_resize_as_gathers(editor: Editor) -> Iterator[str]:
    """Replace each nearest Resize by whole factors that does not just repeat every pixel.

    Rockchip's compiler ignores the coordinates and the rounding of such a Resize.
    """
    for node in editor.nodes("Resize"):
        new, resize = Replacement(editor, node), editor.network.producer[output_name(node)]
        before, after = _sizes(new)
        is_fixed = all(name in editor.network.constants for name in filter(None, resize.inputs[1:]))
        if not (before and after and is_fixed) or new.attribute("mode", "nearest") != "nearest":
            continue
        if np.mod(after, before).any():
            continue
        pixels = np.arange(math.prod(before)).reshape(before).astype(new.tensor(new.x).dtype)
        resized = run_node(editor.network, resize, {resize.inputs[0]: pixels})[resize.output]
        repeated = np.kron(pixels, np.ones(np.floor_divide(after, before), pixels.dtype))
        if not np.array_equal(resized, repeated):
            yield from spell_out_resize(new)


def plain_resizes(editor: Editor) -> Iterator[str]:
    """Write each Resize that is not a usual one of an image with Gathers or MatMuls."""
    for node in editor.nodes("Resize"):
        new = Replacement(editor, node)
        if not _is_plain(new):
            yield from spell_out_resize(new)


def _is_plain(new: Replacement) -> bool:
    """Runtimes take the factor from the sizes, and have one or two ways to round a position."""
    before, after = _sizes(new)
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


def _sizes(new: Replacement) -> list[tuple[int, ...] | None]:
    """Return the sizes before and after the Resize, where they are fixed."""
    return [new.tensor(value).sizes for value in (new.x, new.node.outputs[0])]


def spell_out_resize(new: Replacement) -> Iterator[str]:
    """Replace the Resize by a MatMul or a Gather for each axis, unless its sizes are computed."""
    name = output_name(new.node)
    if new.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
        with suppress(MissingFeatureError):
            result = as_matrices(new, "this Resize")
            new.finish([new.op("Identity", result) if result is new.x else result])
            yield name
