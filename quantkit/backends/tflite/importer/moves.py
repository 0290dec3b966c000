"""Operators that select, rearrange or resize values, and those that compute shapes."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from quantkit.backends.tflite.converters.moves import tflite_sources
from quantkit.backends.tflite.importer.call import Call, Converter
from quantkit.backends.tflite.importer.contents import dtype_of
from quantkit.backends.tflite.importer.elementwise import cast
from quantkit.backends.tflite.importer.layers import NCHW
from quantkit.backends.tflite.importer.values import IMAGE_RANK, Value, concatenated, plain
from quantkit.backends.tflite.values import pick
from quantkit.errors import QuantkitError

LONGEST_SIDE = 2**20  # of a resized image
BEFORE_THE_START = np.iinfo(np.int64).min
REPEATING = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}


def _reshape(call: Call) -> Value:
    x, is_given = call.input(), call.has(1) and call.input(1).rank == 1
    shape = call.integers(1) if is_given else call.option("newShape") or []
    shape = [] if shape == [0] and not is_given else shape  # Old files write a scalar in this way.
    return x.reshape(_with_rest(shape, x.size // max(-math.prod(shape), 1)))


def _with_rest(sizes: Sequence[int], rest: int) -> list[int]:
    return [rest if size == -1 else size for size in sizes]


def _squeeze(call: Call) -> Value:
    x = call.input()
    axes = call.option("squeezeDims") or [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.reshape(np.delete(x.shape, axes).tolist())


def _with_new_axis(x: Value, axis: int) -> Value:
    axis = range(x.rank + 1)[axis]
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _transpose(call: Call) -> Value:
    x = call.input()
    permutation = pick(plain(x.rank), call.integers(1))
    if len(permutation) != x.rank:
        raise ValueError("another number of axes")
    return x.transpose(permutation)


def _concatenate(call: Call) -> Value:
    parts = call.inputs()
    return concatenated([part for part in parts if part.size] or parts, call.option("axis"))


def _pack(call: Call) -> Value:
    axis = call.option("axis")
    return concatenated([_with_new_axis(x, axis) for x in call.inputs()], axis)


def _parts(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if min(sizes) < 0 or sum(sizes) != x.shape[axis]:
        raise ValueError("parts of another size")
    parts = x.draft.ops("Split", [x.stored(), list(sizes)], len(sizes), axis=x.position(axis))
    return [Value.of(x.draft, part, x.layout) for part in parts]


def _split(call: Call) -> list[Value]:
    [axis], x, count = call.integers(0), call.input(1), len(call.operator.outputs)
    return _parts(x, axis, [x.shape[axis] // count] * count)


def _split_by_sizes(call: Call) -> list[Value]:
    x, sizes, [axis] = call.input(), call.integers(1), call.integers(2)
    return _parts(x, axis, _with_rest(sizes, x.shape[axis] - sum(sizes) - 1))


def _unpack(call: Call) -> list[Value]:
    x, axis = call.input(), call.option("axis")
    parts = _parts(x, axis, [1] * len(call.operator.outputs))
    return [part.reshape(np.delete(x.shape, axis).tolist()) for part in parts]


def _sliced(x: Value, slices: Mapping[int, slice]) -> Value:
    ranges = {axis: range(x.shape[axis])[part] for axis, part in slices.items()}
    ranges = {x.position(a): kept for a, kept in ranges.items() if kept != range(x.shape[a])}
    if not ranges:
        return x
    kept = [each or range(0) for each in ranges.values()]
    # A range that runs backwards may stop at -1, which ONNX would count from the end.
    stops = [each.stop if each.stop >= 0 else BEFORE_THE_START for each in kept]
    return x.apply("Slice", [r.start for r in kept], stops, list(ranges), [r.step for r in kept])


def _slice(call: Call) -> Value:
    parts = zip(call.integers(1), call.integers(2), strict=True)
    slices = (slice(start, None if size < 0 else start + size) for start, size in parts)
    return _sliced(call.input(), dict(enumerate(slices)))


def _strided_slice(call: Call) -> Value:
    """The masks spell an index as numpy has it, such as `x[..., 0, None, 2:]`."""
    x, starts, stops, steps = call.input(), *map(call.integers, (1, 2, 3))
    slices: dict[int, slice] = {}
    index: list[object] = []
    axis = 0
    for place, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        masks = ("ellipsis", "newAxis", "shrinkAxis", "begin", "end")
        flags = {mask for mask in masks if call.option(f"{mask}Mask") >> place & 1}
        if "ellipsis" in flags:
            index.append(...)
            later = range(place + 1, len(starts))
            axis = x.rank - sum(not call.option("newAxisMask") >> n & 1 for n in later)
        elif "newAxis" in flags:
            index.append(None)
        else:
            stop += start * call.option("offset")
            part = slice(
                None if "begin" in flags else start, None if "end" in flags else stop, step
            )
            is_one = "shrinkAxis" in flags
            index.append(0 if is_one else slice(None))
            slices[axis] = slice(part.start, (part.start or 0) + 1 or None) if is_one else part
            axis += 1
    y = _sliced(x, slices)
    return y.reshape(np.broadcast_to(0, y.shape)[tuple(index)].shape)  # type: ignore[arg-type]


def _pad(call: Call, mode: str = "constant") -> Value:
    x, pads = call.input(), np.reshape(call.integers(1), (-1, 2))
    fill = call.constant(2).reshape(()) if call.has(2) else None
    if len(pads) != x.rank:
        raise ValueError("another number of axes")
    return x.apply("Pad", pads[list(x.layout)].T.ravel(), fill, mode=mode) if pads.any() else x


def _mirror_pad(call: Call) -> Value:
    """ONNX has no mode that repeats the edge and then reflects."""
    if not call.option("mode"):
        return _pad(call, "reflect")
    x, pads = call.input(), np.reshape(call.integers(1), (-1, 2))
    if pads.max() <= 1:
        return _pad(call, "edge")
    for axis, (before, after) in enumerate(pads.tolist()):
        first = [_sliced(x, {axis: slice(before - 1, None, -1)})] if before else []
        last = [_sliced(x, {axis: slice(None, -after - 1, -1)})] if after else []
        x = concatenated([*first, x, *last], axis) if before or after else x
    return x


def _tile(call: Call) -> Value:
    x, repeats = call.input(), call.integers(1)
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    axis, *others = [axis for axis, count in enumerate(repeats) if count != 1] or [0]
    is_pixel = x.rank - IMAGE_RANK in (0, 1) and 2 <= axis < x.rank - 1 and x.shape[axis] == 1
    if others or not is_pixel or x.dtype.kind != "f":
        return x.apply("Tile", pick(repeats, x.layout))
    # Keras writes UpSampling in this way, for one axis after the other.
    sides = [*x.shape[1:axis], *x.shape[axis + 1 : -1]]
    image = x.reshape((x.shape[0], *[1, *sides][-2:], x.shape[-1]))
    factors = [1, 1, 1, 1]
    factors[2 if axis == x.rank - 2 else 1] = repeats[axis]
    return _repeated(image, factors).reshape(shape)


def _repeated(image: Value, factors: Sequence[int]) -> Value:
    """Repeat each pixel. Two such steps become one Resize."""
    draft, scales = image.draft, np.array(pick(factors, NCHW), np.float32)
    source = image.stored(NCHW)
    earlier = draft.producer.get(source)
    if earlier and earlier.attributes == REPEATING and earlier.input(2):
        source, scales = earlier.inputs[0], scales * draft.constants[earlier.inputs[2]]
    return Value.of(draft, draft.op("Resize", source, None, scales, **REPEATING), NCHW)


def _resized(call: Call, x: Value, sides: Sequence[int], mode: str) -> Value:
    shape = (x.shape[0], *sides, x.shape[3])
    factors = [new // old for new, old in zip(shape, x.shape, strict=True)]
    is_whole = not np.remainder(shape, x.shape).any()
    placement = "half_pixel" if call.option("halfPixelCenters") else "asymmetric"
    placement = "align_corners" if call.option("alignCorners") else placement
    if mode == "nearest" and is_whole and placement != "align_corners":
        return _repeated(x, factors)
    rounding = "floor" if placement == "asymmetric" else "round_prefer_ceil"
    return x.to(NCHW).apply(
        "Resize",
        None,
        *([np.array(pick(factors, NCHW), float)] if is_whole else [None, pick(shape, NCHW)]),
        mode=mode,
        coordinate_transformation_mode=placement,
        nearest_mode=rounding if mode == "nearest" else None,
    )


def _resize_nearest(call: Call) -> Value:
    """At the border of two pixels, onnxruntime may choose the other one. A ramp shows that."""
    x, sides = call.input(), call.integers(1)
    if max(*sides, *x.shape[1:3]) > LONGEST_SIDE:
        raise ValueError("an impossible size")
    placement = {name: True for name in ("alignCorners", "halfPixelCenters") if call.option(name)}
    gathered, agrees = x, True
    for axis, size in zip((1, 2), sides, strict=True):
        sources = tflite_sources(x.shape[axis], size, placement, is_nearest=True).astype(np.int64)
        ramp = call.value(np.arange(x.shape[axis], dtype=float).reshape(1, -1, 1, 1))
        found = call.draft.constants[_resized(call, ramp, [size, 1], "nearest").tensor]
        agrees = agrees and np.array_equal(found.ravel(), sources)
        gathered = _gathered(gathered, call.value(sources), axis)
    return _resized(call, x, sides, "nearest") if agrees else gathered


def _gathered(x: Value, indices: Value, axis: int) -> Value:
    axis = range(x.rank)[axis]
    if x.layout == plain(x.rank):
        return Value.of(x.draft, x.draft.op("Gather", x.plain(), indices.plain(), axis=axis))
    y = x.apply("Gather", indices.reshape([indices.size]).plain(), axis=x.position(axis))
    return y.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather(call: Call) -> Value:
    if call.option("batchDims"):
        raise QuantkitError("quantkit cannot read it with batch_dims.")
    return _gathered(call.input(), call.input(1), call.option("axis"))


def _gather_nd(call: Call) -> Value:
    indices = cast(call.input(1), np.dtype(np.int64))
    return Value.of(call.draft, call.draft.op("GatherND", call.input().plain(), indices.plain()))


def _expanded(x: Value, shape: Sequence[int]) -> Value:
    x = x.reshape((1,) * (len(shape) - x.rank) + x.shape)
    return x.apply("Expand", np.array(pick(shape, x.layout), np.int64))


def _zeros_like(call: Call) -> Value:
    return _expanded(call.value(np.zeros((), call.input().dtype)), call.input().shape)


def _shape(call: Call) -> Value:
    return call.value(np.array(call.input().shape, dtype_of(call.operator.outputs[0])))


def _range(call: Call) -> Value:
    return Value.of(call.draft, call.draft.op("Range", *map(call.constant, range(3))))


def _blocks(op: str, call: Call) -> Value:
    if call.option("blockSize") < 1:
        raise ValueError("an empty block")
    return call.input().to(NCHW).apply(op, blocksize=call.option("blockSize"))


CONVERTERS: dict[str, Converter] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda call: _with_new_axis(call.input(), *call.integers(1)),
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenate,
    "PACK": _pack,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "UNPACK": _unpack,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": lambda call: _sliced(call.input(), dict.fromkeys(call.integers(1), np.s_[::-1])),
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "TILE": _tile,
    "RESIZE_BILINEAR": lambda call: _resized(call, call.input(), call.integers(1), "linear"),
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "DEPTH_TO_SPACE": partial(_blocks, "DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_blocks, "SpaceToDepth"),
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "EMBEDDING_LOOKUP": lambda call: _gathered(call.input(1), call.input(), 0),
    "BROADCAST_TO": lambda call: _expanded(call.input(), call.integers(1)),
    "FILL": lambda call: _expanded(call.input(1), call.integers(0)),
    "ZEROS_LIKE": _zeros_like,
    "SHAPE": _shape,
    "RANGE": _range,
}
