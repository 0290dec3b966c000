"""Convolutions, fully connected layers, matrix products, and a factor for each channel."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite import tensors
from quantkit.backends.tflite.converters.node_call import (
    Converter,
    Geometry,
    NodeCall,
    Unwritable,
    as_images,
    from_images,
)
from quantkit.backends.tflite.platforms import GROUPS, MOST_ETHOS_U_STRIDE, Platform
from quantkit.backends.tflite.tensors import (
    FLOAT,
    Format,
    Tensor,
    constant,
    reshaped,
    rounds_with_bias,
)
from quantkit.backends.tflite.values import (
    MOST_AXES,
    NHWC,
    Value,
    along,
    concatenated,
    padded,
    pick,
    sliced,
)
from quantkit.graph.operators.windows import taps_by_blocks
from quantkit.quant.encoding import SMALLEST_SCALE, Encoding, QuantizedArray, QuantSpec
from quantkit.quant.weights import LARGEST_QUANTIZED_BIAS

MOST_MULTIPLIED_AXES = 5
MOST_SLOPE_ERROR = 0.75  # of a PRelu, in steps of the result


@dataclass(frozen=True)
class Weights:
    """The integers of a weight and a bias; or their floats, if there is no scale."""

    values: Array
    bias: Array | None
    scale: Array | None = None  # one, or one for each output channel
    zero_point: Array | None = None

    @classmethod
    def of(cls, call: NodeCall) -> "Weights":
        if not call.encoding:
            if call.node.inputs[1] in call.encodings.constants:
                raise Unwritable("a layer with a quantized weight must have a quantized result")
            return cls(call.constant(1), call.constant(2) if call.node.input(2) else None)
        weight = call.encodings.constants[call.node.inputs[1]]
        bias = call.encodings.constants[call.bias].integers if call.bias else None
        if bias is not None and bias.dtype.kind == "f":
            raise Unwritable("a quantized layer must have an integer bias")
        return cls(weight.integers, bias, weight.scale, weight.zero_point)

    def arranged(self, values: Array) -> "Weights":
        """Return these weights, with the same elements in another order."""
        return replace(self, values=values)

    def by_blocks(self, block: Array) -> Array:
        """Return the taps by blocks of pixels. Those that fill up a block have the value 0."""
        return taps_by_blocks(self.values, block, 0 if self.zero_point is None else self.zero_point)

    def tensors(self, data: Format, axis: int = 0) -> list[Tensor]:
        """Return the weight, whose output channels are on `axis`, and the bias."""
        channels, bias = self.values.shape[axis], np.array(0) if self.bias is None else self.bias
        bias = np.broadcast_to(bias.ravel(), channels)
        if self.scale is None or self.zero_point is None or not isinstance(data, Encoding):
            return [constant(self.values, FLOAT), constant(bias, FLOAT)]
        # With an int32 bias, the sums of a 16-bit layer would have only 32 bits too.
        bias = bias.astype(np.int64 if data.dtype == "int16" else np.int32)
        bias_scale = np.asarray(self.scale * np.float32(data.scale))
        parameters = (
            QuantizedArray(self.values, self.scale, self.zero_point, axis),
            QuantizedArray(bias, bias_scale, np.zeros_like(bias_scale, int)),
        )
        return [
            Tensor(each.integers.shape, each.integers.dtype, data=each.integers, parameter=each)
            for each in parameters
        ]


def _conv(call: NodeCall) -> Value:
    x, weights = call.input(), Weights.of(call)
    geometry = Geometry.of(call.node, weights.values.shape[2:], x.shape[2:], call.shape[2:])
    return convolve(x, weights, geometry, call.format, call.platform)


def convolve(
    x: Value, weights: Weights, geometry: Geometry, format: Format, platform: Platform | None = None
) -> Value:
    """Convolve N x C x ... with a weight in ONNX's order of axes."""
    shape = (x.shape[0], len(weights.values), *map(int, geometry.coarse))
    if x.rank == 5:
        x = _with_depth_taps_as_channels(x, geometry)
    x, geometry = as_images(x), geometry.as_2d(slice(-2, None))
    kernel = weights.values.reshape(len(weights.values), -1, *geometry.kernel)
    weights, write = weights.arranged(kernel), _conv_2d
    is_grouped = 1 < kernel.shape[1] < x.shape[1]
    if platform and is_grouped and GROUPS in platform.missing:
        write = _conv_by_groups
    if (
        platform
        and platform.ethos_u
        and x.tensor.encoding
        and geometry.strides.max() > MOST_ETHOS_U_STRIDE
    ):
        is_dense = kernel.shape[1] == x.shape[1] and (geometry.dilations == 1).all()
        write = _conv_of_blocks if is_dense else _conv_then_slice
    return from_images(write(x, weights, geometry, format), shape)


