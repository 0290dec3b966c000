"""A pass that makes a first convolution faster on a CPU."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.editing import (
    Editor,
    constant,
    is_plain_layer,
    operand,
    output_name,
    sole_reader,
)
from quantkit.graph.operators.windows import taps_by_blocks

BLOCK = 2  # the stride of a stem
CHANNELS_AT_ONCE = 4
FEWEST_OUTPUTS = 16  # of a layer that gets the fast kernel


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
        blocks = taps_by_blocks(weight, np.array([BLOCK, BLOCK]), 0)
        kernel = list(blocks.shape[-2:])
        # SpaceToDepth puts the place in a block before the channel.
        editor.set_constant(conv, 1, np.moveaxis(blocks, 1, 3).reshape(len(weight), -1, *kernel))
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
