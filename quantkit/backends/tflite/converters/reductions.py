"""Operators that combine several values of one tensor: pools, reductions, Softmax and norms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite import tensors
from quantkit.backends.tflite.converters.elementwise import with_fixed_result
from quantkit.backends.tflite.converters.layers import Weights, convolve, weighted_mean
from quantkit.backends.tflite.converters.node_call import (
    Converter,
    Geometry,
    NodeCall,
    Unwritable,
    as_images,
    from_images,
)
from quantkit.backends.tflite.platforms import WIDE_ARG_MAX
from quantkit.backends.tflite.tensors import (
    BOOLEAN,
    FLOAT,
    INDEX,
    Format,
    Tensor,
    constant,
    reshaped,
    same_format,
)
from quantkit.backends.tflite.values import (
    NHWC,
    Value,
    broadcast,
    mirrored,
    padded,
    pick,
    sliced,
)
from quantkit.graph.operators.windows import Window
from quantkit.quant.encoding import Encoding

ONE_AXIS_OPSET = 13  # Before it, Softmax works on all axes from `axis` on.

Pool = Callable[[Value, Geometry], Value]


def _max_pool(call: NodeCall) -> Value:
    if len(call.node.outputs) > 1:
        raise Unwritable("TFLite's MAX_POOL_2D gives no indices")
    return _over_all_axes(call.input(), _geometry(call), _largest)


def _average_pool(call: NodeCall) -> Value:
    x, geometry = call.input(), _geometry(call)
    if call.attributes.get("count_include_pad"):  # TFLite never counts its own padding.
        after = geometry.after
        if not call.attributes.get("auto_pad", "").startswith("SAME"):
            after = np.minimum(after, call.attributes.get("pads", [0] * 6)[-len(after) :])
        x = padded(x, list(geometry.before), list(after))
        geometry = replace(geometry, before=geometry.before * 0, fine=np.array(x.shape[2:]))
    is_unpadded = x.rank == 4 and geometry.padding == "VALID" and (geometry.dilations == 1).all()
    if is_unpadded and x.tensor.dtype == np.uint8 and not same_format(x.format, call.format):
        return weighted_mean(x, np.ones(geometry.kernel), call.format, geometry)
    first = (geometry.kernel - 1) // 2 - geometry.before
    last = first + (geometry.coarse - 1) * geometry.strides
    is_centred_inside = (first >= 0).all() and (last < geometry.fine).all()
    if (geometry.dilations == 1).all() and is_centred_inside:
        return _over_all_axes(x, geometry, _mean)
    return _mean_by_convolution(call)


def _geometry(call: NodeCall) -> Geometry:
    kernel = call.attributes["kernel_shape"]
    return Geometry.of(call.node, kernel, call.moved().shape[2:], call.shape[2:])


def _mean_by_convolution(call: NodeCall) -> Value:
    """In float, add up each window. The pool of ones shows by how much the sum is divided."""
    x, geometry = call.input().to(FLOAT), _geometry(call)
    counts = np.zeros((1, 1, *geometry.coarse))
    window = Window.of(call.node, list(geometry.kernel), x.shape[2:], call.shape[2:])
    for _, _, reached in window.regions():
        counts[reached] += 1
    ones = Weights(np.ones((x.shape[1], 1, *geometry.kernel)), None)
    factors = call.probe({0: np.ones((1, 1, *x.shape[2:]))}) / counts.clip(1)
    return convolve(x, ones, geometry, FLOAT) * Value.of(factors)


def _over_all_axes(x: Value, geometry: Geometry, pool: Pool) -> Value:
    """Pool the last two axes, and then the depth if there is one."""
    shape = (*x.shape[:2], *map(int, geometry.coarse))
    y = pool(as_images(x), geometry.as_2d(slice(-2, None)))
    y = from_images(y, (*x.shape[:-2], *shape[-2:]) if x.rank == 5 else shape)
    if x.rank < 5:
        return y
    rows, depth = np.array([math.prod(shape[3:]), 1]), geometry.as_2d(slice(1))
    depth = replace(depth, fine=depth.fine * rows, coarse=depth.coarse * rows)
    by_depth = y.reshape((*y.shape[:3], rows[0])).transpose((0, 1, 3, 2))
    return pool(by_depth, depth).transpose((0, 1, 3, 2)).reshape(shape)


def _largest(x: Value, geometry: Geometry) -> Value:
    is_dilated = (geometry.dilations > 1).any()
    if geometry.padding and not is_dilated:
        return _pool_2d("MAX_POOL_2D", x, geometry, geometry.padding)
    x = _padded_for_max(x, geometry)
    if not is_dilated:
        return _pool_2d("MAX_POOL_2D", x, geometry, "VALID")
    starts = (np.array(tap) * geometry.dilations for tap in np.ndindex(*geometry.kernel))
    largest, *others = (_every_window(x, start, geometry) for start in starts)
    for other in others:
        largest = largest.combine("MAXIMUM", other)
    return largest


def _padded_for_max(x: Value, geometry: Geometry) -> Value:
    """In uint8, only zeros are cheap. Mirrored pixels do as well, if their window has them too."""
    lowest, encoding = float(np.finfo(np.float32).min), x.tensor.encoding
    pads = np.array([geometry.before, geometry.after])
    are_inside = (pads >= 0) & (2 * pads <= geometry.kernel) & (pads <= geometry.fine)
    can_mirror = are_inside.all() and (geometry.dilations == 1).all()
    if can_mirror and encoding and encoding.dtype == "uint8" and encoding.zero_point:
        return mirrored(x, np.pad(pads.T, ((2, 0), (0, 0))), "SYMMETRIC")
    return geometry.pad(x, lowest)


def _mean(x: Value, geometry: Geometry) -> Value:
    """For a padding that TFLite lacks, this computes a window at every position, and picks some."""
    if geometry.padding:
        return _pool_2d("AVERAGE_POOL_2D", x, geometry, geometry.padding)
    first = (geometry.kernel - 1) // 2 - geometry.before
    everywhere = replace(geometry, strides=np.ones(2, int), coarse=geometry.fine)
    return _every_window(_pool_2d("AVERAGE_POOL_2D", x, everywhere, "SAME"), first, geometry)


def _every_window(x: Value, first: Array, geometry: Geometry) -> Value:
    stops = first + (geometry.coarse - 1) * geometry.strides + 1
    return sliced(x, dict(enumerate(map(slice, first, stops, geometry.strides), 2)))


def _pool_2d(code: str, x: Value, geometry: Geometry, padding: str) -> Value:
    return Value(x.stored_as(NHWC), NHWC).apply(
        code,
        shape=(*x.shape[:2], *geometry.coarse),
        filterHeight=geometry.kernel[0],
        filterWidth=geometry.kernel[1],
        padding=padding,
        strideH=geometry.strides[0],
        strideW=geometry.strides[1],
    )


def _reduced(code: str, x: Value, axes: Sequence[int], format: Format | None = None) -> Value:
    """Reduce these axes to size 1."""
    positions = sorted(map(x.position, axes))
    shape = [1 if x.position(axis) in positions else size for axis, size in enumerate(x.shape)]
    if code == "MEAN" and x.rank == 4 and positions == [1, 2] and x.tensor.dtype.itemsize == 1:
        # With keepDims, LiteRT takes a kernel that shifts all results by up to half a step.
        batch, *_, channels = x.tensor.shape
        inputs = [x.tensor, constant(positions)]
        mean = tensors.call(code, inputs, (batch, channels), format or x.format, keepDims=False)
        return Value(reshaped(mean, (batch, 1, 1, channels)), x.layout)
    return x.apply(code, constant(positions), shape=shape, format=format, keepDims=True)


def _reduced_axes(call: NodeCall) -> Sequence[int]:
    rank = call.moved().rank
    if call.node.op.startswith("Global"):
        return range(2, rank)
    return call.axes(1) or (() if call.attributes.get("noop_with_empty_axes") else range(rank))


def _reduce(code: str, call: NodeCall) -> Value:
    x = call.input()
    axes = _reduced_axes(call)
    if not axes:
        return x
    if code == "MEAN" and call.encoding and not call.has(code):
        return _mean_without_its_kernel(x, axes, call.encoding).reshape(call.shape)
    format = x.format if code in ("REDUCE_MAX", "REDUCE_MIN") else call.format
    return _reduced(code, x, axes, format).reshape(call.shape)


def _mean_without_its_kernel(x: Value, axes: Sequence[int], result: Encoding) -> Value:
    """The mean of an image is a depthwise convolution. Any other is a SUM with a larger scale."""
    count = math.prod(x.shape[axis] for axis in axes)
    if x.rank != 4 or {axis % x.rank for axis in axes} != {2, 3}:
        total = _reduced("SUM", x, axes, replace(result, scale=result.scale * count))
        return broadcast("MUL", [total, Value.plain(tensors.scalar(1 / count, result))], result)
    return weighted_mean(x, np.ones(x.shape[2:]), result)


def _global_pool(code: str, reduction: str, call: NodeCall) -> Value:
    """More chips have the pools than the reductions, but a pool cannot change the encoding."""
    x = call.input()
    if x.rank != 4 or not same_format(x.format, call.format):
        return _reduce(reduction, call)
    return _pool_2d(code, x, Geometry.unpadded(x.shape[2:], x.shape[2:]), "VALID")


def _softmax(code: str, call: NodeCall) -> Value:
    x, is_old = call.input(), call.network.opset < ONE_AXIS_OPSET
    axis = call.attributes.get("axis", 1 if is_old else -1) % x.rank
    if is_old:
        x = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    options: dict[str, Any] = {"beta": 1.0} if code == "SOFTMAX" else {}
    x = x.with_last(axis)
    return with_fixed_result(x, code, call.format, **options).reshape(call.shape)


def _index_of(code: str, call: NodeCall) -> Value:
    if call.attributes.get("select_last_index"):
        raise Unwritable("TFLite always selects the first of equal values")
    x, axis = call.moved(), call.attributes.get("axis", 0)
    dtype = x.tensor.dtype
    if dtype == INDEX or (dtype.itemsize > 1 and WIDE_ARG_MAX in call.platform.missing):
        return _first_extreme(code, x.to(FLOAT), axis).reshape(call.shape)
    position, stored = x.position(axis), x.tensor.shape
    before, after = stored[:position], stored[position + 1 :]
    inputs = [x.tensor, constant(position)]
    indices = tensors.call(code, inputs, before + after, INDEX, outputType="INT32")
    return Value(reshaped(indices, (*before, 1, *after)), x.layout).reshape(call.shape)


def _first_extreme(code: str, x: Value, axis: int) -> Value:
    """Write an ARG_MAX or ARG_MIN as the lowest position that holds the extreme value."""
    extreme = _reduced(code.replace("ARG", "REDUCE"), x, [axis])
    is_extreme = broadcast("EQUAL", [x, extreme], BOOLEAN)
    positions = np.indices(x.shape, sparse=True)[axis]
    choices = [Value.of(positions), Value.of(positions.size)]
    found = broadcast("SELECT_V2", [is_extreme, *choices], FLOAT)
    return _reduced("REDUCE_MIN", found, [axis]).to(INDEX)


def _top_k(call: NodeCall) -> list[Value]:
    x, is_largest = call.input(), call.attributes.get("largest", 1)
    x = (x if is_largest else x * -1).with_last(call.attributes.get("axis", -1))
    values = x.apply("TOPK_V2", constant(call.constant(1).item()), shape=call.shape)
    operator = values.tensor.source
    assert operator
    indices = Tensor(pick(call.shape, x.layout), INDEX, operator)
    operator.outputs.append(indices)
    return [values if is_largest else values * -1, Value(indices, x.layout)]


def _cumulative_sum(call: NodeCall) -> Value:
    x = call.input()
    return x.apply("CUMSUM", constant(x.position(call.constant(1).item())), **call.attributes)


def _group_normalization(call: NodeCall) -> Value:
    """Write a GroupNormalization or an InstanceNormalization.

    Its decomposition would merge the channels with the pixels, which needs a TRANSPOSE in NHWC.
    """
    x = call.input()
    batch, channels, *sizes = x.shape
    groups = call.attributes.get("num_groups", channels)
    by_group = x.reshape((batch, groups, channels // groups, math.prod(sizes)))
    centred = by_group - _reduced("MEAN", by_group, (2, 3))
    epsilon = float(call.attributes.get("epsilon", 1e-5))
    variance = _reduced("MEAN", centred * centred, (2, 3)) + epsilon
    y = (centred * variance.apply("RSQRT")).reshape(x.shape)
    gain, offset = (np.repeat(a, channels // a.size) for a in map(call.constant, (1, 2)))
    return y * gain.reshape(-1, *[1] * len(sizes)) + offset.reshape(-1, *[1] * len(sizes))


def _local_response_normalization(call: NodeCall) -> Value:
    x, attributes, size = call.input(), call.attributes, call.attributes["size"]
    others, channels = [0] * (x.rank - 2), x.shape[1]
    squares = padded(x * x, [(size - 1) // 2, *others], [size // 2, *others])
    total = reduce(add, (sliced(squares, {1: slice(n, n + channels)}) for n in range(size)))
    base: Value = total * (attributes.get("alpha", 1e-4) / size) + attributes.get("bias", 1.0)
    return x * (base.apply("LOG") * -float(attributes.get("beta", 0.75))).apply("EXP")


CONVERTERS: dict[str, Converter] = {
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": partial(_global_pool, "AVERAGE_POOL_2D", "MEAN"),
    "GlobalMaxPool": partial(_global_pool, "MAX_POOL_2D", "REDUCE_MAX"),
    "ReduceMean": partial(_reduce, "MEAN"),
    "ReduceSum": partial(_reduce, "SUM"),
    "ReduceProd": partial(_reduce, "REDUCE_PROD"),
    "ReduceMax": partial(_reduce, "REDUCE_MAX"),
    "ReduceMin": partial(_reduce, "REDUCE_MIN"),
    "Softmax": partial(_softmax, "SOFTMAX"),
    "LogSoftmax": partial(_softmax, "LOG_SOFTMAX"),
    "ArgMax": partial(_index_of, "ARG_MAX"),
    "ArgMin": partial(_index_of, "ARG_MIN"),
    "TopK": _top_k,
    "CumSum": _cumulative_sum,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _group_normalization,
    "LRN": _local_response_normalization,
}
