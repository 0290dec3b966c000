"""Operators that select, rearrange or resize values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.converters.layers import weighted_mean
from quantkit.backends.tflite.converters.node_call import (
    Converter,
    Geometry,
    NodeCall,
    Unwritable,
    fixed_shape,
)
from quantkit.backends.tflite.platforms import HALF_PIXELS
from quantkit.backends.tflite.tensors import (
    FLOAT,
    INDEX,
    bilinear_drift,
    constant,
    reshaped,
)
from quantkit.backends.tflite.values import (
    NHWC,
    SIGNATURE_KEY,
    Value,
    concatenated,
    gathered,
    inverse,
    mirrored,
    padded,
    pick,
    sliced,
    taken,
)
from quantkit.graph.operators.table import ChannelRule, operators_with

MOST_NUMBERED = 2**24  # float32 holds the integers up to this one
# The ways in which TFLite can place the samples of a Resize.
PLACEMENTS: list[dict[str, bool]] = [{}, {"halfPixelCenters": True}, {"alignCorners": True}]
TOLERANCE = 1e-3  # of a pixel


def _reshape(call: NodeCall) -> Value:
    """In a model from a .tflite file, a new axis of size 1 stays where it is: it may still grow."""
    y = call.moved().reshape(call.shape)
    may_be_image = y.rank == len(NHWC) and y.is_stored_like(NHWC)
    is_plain = y.is_stored_like(range(y.rank)) and not may_be_image
    if is_plain and SIGNATURE_KEY in call.network.metadata:
        return Value.plain(y.stored_as(range(y.rank)))
    return y


def _transpose(call: NodeCall) -> Value:
    x = call.moved()
    return x.transpose(call.attributes.get("perm", range(x.rank)[::-1]))


def _concat(call: NodeCall) -> Value:
    names = [name for name in call.node.inputs if call.network.tensors[name].size]
    parts = [call.read(name).to(call.format) for name in names]
    return concatenated(parts, call.attributes["axis"])


def _split(call: NodeCall) -> list[Value]:
    x, axis = call.moved(), call.attributes.get("axis", 0)
    sizes = (fixed_shape(call.network, name)[axis] for name in call.node.outputs)
    return [sliced(x, {axis: slice(*ends)}) for ends in pairwise(accumulate(sizes, initial=0))]


def _slice(call: NodeCall) -> Value:
    starts, ends = call.constant(1).tolist(), call.constant(2).tolist()
    axes, steps = call.constant(3, range(len(starts))), call.constant(4, [1] * len(starts))
    x = call.moved()
    # Python takes nothing backwards from before the first element. ONNX starts at that element.
    starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return sliced(x, dict(zip(axes, map(slice, starts, ends, steps), strict=True)))


def _pad(call: NodeCall) -> Value:
    x, mode = call.moved(), call.attributes.get("mode", "constant")
    pads = np.zeros((2, x.rank), int)
    pads[:, call.constant(3, range(x.rank))] = call.constant(1).reshape(2, -1)
    if mode == "constant":
        fill = call.constant(2, 0).item()
        return padded(x.to(call.format) if fill else x, list(pads[0]), list(pads[1]), fill)
    x, pads = padded(x, *pads.clip(None, 0).tolist()), pads.clip(0)
    if mode == "reflect" or (mode == "edge" and pads.max() <= 1):
        return mirrored(x, pads.T, "REFLECT" if mode == "reflect" else "SYMMETRIC")
    for axis, amounts in enumerate(pads.T):
        x = taken(x, axis, np.pad(np.arange(x.shape[axis]), amounts, mode))
    return x


def _tile(call: NodeCall) -> Value:
    """Write a Tile or an Expand."""
    x = call.moved()
    x = x.reshape((1,) * (len(call.shape) - x.rank) + x.shape)
    repeats = [whole // size for whole, size in zip(call.shape, x.shape, strict=True)]
    if call.has("TILE") and max(repeats, default=1) > 1:
        return x.apply("TILE", constant(pick(repeats, x.layout)), shape=call.shape)
    for axis, size in enumerate(x.shape):
        x = taken(x, axis, np.arange(call.shape[axis]) % size)
    return x


def _depth_to_space(call: NodeCall) -> Value:
    x, block = call.moved(), call.attributes["blocksize"]
    batch, channels, height, width = (*call.shape[:2], *x.shape[2:])
    if call.attributes.get("mode") == "CRD":
        blocks = x.reshape((batch, channels, block, block, height, width))
        return blocks.transpose((0, 1, 4, 2, 5, 3)).reshape(call.shape)
    if call.has("DEPTH_TO_SPACE"):
        image = Value(x.stored_as(NHWC), NHWC)
        return image.apply("DEPTH_TO_SPACE", shape=call.shape, blockSize=block)
    blocks = x.reshape((batch, block, block, channels, height, width))
    return blocks.transpose((0, 3, 4, 1, 5, 2)).reshape(call.shape)


def _space_to_depth(call: NodeCall) -> Value:
    x, block = call.moved(), call.attributes["blocksize"]
    if call.has("SPACE_TO_DEPTH"):
        image = Value(x.stored_as(NHWC), NHWC)
        return image.apply("SPACE_TO_DEPTH", shape=call.shape, blockSize=block)
    blocks = x.reshape((*x.shape[:2], call.shape[2], block, call.shape[3], block))
    return blocks.transpose((0, 3, 5, 1, 2, 4)).reshape(call.shape)


def _gather(call: NodeCall) -> Value:
    x = call.moved()
    axis = call.attributes.get("axis", 0) % x.rank
    if call.is_constant(1):
        return taken(x, axis, call.constant(1).ravel() % x.shape[axis]).reshape(call.shape)
    indices = _from_the_start(call, x.shape[axis])
    flat = indices.reshape([indices.tensor.size]).tensor
    return gathered(x, axis, flat).reshape(call.shape)


def _gather_elements(call: NodeCall) -> Value:
    if call.is_constant(1):
        return _any_move(call)
    x, axis = call.moved(), call.attributes.get("axis", 0)
    places = np.indices(call.shape)
    places[axis] = 0
    step = int(np.prod(x.shape[axis % x.rank + 1 :]))
    starts = np.ravel_multi_index(tuple(places), x.shape)
    offsets = _from_the_start(call, x.shape[axis]) * step + starts
    return _at_indices(x.reshape([x.tensor.size]), offsets)


def _from_the_start(call: NodeCall, size: int) -> Value:
    """ONNX counts a negative index from the end. TFLite fails, or reads outside the tensor."""
    indices = call.input(1)
    source = indices.tensor.source
    if source and source.code == "TOPK_V2":
        return indices
    if "MINIMUM" in call.platform.missing:
        return _at_indices(Value.of(np.arange(2 * size) % size, INDEX), indices + size)
    return indices - indices.combine("MINIMUM", 0).combine("MAXIMUM", -1) * size


def _any_move(call: NodeCall, data: Sequence[int] = (0,)) -> Value:
    """Write a move with constant parameters as one GATHER, by running it on numbered elements.

    `data` are the inputs whose elements it moves.
    """
    values = {index: call.read(call.node.inputs[index]).to(call.format) for index in data}
    numbers, count = {}, 1
    for index, x in values.items():
        if count + x.tensor.size > MOST_NUMBERED:
            raise Unwritable(f"it reads more than {MOST_NUMBERED} elements")
        stored = np.arange(count, count + x.tensor.size).reshape(x.tensor.shape)
        numbers[index] = stored.transpose(inverse(x.layout))
        count += x.tensor.size
    parts = [Value.plain(reshaped(x.tensor, [x.tensor.size])) for x in values.values()]
    # Where the operator writes a zero, it reads the one that is put in front.
    flat = padded(concatenated(parts, 0), [1], [0])
    return _at_indices(flat, Value.of(call.probe(numbers), INDEX))


def _scatter(call: NodeCall) -> Value:
    """torch writes `y[..., :2] = z` as a ScatterND with constant indices."""
    if call.attributes.get("reduction", "none") != "none":
        raise Unwritable("TFLite has no scatter that combines values")
    return _any_move(call, (0, 2))


def _at_indices(flat: Value, indices: Value) -> Value:
    result = gathered(flat, 0, reshaped(indices.tensor, [indices.tensor.size])).tensor
    return Value(reshaped(result, indices.tensor.shape), indices.layout)


def _resize(call: NodeCall) -> Value:
    """ONNX has many ways to place the samples, so they are measured and not derived."""
    x, mode = call.moved(), call.attributes.get("mode", "nearest")
    if mode == "cubic" or call.attributes.get("antialias"):
        raise Unwritable("TFLite has no cubic or antialiased Resize")
    if call.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unwritable("TFLite's Resize cannot crop")
    sources, is_nearest = _sources(call), mode == "nearest"
    placement = _placement(x, sources, is_nearest)
    if placement == {"halfPixelCenters": True} and HALF_PIXELS in call.platform.missing:
        is_linear_image = call.encoding and x.rank == 4 and min(sources) > 1 and not is_nearest
        if is_linear_image and not np.remainder(call.shape, x.shape).any():
            return _repeated_and_blurred(call)
        if is_linear_image and not np.remainder(x.shape, call.shape).any():
            return _middles_of_blocks(call)
    elif placement is not None and is_nearest:
        return _resize_2d("RESIZE_NEAREST_NEIGHBOR", x, call.shape, placement)
    elif placement is not None:
        x = call.input()
        if x.tensor.dtype == np.int16 and bilinear_drift(x.shape, call.shape, placement):
            x = x.to(FLOAT)  # The drift would cost more than the 16 bits gain.
        return _resize_2d("RESIZE_BILINEAR", x, call.shape, placement)
    for axis, at in sources.items():
        x = taken(x, axis, at.astype(int)) if is_nearest else _interpolated(x.to(FLOAT), axis, at)
    return x


def _placement(x: Value, sources: dict[int, Array], is_nearest: bool) -> dict[str, bool] | None:
    """Return the options with which TFLite's Resize reads these positions, if there are any."""
    if not (0 < len(sources) <= 2 and x.rank in (3, 4)):
        return None
    for placement in PLACEMENTS:
        errors = (
            at - tflite_sources(x.shape[axis], len(at), placement, is_nearest)
            for axis, at in sources.items()
        )
        if all(np.abs(error).max() < TOLERANCE for error in errors):
            return placement
    return None


