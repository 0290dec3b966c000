"""Passes for pools and convolutions whose windows are too large for Rockchip's NPUs."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np
import onnx_ir as ir

from quantkit.arrays import Array
from quantkit.graph.editing import Editor, Replacement, is_op, is_plain_layer, output_name
from quantkit.graph.older_opsets.sampling import pads_of

MAX_STRIDE = 7  # also the largest side of a pool
MAX_KERNEL = 15  # The toolkit splits a larger kernel into parts, and runs those in fp16.
MAX_DILATION = 31

LOCAL_POOLS = {"GlobalAveragePool": "AveragePool", "GlobalMaxPool": "MaxPool"}


def block_side(size: int) -> int:
    """Return the smallest factor that leaves a legal stride, or else the largest legal factor."""
    factors = [side for side in range(1, MAX_STRIDE + 1) if size % side == 0]
    return next((side for side in factors if size <= side * MAX_STRIDE), factors[-1])


def is_divisible(stride: int) -> bool:
    """Return whether the stride is a product of legal ones."""
    block = block_side(stride)
    return stride <= MAX_STRIDE or (block > 1 and is_divisible(stride // block))


def pools_in_steps(editor: Editor) -> Iterator[str]:
    """Write a global pool, or one whose windows lie side by side, as several small pools."""
    for node in editor.nodes(*LOCAL_POOLS, *LOCAL_POOLS.values()):
        new, name = Replacement(editor, node), output_name(node)
        sizes = _spatial_sizes(new)
        if sizes is None or not _tiles_the_image(new, sizes):
            continue
        kernel, x = np.array(new.attribute("kernel_shape", sizes)), new.x
        is_whole = kernel == sizes
        while kernel.max() > MAX_STRIDE:
            block = np.array([block_side(side) for side in kernel])
            # A prime size has no factor. It is padded, if one window takes the whole axis.
            is_prime = is_whole & (block == 1)
            block[is_prime] = np.minimum(np.ceil(kernel[is_prime] / MAX_STRIDE), MAX_STRIDE)
            if block.max() == 1:
                break
            x, kernel = _pool_blocks(new, x, kernel, block), -(-kernel // block)
        if x is not new.x:
            sides = None if is_op(node, *LOCAL_POOLS) else kernel.tolist()
            new.finish(new.again(x, kernel_shape=sides, strides=sides))
            yield name


def _spatial_sizes(new: Replacement) -> Array | None:
    """Return the one or two spatial sizes of a float input, if they are known."""
    tensor = new.tensor(new.x)
    if tensor.sizes is None or tensor.rank not in (3, 4) or tensor.dtype != np.float32:
        return None
    return np.array(tensor.sizes[2:])


def _tiles_the_image(new: Replacement, sizes: Array) -> bool:
    if is_op(new.node, *LOCAL_POOLS):
        return True
    kernel = np.array(new.attribute("kernel_shape"))
    is_padded = pads_of(new).any() or new.attribute("auto_pad", "").startswith("SAME")
    overhangs = new.attribute("ceil_mode") and (sizes % kernel).any()
    is_dilated = np.max(new.attribute("dilations", 1)) > 1
    if is_padded or overhangs or is_dilated or len(new.node.outputs) > 1:
        return False
    return bool(((kernel == new.attribute("strides", 1)) | (kernel == sizes)).all())


def _pool_blocks(new: Replacement, x: ir.Value, kernel: Array, block: Array) -> ir.Value:
    """Pool the blocks into which the kernel is cut. The last block of an axis may be padded."""
    op, padding = LOCAL_POOLS.get(new.node.op_type, new.node.op_type), -kernel % block
    pads = np.hstack([0 * padding, padding]).tolist()
    window = {"kernel_shape": block.tolist(), "strides": block.tolist(), "pads": pads}
    if op == "AveragePool" and padding.any():  # Larger weights make up for the zeros.
        return _mean_as_conv(new, x, np.prod((kernel + padding) / kernel), **window)
    return new.op(op, x, **window)


def average_pools_as_convs(editor: Editor) -> Iterator[str]:
    """Write an AveragePool whose kernel or stride is too large as a depthwise Conv.

    It follows `average_pools_with_pads`, after which every pool divides by its whole window.
    """
    for node in editor.nodes("AveragePool"):
        new, name = Replacement(editor, node), output_name(node)
        limits = {"kernel_shape": MAX_KERNEL, "strides": MAX_STRIDE}
        fits = all(np.max(new.attribute(key, 1)) <= limit for key, limit in limits.items())
        has_legal_steps = all(map(is_divisible, new.attribute("strides", [])))
        if not fits and has_legal_steps and _spatial_sizes(new) is not None:
            window = {key: new.attribute(key) for key in (*limits, "pads", "auto_pad", "dilations")}
            new.finish(_mean_as_conv(new, new.x, 1, **window))
            yield name


def _mean_as_conv(new: Replacement, x: ir.Value, factor: float, **window: list[int]) -> ir.Value:
    channels, kernel = (new.tensor(new.x).sizes or ())[1], window["kernel_shape"]
    weight = np.full((channels, 1, *kernel), factor / math.prod(kernel), np.float32)
    return new.op("Conv", x, weight, group=channels, **window)


def small_dilations(editor: Editor) -> Iterator[str]:
    """Put zeros between the taps of a Conv whose dilation is too large, and divide the dilation."""
    for node in editor.nodes("Conv"):
        new = Replacement(editor, node)
        dilations, weight = np.array(new.attribute("dilations", [1])), new.constant(1)
        if dilations.max() <= MAX_DILATION or weight is None or not is_plain_layer(node):
            continue
        gaps = np.array([_smallest_gap(dilation) for dilation in dilations])
        kernel = (np.array(weight.shape[2:]) - 1) * gaps + 1
        if kernel.max() > MAX_KERNEL:
            continue
        spread = np.zeros((*weight.shape[:2], *kernel))
        spread[tuple(slice(None, None, gap) for gap in (1, 1, *gaps))] = weight
        editor.set_constant(node, 1, spread)
        node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", kernel.tolist())
        node.attributes["dilations"] = ir.AttrInt64s("dilations", (dilations // gaps).tolist())
        yield output_name(node)


def _smallest_gap(dilation: int) -> int:
    return next(gap for gap in count(math.ceil(dilation / MAX_DILATION)) if dilation % gap == 0)
