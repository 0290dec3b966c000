"""Converters for ncnn's layers that rearrange, pool or resample values."""

from itertools import pairwise, permutations

from quantkit.backends.ncnn.layers.converter import REST, Converter, LayerContext
from quantkit.errors import QuantkitError

END = 2**31 - 1
REDUCTIONS = {0: "ReduceSum", 3: "ReduceMean", 4: "ReduceMax", 5: "ReduceMin"}


def _pooling(context: LayerContext, x: str) -> str:
    layer, graph = context.layer, context.graph
    kind = {0: "Max", 1: "Average"}[layer.integer(0)]
    kernel = [layer.integer(11, layer.integer(1)), layer.integer(1)]
    strides = [layer.integer(12, layer.integer(2, 1)), layer.integer(2, 1)]
    left, mode, counts_pads = layer.integer(3), layer.integer(5), layer.integer(6)
    top = layer.integer(13, left)
    pads = [top, left, layer.integer(15, top), layer.integer(14, left)]
    if layer.integer(4):
        return graph.op("Flatten", graph.op(f"Global{kind}Pool", x))
    if layer.integer(7):
        cells = [layer.integer(18, layer.integer(8)), layer.integer(8)]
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
    elif mode == 0:  # Pad the bottom and the right until the last window is complete.
        for i in range(2):
            pads[2 + i] += -(graph.size(x, 2 + i) + pads[i] + pads[2 + i] - kernel[i]) % strides[i]
    elif mode != 1:
        window, counts_pads = {"auto_pad": {2: "SAME_UPPER", 3: "SAME_LOWER"}[mode]}, 1
    if kind == "Average":
        window["count_include_pad"] = counts_pads
    return graph.op(
        f"{kind}Pool", x, node=layer.name, kernel_shape=kernel, strides=strides, **window
    )


def _concat(context: LayerContext, *blobs: str) -> str:
    return context.graph.op("Concat", *blobs, axis=context.axis(blobs[0], context.layer.integer(0)))


def _slice(context: LayerContext, x: str) -> list[str]:
    axis, tops = context.axis(x, context.layer.integer(1)), context.layer.tops
    total, sizes = context.graph.size(x, axis), context.layer.integers(0)
    if positions := [position + total * (position < 0) for position in context.layer.integers(2)]:
        sizes = [end - start for start, end in pairwise([0, *positions, total])]
    for i, size in enumerate(sizes):
        sizes[i] = (total - sum(sizes[:i])) // (len(tops) - i) if size == REST else size
    if len(sizes) != len(tops) or min(sizes) < 1 or sum(sizes) != total:
        raise QuantkitError(f"its slices {sizes} do not divide {total} among {len(tops)} blobs.")
    return context.graph.ops("Split", [x, sizes], tops, context.layer.name, axis=axis)


def _crop(context: LayerContext, x: str, reference: str = "") -> str:
    layer, rank = context.layer, context.rank(x)
    if (starts := layer.integers(9)) and (ends := layer.integers(10)):
        axes = [
            context.axis(x, ncnn_axis) for ncnn_axis in layer.integers(11) or range(len(starts))
        ]
        starts = [0 if start == REST else start for start in starts]
        ends = [END if end in (REST, 0) else end for end in ends]
        return context.graph.op("Slice", x, starts, ends, axes)
    # The keys of the start offset, size and end offset, for the width, height and channels.
    keys = {rank - 1: (0, 3, 6), rank - 2: (1, 4, 7), rank - 3: (2, 5, 8)}
    axes, starts, ends = [axis for axis in keys if axis > 0], [], []
    for axis in axes:
        start, size, margin = map(layer.integer, keys[axis])
        if reference and (axis > 1 or context.rank(reference) == rank):
            size = context.graph.size(reference, axis - rank)
        end = context.graph.size(x, axis) - margin if margin else END
        starts, ends = [*starts, start], [*ends, min(start + size, end) if size > 0 else end]
    return context.graph.op("Slice", x, starts, ends, axes)