def _repeated_and_blurred(call: NodeCall) -> Value:
    """Enlarge at half pixels: repeat each pixel, and take the mean over one pixel's width."""
    factors = np.floor_divide(call.shape, call.input().shape)[2:]
    x = _resize_2d("RESIZE_NEAREST_NEIGHBOR", call.input(), call.shape, {})
    x = mirrored(x, np.repeat([0, 0, *factors // 2], 2).reshape(-1, 2), "SYMMETRIC")
    # An even width ends in the middle of a pixel, on both sides.
    rows, columns = (np.convolve(np.ones(n), np.ones(2 - n % 2)) for n in factors)
    return weighted_mean(x, np.outer(rows, columns), call.format)


def _middles_of_blocks(call: NodeCall) -> Value:
    """Reduce at half pixels: take the mean of the one or two pixels in the middle of each block."""
    x = call.input()
    block = np.floor_divide(x.shape, call.shape)[2:]
    rows, columns = (np.abs(np.arange(size) - (size - 1) / 2) < 1 for size in block)
    windows = Geometry.unpadded(list(block), x.shape[2:])
    windows = replace(windows, strides=block, coarse=np.array(call.shape[2:]))
    return weighted_mean(x, np.outer(rows, columns), call.format, windows)


def _sources(call: NodeCall) -> dict[int, Array]:
    """Return the input position that each output position reads, for the axes that change.

    They are the result of resizing a ramp.
    """
    shape, sources = call.moved().shape, {}
    for axis, ramp in enumerate(np.indices(shape, sparse=True)):
        resized = call.probe({0: np.broadcast_to(ramp, shape)})
        at = np.moveaxis(resized, axis, -1)[(0,) * (len(shape) - 1)]
        if len(at) != shape[axis] or np.abs(at - ramp.ravel()).max() >= TOLERANCE:
            sources[axis] = at.copy()
    return sources


def _interpolated(x: Value, axis: int, at: Array) -> Value:
    """Interpolate linearly along one axis, at any positions."""
    below = at.astype(int)
    first, second = (taken(x, axis, each.clip(0, x.shape[axis] - 1)) for each in (below, below + 1))
    fractions = Value.of((at - below).reshape(-1, *[1] * (x.rank - axis - 1)))
    return first + (second - first) * fractions


def tflite_sources(old: int, new: int, placement: dict[str, bool], is_nearest: bool) -> Array:
    aligned, shift = "alignCorners" in placement, 0.5 * ("halfPixelCenters" in placement)
    scale = np.float32((old - 1) / (new - 1) if aligned and new > 1 else old / new)
    positions = (np.arange(new, dtype=np.float32) + np.float32(shift)) * scale
    positions = np.floor(positions + 0.5 * aligned) if is_nearest else positions - shift
    return np.asarray(positions.clip(0, old - 1))


def _resize_2d(code: str, x: Value, shape: tuple[int, ...], placement: dict[str, Any]) -> Value:
    """Resize one or two axes, which TFLite needs between the first and the last of four."""
    x, wide = x.reshape((1,) * (4 - x.rank) + x.shape), (1,) * (4 - len(shape)) + shape
    changed = {axis for axis in range(4) if x.shape[axis] != wide[axis]}
    if not changed <= set(x.layout[1:3]):
        first, *middle, last = (axis for axis in x.layout if axis not in changed)
        layout = (first, *middle, *sorted(changed), last)
        x = Value(x.stored_as(layout), layout)
    sizes = constant([wide[axis] for axis in x.layout[1:3]])
    return x.apply(code, sizes, shape=wide, **placement).reshape(shape)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys((*operators_with(ChannelRule.RESHAPE), "Identity"), _reshape),
    **dict.fromkeys(("CenterCropPad", "GatherND", "ReverseSequence", "Trilu"), _any_move),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Expand": _tile,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Resize": _resize,
}