def weighted_mean(
    x: Value, counts: Array, format: Format, geometry: Geometry | None = None
) -> Value:
    """Average each window of a uint8 image. `counts` are small whole numbers, one for each tap."""
    integers = np.broadcast_to(counts, (x.shape[1], 1, *counts.shape)).astype(np.uint8)
    scale, zero_point = np.asarray(1 / counts.sum(), np.float32), np.asarray(0, np.uint8)
    geometry = geometry or Geometry.unpadded(counts.shape, x.shape[2:])
    return convolve(x, Weights(integers, None, scale, zero_point), geometry, format)


def _conv_2d(x: Value, weights: Weights, geometry: Geometry, format: Format) -> Value:
    kernel, padding = weights.values, geometry.padding
    if not padding:
        x, padding = geometry.pad(x), "VALID"
    options = geometry.options(padding)
    options |= {"dilationHFactor": geometry.dilations[0], "dilationWFactor": geometry.dilations[1]}
    if kernel.shape[1] == 1 < x.shape[1]:
        code, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", len(kernel) // x.shape[1]
        parameters = weights.arranged(kernel.transpose(1, 2, 3, 0)).tensors(x.format, axis=3)
    else:
        code, parameters = "CONV_2D", weights.arranged(kernel.transpose(NHWC)).tensors(x.format)
    stored = (x.shape[0], *geometry.coarse, len(kernel))
    y = tensors.call(code, [x.stored_as(NHWC), *parameters], stored, format, **options)
    return Value(y, NHWC)


