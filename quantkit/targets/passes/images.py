"""Passes for the forms of Resize, of the pools and of a first convolution that a chip lacks."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.cut import run_node
from quantkit.graph.editing import (
    Editor,
    Replacement,
    constant,
    is_plain_layer,
    operand,
    output_name,
    sole_reader,
)
from quantkit.graph.older_opsets.sampling import (
    COORDINATES,
    as_matrices,
    ceil_mode_overhang,
    pads_of,
)
from quantkit.graph.operators.decompositions import MissingFeatureError

BLOCK = 2  # the stride of a stem
CHANNELS_AT_ONCE = 4
FEWEST_OUTPUTS = 16  # of a layer that gets the fast kernel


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
        before, after = new.tensor(new.x).sizes, new.tensor(node.outputs[0]).sizes
        is_whole = not (before and after) or not np.any(
            np.maximum(before, after) % np.minimum(before, after)
        )
        if new.attribute("mode") == "linear" and not is_whole:
            yield from spell_out_resize(new)


def shifted_resize_as_gathers(editor: Editor) -> Iterator[str]:
    """Replace each nearest Resize by whole factors that does not just repeat every pixel.

    Rockchip's compiler ignores the coordinates and the rounding of such a Resize.
    """
    for node in editor.nodes("Resize"):
        new, resize = Replacement(editor, node), editor.network.producer[output_name(node)]
        before, after = new.tensor(new.x).sizes, new.tensor(node.outputs[0]).sizes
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


def spell_out_resize(new: Replacement) -> Iterator[str]:
    """Replace the Resize by a MatMul or a Gather for each axis, unless its sizes are computed."""
    name = output_name(new.node)
    if new.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
        with suppress(MissingFeatureError):
            result = as_matrices(new, "this Resize")
            new.finish([new.op("Identity", result) if result is new.x else result])
            yield name


def pools_without_ceil_mode(editor: Editor) -> Iterator[str]:
    """Write a pool's `ceil_mode` as more padding at the end of each axis.

    An AveragePool that counts its pads does not count this padding, so one with both is left alone.
    """
    for node in editor.nodes("MaxPool", "AveragePool"):
        new = Replacement(editor, node)
        if not new.attribute("ceil_mode") or new.tensor(new.x).sizes is None:
            continue
        pads, overhang = pads_of(new), ceil_mode_overhang(new)
        if overhang.any() and not new.attribute("auto_pad", "").startswith("SAME"):
            if new.attribute("count_include_pad") and pads.any():
                continue
            node.attributes.pop("count_include_pad", None)
            node.attributes.pop("auto_pad", None)
            node.attributes["pads"] = ir.AttrInt64s("pads", (pads + overhang).ravel().tolist())
        del node.attributes["ceil_mode"]
        yield output_name(node)


def average_pools_with_pads(editor: Editor) -> Iterator[str]:
    """Let each AveragePool divide by its whole window, and correct the borders with a Mul.

    What `ceil_mode` adds to the last windows becomes padding too.
    """
    for node in editor.nodes("AveragePool"):
        new, name = Replacement(editor, node), output_name(node)
        sizes = new.tensor(new.x).sizes
        if sizes is None:
            continue
        whole: dict[str, Any] = {"count_include_pad": 1}
        if new.attribute("ceil_mode") and not new.attribute("auto_pad", "").startswith("SAME"):
            pads = (pads_of(new) + ceil_mode_overhang(new)).ravel().tolist()
            whole |= {"pads": pads, "ceil_mode": 0, "auto_pad": "NOTSET"}
        network = replace(editor.network, constants={"x": np.ones((1, 1, *sizes[2:]), np.float32)})
        wanted, given = (
            run_node(network, network.producer[name].changed(["x"], ["y"], **changes), {})["y"]
            for changes in (dict[str, Any](), whole)
        )
        if not np.allclose(wanted, given):
            new.finish([new.op("Mul", new.again(new.x, **whole), wanted / given)])
            yield name


def space_to_depth_stem(editor: Editor) -> Iterator[str]:
    """Write a first convolution of stride 2 as a SpaceToDepth and a convolution of stride 1.

    An image's 3 channels become 12. Integer kernels read four channels at once, so with 3 they fall
    back to a slower method. A kernel of odd size gets a row and a column of zeros.
    """
    for conv in editor.nodes("Conv"):
        if not _is_slow_stem(editor, conv):
            continue
        image, weight = operand(conv, 0), constant(conv, 1)
        assert weight is not None
        pads = np.reshape(conv.attributes.get_ints("pads", [0] * 4), (2, 2))
        # Zeros around the kernel make it start and end at the edge of a block.
        before = pads[0] % BLOCK
        after = (before + weight.shape[2:]) % BLOCK
        weight = np.pad(weight, [(0, 0), (0, 0), *zip(before, after, strict=True)])
        outputs, inputs, height, width = weight.shape
        kernel = [height // BLOCK, width // BLOCK]
        blocks = weight.reshape(outputs, inputs, kernel[0], BLOCK, kernel[1], BLOCK)
        weight = blocks.transpose(0, 3, 5, 1, 2, 4).reshape(outputs, -1, *kernel)
        editor.set_constant(conv, 1, weight)
        pads = (pads + np.array([before, after])) // BLOCK
        changed = {"strides": [1, 1], "kernel_shape": kernel, "pads": pads.ravel().tolist()}
        for name, value in changed.items():
            conv.attributes[name] = ir.AttrInt64s(name, value)
        moved = editor.before(conv).op(
            "SpaceToDepth", image, output=f"{image.name}_blocks", blocksize=BLOCK
        )
        conv.replace_input_with(0, moved)
        yield output_name(conv)


def _is_slow_stem(editor: Editor, conv: ir.Node) -> bool:
    image, weight, attributes = operand(conv, 0), constant(conv, 1), conv.attributes
    sides = (editor.tensor(image).shape or ())[2:]
    return (
        weight is not None
        and is_plain_layer(conv)
        and image.is_graph_input()
        and sole_reader(image) is conv
        and list(attributes.get_ints("strides", [])) == [BLOCK, BLOCK]
        and set(attributes.get_ints("dilations", [1])) == {1}
        and attributes.get_int("group", 1) == 1
        and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        and weight.shape[1] < CHANNELS_AT_ONCE
        and weight.shape[0] >= FEWEST_OUTPUTS
        and len(sides) == 2
        and all(side and side % BLOCK == 0 for side in sides)
    )
