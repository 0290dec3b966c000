"""ncnn's layers that rearrange, pool or resample values."""

from itertools import pairwise, permutations

from quantkit.backends.ncnn.layers.converter import REST, Converter, LayerContext
from quantkit.errors import QuantkitError

END = 2**31 - 1
REDUCTIONS = {0: "ReduceSum", 3: "ReduceMean", 4: "ReduceMax", 5: "ReduceMin"}


def _pooling(at: LayerContext, x: str) -> str:
    layer, graph = at.layer, at.graph
    kind = {0: "Max", 1: "Average"}[layer.whole(0)]
    kernel = [layer.whole(11, layer.whole(1)), layer.whole(1)]
    strides = [layer.whole(12, layer.whole(2, 1)), layer.whole(2, 1)]
    left, mode, counts_pads = layer.whole(3), layer.whole(5), layer.whole(6)
    top = layer.whole(13, left)
    pads = [top, left, layer.whole(15, top), layer.whole(14, left)]
    if layer.whole(4):
        return graph.op("Flatten", graph.op(f"Global{kind}Pool", x))
    if layer.whole(7):
        cells = [layer.whole(18, layer.whole(8)), layer.whole(8)]
        if cells == [1, 1]:
            return graph.op(f"Global{kind}Pool", x)
        kernel = strides = [graph.size(x, 2 + i) // cells[i] for i in range(2)]
        if any(graph.size(x, 2 + i) % cells[i] for i in range(2)):
            raise QuantkitError("quantkit reads adaptive pooling only into equal cells.")
    if min(*kernel, *strides) < 1:
        raise QuantkitError(f"its kernel is {kernel}, and its strides are {strides}.")
    window: dict[str, object] = {"pads": pads}
    if mode == 0 and None in graph.shape(x):
        window["ceil_mode"] = 1
    elif mode == 0:  # The far sides are padded until the last window is whole.
        for i in range(2):
            pads[2 + i] += -(graph.size(x, 2 + i) + pads[i] + pads[2 + i] - kernel[i]) % strides[i]
    elif mode != 1:
        window, counts_pads = {"auto_pad": {2: "SAME_UPPER", 3: "SAME_LOWER"}[mode]}, 1
    if kind == "Average":
        window["count_include_pad"] = counts_pads
    return graph.op(
        f"{kind}Pool", x, node=layer.name, kernel_shape=kernel, strides=strides, **window
    )


def _concat(at: LayerContext, *blobs: str) -> str:
    return at.graph.op("Concat", *blobs, axis=at.axis(blobs[0], at.layer.whole(0)))


def _slice(at: LayerContext, x: str) -> list[str]:
    axis, tops = at.axis(x, at.layer.whole(1)), at.layer.tops
    total, sizes = at.graph.size(x, axis), at.layer.wholes(0)
    if places := [place + total * (place < 0) for place in at.layer.wholes(2)]:
        sizes = [end - start for start, end in pairwise([0, *places, total])]
    for i, size in enumerate(sizes):
        sizes[i] = (total - sum(sizes[:i])) // (len(tops) - i) if size == REST else size
    if len(sizes) != len(tops) or min(sizes) < 1 or sum(sizes) != total:
        raise QuantkitError(f"its slices {sizes} do not divide {total} among {len(tops)} blobs.")
    return at.graph.ops("Split", [x, sizes], tops, at.layer.name, axis=axis)


def _crop(at: LayerContext, x: str, reference: str = "") -> str:
    layer, rank = at.layer, at.rank(x)
    if (starts := layer.wholes(9)) and (ends := layer.wholes(10)):
        axes = [at.axis(x, own) for own in layer.wholes(11) or range(len(starts))]
        starts = [0 if start == REST else start for start in starts]
        ends = [END if end in (REST, 0) else end for end in ends]
        return at.graph.op("Slice", x, starts, ends, axes)
    # For the width, the height and the channels: the offset, the size, and the far offset.
    keys = {rank - 1: (0, 3, 6), rank - 2: (1, 4, 7), rank - 3: (2, 5, 8)}
    axes, starts, ends = [axis for axis in keys if axis > 0], [], []
    for axis in axes:
        start, size, margin = map(layer.whole, keys[axis])
        if reference and (axis > 1 or at.rank(reference) == rank):
            size = at.graph.size(reference, axis - rank)
        end = at.graph.size(x, axis) - margin if margin else END
        starts, ends = [*starts, start], [*ends, min(start + size, end) if size > 0 else end]
    return at.graph.op("Slice", x, starts, ends, axes)


def _shuffle_channel(at: LayerContext, x: str) -> str:
    graph, groups, channels = at.graph, at.layer.whole(0, 1), at.graph.size(x, 1)
    if groups < 1 or channels % groups:
        raise QuantkitError(f"its {channels} channels do not fall into {groups} groups.")
    split = [channels // groups, groups] if at.layer.whole(1) else [groups, channels // groups]
    turned = graph.op("Transpose", graph.op("Reshape", x, [1, *split, -1]), perm=[0, 2, 1, 3])
    shape = graph.shape(x)
    return graph.op(
        "Reshape",
        turned,
        graph.op("Shape", x) if None in shape else list(map(int, filter(None, shape))),
    )


def _interp(at: LayerContext, x: str, reference: str = "") -> str:
    layer, graph = at.layer, at.graph
    mode = {1: "nearest", 2: "linear", 3: "cubic"}[layer.whole(0)]
    scales, sizes = [layer.number(1, 1), layer.number(2, 1)], [layer.whole(3), layer.whole(4)]
    places = "align_corners" if layer.whole(6) else "half_pixel"
    how = {"mode": mode, "coordinate_transformation_mode": places}
    if mode == "nearest":
        how |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if at.rank(x) == 2:
        x = graph.op("Unsqueeze", x, [2, 3])
    if layer.whole(5):
        sizes = [graph.size(reference, axis) for axis in (2, 3)]
    elif not all(sizes):
        return graph.op("Resize", x, "", [1.0, 1.0, *scales], node=layer.name, **how)
    return graph.op("Resize", x, "", "", [1, graph.size(x, 1), *sizes], node=layer.name, **how)


def _reshape(at: LayerContext, x: str) -> str:
    shape = []
    for key, axis in ((2, 1), (11, 2), (1, -2), (0, -1)):
        if (size := at.layer.whole(key, REST)) != REST:
            has_axis = at.rank(x) > {2: 3, 11: 4, 1: 2, 0: 1}[key]
            shape.append(size or (at.graph.size(x, axis) if has_axis else 1))
    return at.graph.op("Reshape", x, [1, *shape])


def _permute(at: LayerContext, x: str) -> str:
    """ncnn numbers the orders of the axes as a dictionary would list them."""
    order = dict(enumerate(permutations(range(1, at.rank(x)))))[at.layer.whole(0)]
    return at.graph.op("Transpose", x, perm=[0, *order])


def _padding(at: LayerContext, x: str) -> str:
    top, bottom, left, right, front, behind = map(at.layer.whole, (0, 1, 2, 3, 7, 8))
    mode, dims = {0: "constant", 1: "edge", 2: "reflect"}[at.layer.whole(4)], at.rank(x) - 1
    pads = [0, *[front, top, left][-dims:], 0, *[behind, bottom, right][-dims:]]
    return at.graph.op("Pad", x, pads, at.layer.number(5), mode=mode)


def _reduction(at: LayerContext, x: str) -> str:
    layer, op = at.layer, REDUCTIONS[at.layer.whole(0)]
    own, keeps, factor = layer.wholes(3), layer.whole(4), layer.number(2, 1)
    layer.whole(5)  # It marks that the axes are counted as they are today.
    axes = list(range(1, at.rank(x))) if layer.whole(1, 1) else [at.axis(x, axis) for axis in own]
    if op == "ReduceSum":
        y = at.graph.op(op, x, axes, keepdims=keeps)
    else:
        y = at.graph.op(op, x, axes=axes, keepdims=keeps)
    y = at.graph.op("Unsqueeze", y, [1]) if at.rank(y) == 1 else y
    return y if factor == 1 else at.graph.op("Mul", y, factor)


def _pixel_shuffle(at: LayerContext, x: str) -> str:
    mode = {0: "CRD", 1: "DCR"}[at.layer.whole(1)]
    return at.graph.op("DepthToSpace", x, blocksize=at.layer.whole(0, 1), mode=mode)


def _reorg(at: LayerContext, x: str) -> str:
    block, channels = at.layer.whole(0, 1), at.graph.size(x, 1)
    y = at.graph.op("SpaceToDepth", x, blocksize=block)
    if at.layer.whole(1):
        return y
    split = at.graph.op("Reshape", y, [1, block * block, channels, -1])
    turned = at.graph.op("Transpose", split, perm=[0, 2, 1, 3])
    return at.graph.op("Reshape", turned, at.graph.op("Shape", y))


def _expand_dims(at: LayerContext, x: str) -> str:
    return at.graph.op("Unsqueeze", x, [axis + (axis >= 0) for axis in at.layer.wholes(3)])


def _squeeze(at: LayerContext, x: str) -> str:
    axes = [at.axis(x, own) for own in at.layer.wholes(3)]
    flags = zip(range(at.rank(x) - 1, 0, -1), map(at.layer.whole, (0, 1, 2)), strict=False)
    axes = [
        axis for axis in axes or [a for a, flag in flags if flag] if at.graph.size(x, axis) == 1
    ]
    return at.graph.op("Squeeze", x, axes) if axes else x


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "Crop": _crop,
    "ExpandDims": _expand_dims,
    "Flatten": lambda at, x: at.graph.op("Flatten", x),
    "Interp": _interp,
    "Padding": _padding,
    "Permute": _permute,
    "PixelShuffle": _pixel_shuffle,
    "Pooling": _pooling,
    "Reduction": _reduction,
    "Reorg": _reorg,
    "Reshape": _reshape,
    "ShuffleChannel": _shuffle_channel,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