def _conv_by_groups(x: Value, weights: Weights, geometry: Geometry, format: Format) -> Value:
    """Write a convolution for each group. The weight must have one scale."""
    size = weights.values.shape[1]
    results = []
    for group, rows in enumerate(np.split(np.arange(len(weights.values)), x.shape[1] // size)):
        bias = None if weights.bias is None else weights.bias[rows]
        part = replace(weights, values=weights.values[rows], bias=bias)
        channels = sliced(x, {1: slice(group * size, (group + 1) * size)})
        results.append(_conv_2d(channels, part, geometry, format))
    return concatenated(results, 1)


def _conv_of_blocks(x: Value, weights: Weights, geometry: Geometry, format: Format) -> Value:
    """Move each block of one stride into the channels, and take steps of 1 over the blocks.

    Vela's own form of a large stride takes many times the cycles, and fails with padding.
    """
    block = geometry.strides
    by_blocks = weights.by_blocks(block)
    taps = np.array(by_blocks.shape[-2:])
    kernel = np.moveaxis(by_blocks, 1, 3).reshape(len(by_blocks), -1, *taps)
    sizes = geometry.coarse + taps - 1
    x = padded(x, list(geometry.before), list(sizes * block - geometry.before - geometry.fine))
    # The pixels of a row lie side by side in memory, so only the rows have to move.
    wide = reshaped(x.stored_as(NHWC), (x.shape[0], x.shape[2], sizes[1], block[1] * x.shape[1]))
    rows = [sliced(Value(wide, NHWC), {2: slice(row, None, block[0])}) for row in range(block[0])]
    plain = Geometry.unpadded(list(taps), sizes)
    return _conv_2d(concatenated(rows, 1), weights.arranged(kernel), plain, format)


def _conv_then_slice(x: Value, weights: Weights, geometry: Geometry, format: Format) -> Value:
    """Take the largest legal stride that divides the layer's, and leave out the other results."""
    legal = range(1, MOST_ETHOS_U_STRIDE + 1)
    strides = np.array([max(n for n in legal if stride % n == 0) for stride in geometry.strides])
    steps = geometry.strides // strides
    finer = replace(geometry, strides=strides, coarse=(geometry.coarse - 1) * steps + 1)
    y = _conv_2d(x, weights, finer, format)
    return sliced(y, {axis: slice(None, None, step) for axis, step in enumerate(steps, 2)})


def _with_depth_taps_as_channels(x: Value, geometry: Geometry) -> Value:
    """TFLite has no integer 3-D convolution, but a 2-D one can sum over the depth in this way."""
    x = padded(x, [geometry.before[0], 0, 0], [geometry.after[0], 0, 0])
    span, step = (geometry.coarse[0] - 1) * geometry.strides[0] + 1, geometry.strides[0]
    starts = range(0, geometry.extent[0], geometry.dilations[0])
    batch, channels, depth, *sides = x.shape
    # VeriSilicon's driver goes wrong if a RESHAPE stands between the slices and their join.
    planes = x.reshape((batch, channels, depth, math.prod(sides)))
    taps = [sliced(planes, {2: slice(start, start + span, step)}) for start in starts]
    return concatenated(taps, 2).reshape((batch, channels * len(taps), geometry.coarse[0], *sides))


def _conv_transpose(call: NodeCall) -> Value:
    x, weights, groups = call.input(), Weights.of(call), call.attributes.get("group", 1)
    inputs, outputs, *kernel = weights.values.shape
    geometry = Geometry.of(call.node, kernel, call.shape[2:], x.shape[2:])
    by_group = weights.values.reshape(groups, -1, outputs, *kernel).swapaxes(1, 2)
    weights = weights.arranged(by_group.reshape(-1, inputs // groups, *kernel))
    full = (geometry.coarse - 1) * geometry.strides + geometry.extent
    is_plain = groups == 1 and x.rank < 5 and (geometry.dilations == 1).all()
    if call.platform.ethos_u and call.encoding:
        is_plain = is_plain and _ethos_u_can_transpose(geometry.as_2d())
    fits_same = (geometry.fine == geometry.coarse * geometry.strides).all() and geometry.padding
    is_square = x.rank == 4 and geometry.strides[0] == geometry.strides[1] > 1
    if is_plain and is_square and not call.has("TRANSPOSE_CONV"):
        return _conv_then_depth_to_space(x, weights, geometry, call.format)
    if (
        is_plain
        and call.has("TRANSPOSE_CONV")
        and (fits_same or (geometry.before + geometry.fine <= full).all())
    ):
        y = _transpose_conv(as_images(x), weights, geometry.as_2d(), call.format)
        return from_images(y, call.shape)
    # Any transposed convolution is a plain one, with a flipped kernel and zeros between the inputs.
    for axis, stride in enumerate(geometry.strides, 2):
        x = along(x, axis, partial(_with_zeros_after_each, zeros=stride - 1))
    flipped = weights.arranged(np.flip(weights.values, tuple(range(2, x.rank))))
    plain = replace(
        geometry,
        strides=np.ones_like(geometry.strides),
        before=geometry.extent - 1 - geometry.before,
        fine=np.array(x.shape[2:]),
        coarse=geometry.fine,
    )
    return convolve(x, flipped, plain, call.format, call.platform)


def _conv_then_depth_to_space(
    x: Value, weights: Weights, geometry: Geometry, format: Format
) -> Value:
    """Compute each place in a block of one stride as a channel. The weight must have one scale."""
    block = geometry.strides
    by_blocks = np.flip(weights.by_blocks(block), (-2, -1))
    taps = np.array(by_blocks.shape[-2:])
    kernel = np.moveaxis(by_blocks, (2, 3), (0, 1)).reshape(-1, x.shape[1], *taps)
    bias = None if weights.bias is None else np.tile(weights.bias, block.prod())
    ends = geometry.before + geometry.fine
    sizes = -(-ends // block)
    plain = replace(Geometry.unpadded(list(taps), x.shape[2:]), before=taps - 1, coarse=sizes)
    y = _conv_2d(x, replace(weights, values=kernel, bias=bias), plain, format)
    shape = (x.shape[0], len(weights.values), *(sizes * block))
    y = y.apply("DEPTH_TO_SPACE", shape=shape, blockSize=block[0])
    return sliced(y, dict(enumerate(map(slice, geometry.before, ends), 2)))


def _ethos_u_can_transpose(geometry: Geometry) -> bool:
    """Both strides must be 1, or both 2, unless an axis has one pixel. A U85 runs others slowly."""
    is_short = geometry.padding == "SAME" and any(
        geometry.fine < geometry.coarse * geometry.strides
    )
    if is_short or any(geometry.kernel < geometry.strides):
        return False
    strides = {*geometry.strides[geometry.coarse * geometry.kernel > 1]}
    return strides in ({1}, {2})


def _transpose_conv(x: Value, weights: Weights, geometry: Geometry, format: Format) -> Value:
    """For a padding that TFLite lacks, this computes the whole result and crops it."""
    kernel = weights.values.reshape(*weights.values.shape[:2], *geometry.kernel)
    weight, bias = weights.arranged(kernel.transpose(NHWC)).tensors(x.format)
    full = (geometry.coarse - 1) * geometry.strides + geometry.kernel
    sizes = geometry.fine if geometry.padding else full
    stored = (x.shape[0], *sizes, len(kernel))
    inputs = [constant(stored), weight, x.stored_as(NHWC), bias]
    options = geometry.options(geometry.padding or "VALID")
    y = Value(tensors.call("TRANSPOSE_CONV", inputs, stored, format, **options), NHWC)
    if geometry.padding:
        return y
    return padded(y, list(-geometry.before), list(geometry.before + geometry.fine - full))


def _with_zeros_after_each(x: Value, zeros: int) -> Value:
    outer, size, inner = x.shape
    rows = Value.plain(reshaped(x.tensor, (outer * size, 1, inner)))
    spread = padded(rows, [0, 0], [zeros, 0]).tensor
    return Value.plain(reshaped(spread, (outer, size * (zeros + 1), inner)))


def _gemm(call: NodeCall) -> Value:
    attributes = call.attributes
    x = call.input().transpose((1, 0)) if attributes.get("transA") else call.input()
    alpha, beta = (float(attributes.get(name, 1)) for name in ("alpha", "beta"))
    is_layer = call.is_constant(1) and call.is_constant(2) and alpha == beta == 1
    if is_layer and _is_one_row(call.constant(2, 0)):
        weights = Weights.of(call)
        rows = weights.values if attributes.get("transB") else weights.values.T
        return _fully_connected(call, x, weights.arranged(rows))
    call = call.in_float()
    other = call.input(1).transpose((1, 0)) if attributes.get("transB") else call.input(1)
    product = _batch_matmul(x.to(call.format), other, call.format) * alpha
    return product + call.input(2) * beta if call.node.input(2) else product


def _matmul(call: NodeCall) -> Value:
    x, other = call.inputs()
    bias = call.encodings.constants[call.bias].values() if call.bias else np.array(0)
    if call.is_constant(1) and other.rank <= 2 and _is_one_row(bias):
        weights = Weights.of(call)
        rows = weights.values.reshape(len(weights.values), -1).T
        return _fully_connected(call, x, weights.arranged(rows)).reshape(call.shape)
    if call.bias:  # BATCH_MATMUL has none, and an integer ADD would round a second time.
        return _product(call, x.to(FLOAT), other.to(FLOAT), FLOAT) + bias
    weight = other.tensor.encoding
    if weight and x.tensor.dtype == np.int16:
        other = other.to(replace(weight, dtype="int16"))  # The kernel takes one type.
    return _product(call, x, other, call.format)


def _product(call: NodeCall, x: Value, other: Value, format: Format) -> Value:
    x = x.reshape((1, *x.shape)) if x.rank == 1 else x
    other = other.reshape((*other.shape, 1)) if other.rank == 1 else other
    return _batch_matmul(x, other, format).reshape(call.shape)


def _is_one_row(bias: Array) -> bool:
    return bias.size == bias.shape[-1] if bias.ndim else True


def _einsum(call: NodeCall) -> Value:
    """Write a product of two tensors as one BATCH_MATMUL."""
    terms, _, result = call.attributes["equation"].replace(" ", "").partition("->")
    first, _, second = terms.partition(",")
    are_plain = all(t.isalpha() and len(set(t)) == len(t) for t in (first, second, result))
    if not (are_plain and set(first) ^ set(second) <= set(result)):
        raise Unwritable("it is not a plain product of two tensors, such as 'bij,bjk->bik'")
    x, other = call.inputs()
    sizes = dict(zip(first + second, x.shape + other.shape, strict=True))
    if x.shape != tuple(sizes[letter] for letter in first):
        raise Unwritable("its inputs broadcast")
    batch = [letter for letter in first if letter in second and letter in result]
    summed = [letter for letter in first if letter not in result]
    rows = [letter for letter in first if letter not in second]
    columns = [letter for letter in second if letter not in first]

    def grouped(value: Value, term: str, *groups: list[str]) -> Value:
        value = value.transpose([term.index(letter) for group in groups for letter in group])
        return value.reshape([math.prod(sizes[letter] for letter in group) for group in groups])

    x = grouped(x, first, batch, rows, summed)
    other = grouped(other, second, batch, summed, columns)
    letters = batch + rows + columns
    product = _batch_matmul(x, other, call.format).reshape([sizes[letter] for letter in letters])
    return product.transpose(list(map(letters.index, result)))


def _fully_connected(call: NodeCall, x: Value, weights: Weights) -> Value:
    """Multiply by a weight of outputs x inputs."""
    if flattened := _flattened_as_stored(call, x):
        x, columns = flattened
        weights = weights.arranged(weights.values[:, columns])
    x = x.with_last(-1)
    outputs, inputs = weights.values.shape
    *rows, _ = x.tensor.shape
    if weights.scale is not None and weights.scale.size > 1:
        # Older runtimes and compilers have a scale for each channel only in convolutions.
        sizes = rows if x.rank == 4 else [1, 1, math.prod(rows)]
        weights = weights.arranged(weights.values.reshape(outputs, 1, 1, inputs))
        code, options = "CONV_2D", {"padding": "VALID", "strideH": 1, "strideW": 1}
    else:
        sizes, code, options = [math.prod(rows)], "FULLY_CONNECTED", {}
    operands = [reshaped(x.tensor, (*sizes, inputs)), *weights.tensors(x.format)]
    y = tensors.call(code, operands, (*sizes, outputs), call.format, **options)
    return Value(reshaped(y, (*rows, outputs)), x.layout)


def _flattened_as_stored(call: NodeCall, x: Value) -> tuple[Value, Array] | None:
    """If `x` is a flattened image, return it without a TRANSPOSE, and the order of its columns."""
    node = call.network.producer.get(call.node.inputs[0])
    if not (node and node.op in ("Flatten", "Reshape")) or call.attributes.get("transA"):
        return None
    image = call.read(node.inputs[0]).to(call.moved().format).to(x.format)
    batch_first = (0, *(axis for axis in image.layout if axis))
    if x.shape[:-1] != image.shape[:1]:
        return None
    columns = np.arange(x.shape[-1]).reshape(1, *image.shape[1:]).transpose(batch_first).ravel()
    return Value.plain(reshaped(image.stored_as(batch_first), x.shape)), columns


def _batch_matmul(x: Value, other: Value, format: Format) -> Value:
    rank = max(x.rank, other.rank)
    x, other = (each.reshape((1,) * (rank - each.rank) + each.shape) for each in (x, other))
    shape = (*np.broadcast_shapes(x.shape[:-2], other.shape[:-2]), x.shape[-2], other.shape[-1])
    if rank > MOST_MULTIPLIED_AXES:
        if x.shape[:-2] != other.shape[:-2]:
            raise Unwritable(f"BATCH_MATMUL broadcasts at most {MOST_MULTIPLIED_AXES} axes")
        x, other = (each.reshape((math.prod(shape[:-2]), *each.shape[-2:])) for each in (x, other))
        return _batch_matmul(x, other, format).reshape(shape)
    layout = x.with_last(-2, -1).layout
    operands = [x.stored_as(layout), other.stored_as(layout)]
    return Value(tensors.call("BATCH_MATMUL", operands, pick(shape, layout), format), layout)


def _prelu(call: NodeCall) -> Value:
    x = call.input()
    if not call.is_constant(1):
        x = x.to(FLOAT)
        return x.apply("RELU") + x.combine("MINIMUM", 0) * call.input(1).to(FLOAT)
    slopes = call.constant(1)
    slopes = slopes.reshape((1,) * (x.rank - slopes.ndim) + slopes.shape)
    encoding = x.tensor.encoding
    if not encoding or not call.encoding:
        return _prelu_kernel(x, Value.of(slopes), FLOAT)
    spec = QuantSpec(signed=encoding.dtype == "int8")
    rounding = spec.encoding(slopes.min(), slopes.max(), cover=True)
    error = np.abs(rounding.fake_quantize(slopes) - slopes).max() * -encoding.low
    is_biased = rounds_with_bias(encoding, call.encoding)
    is_exact = error < MOST_SLOPE_ERROR * call.encoding.scale and not is_biased
    if call.has("PRELU") and (is_exact or not call.has("QUANTIZE")):
        return _prelu_kernel(x, Value.of(slopes, rounding), call.encoding)
    if encoding.dtype == "uint8" or x.rank < 2 or slopes.size != slopes.shape[1]:
        return _prelu_kernel(x.to(FLOAT), Value.of(slopes), FLOAT)
    # One of the two terms is always zero, so each result is rounded only once.
    factors = np.broadcast_to(slopes.ravel(), x.shape[1])
    below = _scaled(call, x.combine("MINIMUM", 0), factors, np.zeros_like(factors))
    if is_biased:
        return x.combine("MAXIMUM", 0).to(call.encoding) + below
    return x.apply("RELU", format=call.encoding) + below


def _prelu_kernel(x: Value, slopes: Value, format: Format) -> Value:
    alpha = slopes.stored_as(x.layout)
    if x.rank > MOST_AXES:  # TFLite Micro takes no more, so the first axes become one.
        outer, inner = x.tensor.shape[:-3], alpha.shape[-3:]
        repeated = np.broadcast_to(np.asarray(alpha.data), (*outer, *inner)).reshape(-1, *inner)
        merged = Value.plain(reshaped(x.tensor, (len(repeated), *x.tensor.shape[-3:])))
        y = merged.apply(
            "PRELU", Tensor(repeated.shape, alpha.format, data=repeated), format=format
        )
        return Value(reshaped(y.tensor, x.tensor.shape), x.layout)
    if x.rank > 1 and alpha.shape[0] == 1:  # Delegates expect no batch axis here.
        alpha = reshaped(alpha, alpha.shape[1:])
    return x.apply("PRELU", alpha, format=format)


def _batch_normalization(call: NodeCall) -> Value:
    gain, offset, mean, variance = map(call.constant, range(1, 5))
    factors = gain / np.sqrt(variance + call.attributes.get("epsilon", 1e-5))
    return _scaled(call, call.input(), factors, offset - mean * factors)


def _scaled(call: NodeCall, x: Value, factors: Array, shifts: Array) -> Value:
    """In integers, this is a depthwise convolution, whose channel scales are the exact factors."""
    encoding = x.tensor.encoding
    if not encoding:
        by_channel = (-1, *[1] * (x.rank - 2))
        return x * factors.reshape(by_channel) + shifts.reshape(by_channel)
    if encoding.dtype == "uint8":
        raise Unwritable("TFLite has no scale for each channel in uint8")
    for_bias = np.abs(shifts) / (encoding.scale * LARGEST_QUANTIZED_BIAS)
    scale = np.maximum(np.abs(factors) / 127, for_bias).clip(SMALLEST_SCALE).astype(np.float32)
    integers = np.rint(factors / scale).astype(np.int8).reshape(-1, 1, 1, 1)
    bias = np.rint(shifts / (scale.astype(float) * encoding.scale))
    weights = Weights(integers, bias, scale, np.zeros(len(scale), np.int8))
    image = x if x.rank == 4 else x.reshape((*x.shape[:2], 1, math.prod(x.shape[2:])))
    geometry = Geometry.unpadded((1, 1), image.shape[2:])
    return convolve(image, weights, geometry, call.format).reshape(x.shape)


CONVERTERS: dict[str, Converter] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Einsum": _einsum,
    "PRelu": _prelu,
    "BatchNormalization": _batch_normalization,
}