def _shuffle_channel(context: LayerContext, x: str) -> str:
    graph, groups, channels = context.graph, context.layer.integer(0, 1), context.graph.size(x, 1)
    if groups < 1 or channels % groups:
        raise QuantkitError(f"its {channels} channels cannot be divided into {groups} groups.")
    split = (
        [channels // groups, groups] if context.layer.integer(1) else [groups, channels // groups]
    )
    transposed = graph.op("Transpose", graph.op("Reshape", x, [1, *split, -1]), perm=[0, 2, 1, 3])
    shape = graph.shape(x)
    return graph.op(
        "Reshape",
        transposed,
        graph.op("Shape", x) if None in shape else list(map(int, filter(None, shape))),
    )


def _interp(context: LayerContext, x: str, reference: str = "") -> str:
    layer, graph = context.layer, context.graph
    mode = {1: "nearest", 2: "linear", 3: "cubic"}[layer.integer(0)]
    scales, sizes = [layer.number(1, 1), layer.number(2, 1)], [layer.integer(3), layer.integer(4)]
    coordinate_mode = "align_corners" if layer.integer(6) else "half_pixel"
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinate_mode}
    if mode == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if context.rank(x) == 2:
        x = graph.op("Unsqueeze", x, [2, 3])
    if layer.integer(5):
        sizes = [graph.size(reference, axis) for axis in (2, 3)]
    elif not all(sizes):
        return graph.op("Resize", x, "", [1.0, 1.0, *scales], node=layer.name, **attributes)
    return graph.op(
        "Resize", x, "", "", [1, graph.size(x, 1), *sizes], node=layer.name, **attributes
    )


def _reshape(context: LayerContext, x: str) -> str:
    shape = []
    for key, axis in ((2, 1), (11, 2), (1, -2), (0, -1)):
        if (size := context.layer.integer(key, REST)) != REST:
            has_axis = context.rank(x) > {2: 3, 11: 4, 1: 2, 0: 1}[key]
            shape.append(size or (context.graph.size(x, axis) if has_axis else 1))
    return context.graph.op("Reshape", x, [1, *shape])


def _permute(context: LayerContext, x: str) -> str:
    """Convert a Permute layer. ncnn numbers the permutations in lexicographic order."""
    order = dict(enumerate(permutations(range(1, context.rank(x)))))[context.layer.integer(0)]
    return context.graph.op("Transpose", x, perm=[0, *order])


def _padding(context: LayerContext, x: str) -> str:
    top, bottom, left, right, front, behind = map(context.layer.integer, (0, 1, 2, 3, 7, 8))
    mode, dims = (
        {0: "constant", 1: "edge", 2: "reflect"}[context.layer.integer(4)],
        context.rank(x) - 1,
    )
    pads = [0, *[front, top, left][-dims:], 0, *[behind, bottom, right][-dims:]]
    return context.graph.op("Pad", x, pads, context.layer.number(5), mode=mode)


def _reduction(context: LayerContext, x: str) -> str:
    layer, op = context.layer, REDUCTIONS[context.layer.integer(0)]
    ncnn_axes, keepdims, factor = layer.integers(3), layer.integer(4), layer.number(2, 1)
    layer.integer(5)  # This key only marks the current axis numbering.
    axes = (
        list(range(1, context.rank(x)))
        if layer.integer(1, 1)
        else [context.axis(x, axis) for axis in ncnn_axes]
    )
    if op == "ReduceSum":
        y = context.graph.op(op, x, axes, keepdims=keepdims)
    else:
        y = context.graph.op(op, x, axes=axes, keepdims=keepdims)
    y = context.graph.op("Unsqueeze", y, [1]) if context.rank(y) == 1 else y
    return y if factor == 1 else context.graph.op("Mul", y, factor)


def _pixel_shuffle(context: LayerContext, x: str) -> str:
    mode = {0: "CRD", 1: "DCR"}[context.layer.integer(1)]
    return context.graph.op("DepthToSpace", x, blocksize=context.layer.integer(0, 1), mode=mode)


def _reorg(context: LayerContext, x: str) -> str:
    block, channels = context.layer.integer(0, 1), context.graph.size(x, 1)
    y = context.graph.op("SpaceToDepth", x, blocksize=block)
    if context.layer.integer(1):
        return y
    split = context.graph.op("Reshape", y, [1, block * block, channels, -1])
    transposed = context.graph.op("Transpose", split, perm=[0, 2, 1, 3])
    return context.graph.op("Reshape", transposed, context.graph.op("Shape", y))


def _expand_dims(context: LayerContext, x: str) -> str:
    return context.graph.op(
        "Unsqueeze", x, [axis + (axis >= 0) for axis in context.layer.integers(3)]
    )


def _squeeze(context: LayerContext, x: str) -> str:
    axes = [context.axis(x, ncnn_axis) for ncnn_axis in context.layer.integers(3)]
    flags = zip(
        range(context.rank(x) - 1, 0, -1), map(context.layer.integer, (0, 1, 2)), strict=False
    )
    axes = [
        axis
        for axis in axes or [a for a, flag in flags if flag]
        if context.graph.size(x, axis) == 1
    ]
    return context.graph.op("Squeeze", x, axes) if axes else x


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "Crop": _crop,
    "ExpandDims": _expand_dims,
    "Flatten": lambda context, x: context.graph.op("Flatten", x),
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
