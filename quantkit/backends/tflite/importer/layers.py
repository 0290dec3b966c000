"""Convolutions, pools, fully connected layers and matrix products."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.call import Call, Converter
from quantkit.backends.tflite.importer.contents import encoding_of
from quantkit.backends.tflite.importer.schema import SAME
from quantkit.backends.tflite.importer.values import IMAGE_RANK, Value, channels_first, plain
from quantkit.errors import QuantkitError
from quantkit.quant.encoding import QuantizedArray

NCHW = channels_first(IMAGE_RANK)
LARGEST_WINDOW = 2**16  # along one axis
MEDIAPIPE_TRANSPOSE_CONV = "custom 'Convolution2DTransposeBias'"
MEDIAPIPE_SAME = 1


def _conv(weight_layout: tuple[int, ...], call: Call) -> Value:
    """`weight_layout` brings the weight into ONNX's order: outputs, inputs, and the kernel."""
    x, weight = (
        call.input().to(channels_first(len(weight_layout))),
        call.input(1).stored(weight_layout),
    )
    _, group_size, *kernel = call.draft.shape(weight)
    dilations = [call.option(f"dilation{side}Factor") or 1 for side in "DHW"[-len(kernel) :]]
    window = _window(call, x, kernel, dilations)
    groups = x.shape[-1] // group_size
    return x.apply("Conv", weight, _bias(call, weight), dilations=dilations, group=groups, **window)


def _pool(op: str, call: Call) -> Value:
    x, kernel = call.input().to(NCHW), [call.option("filterHeight"), call.option("filterWidth")]
    window = _window(call, x, kernel, [1, 1])
    if tuple(kernel) == x.shape[1:3] and not any(window["pads"]):
        return x.apply(f"Global{op}")
    return x.apply(op, **window)


def _window(call: Call, x: Value, kernel: list[int], dilations: list[int]) -> dict[str, Any]:
    strides = np.array([call.option(f"stride{side}") for side in "DHW"[-len(kernel) :]])
    extent = (np.array(kernel) - 1) * dilations + 1
    if min(*strides, *kernel, *dilations) < 1 or extent.max() > LARGEST_WINDOW:
        raise ValueError("an impossible window")
    total = _padding(call, np.array(x.shape[1:-1]), extent, strides)
    pads = [*total // 2, *total - total // 2]
    return {"kernel_shape": kernel, "strides": strides.tolist(), "pads": list(map(int, pads))}


def _padding(call: Call, sizes: Array, extent: Array, strides: Array) -> Array:
    """Return the padding of each axis, for both sides together."""
    if call.option("padding") != SAME:
        return np.zeros_like(sizes)
    return np.asarray(((sizes - 1) // strides * strides + extent - sizes).clip(0))


def _transpose_conv(call: Call) -> Value:
    strides, sizes = (
        np.array([call.option("strideH"), call.option("strideW")]),
        call.constant(0)[1:3],
    )
    before = _padding(call, sizes, np.array(call.input(1).shape[1:3]), strides) // 2
    return _spread(call, call.input(2), strides, before, sizes)


def _mediapipe_transpose_conv(call: Call) -> Value:
    padding, *strides = call.option("custom")[:12].view("<i4")
    x, strides = call.input(), np.array(strides[::-1])
    last, kernel = np.array(x.shape[1:3]) - 1, np.array(call.input(1).shape[1:3])
    total = (kernel - last % strides - 1).clip(0) * (padding == MEDIAPIPE_SAME)
    return _spread(call, x, strides, total // 2, last * strides + kernel - total)


def _spread(call: Call, x: Value, strides: Array, before: Array, sizes: Array) -> Value:
    """Add a transposed convolution whose result has these sizes."""
    kernel, weight = call.input(1).shape[1:3], call.input(1).stored((3, 0, 1, 2))
    after = (np.array(x.shape[1:3]) - 1) * strides + kernel - before - sizes
    if strides.min() < 1 or (-after >= strides).any():
        raise ValueError("an impossible window")
    return x.to(NCHW).apply(
        "ConvTranspose",
        weight,
        _bias(call, weight),
        kernel_shape=kernel,
        strides=strides.tolist(),
        pads=[*before.tolist(), *after.clip(0).tolist()],
        output_padding=(-after).clip(0).tolist() if after.min() < 0 else None,
    )


def _bias(call: Call, weight: str) -> str | None:
    """An integer bias has the scale of the products, whatever the file says."""
    draft, is_later = call.draft, call.operator.code == "TRANSPOSE_CONV"
    data, index = (2, 3) if is_later else (0, 2)
    if not call.has(index):
        return None
    bias, source = call.input(index), call.operator.inputs[data]
    if bias.dtype.kind == "f":
        return draft.reshaped(bias.plain(), (bias.size,))
    encoding = encoding_of(source) if source else None
    if encoding is None:
        raise ValueError("an integer bias for float data")
    rounded = draft.integers.get(weight) or draft.encodings[draft.before_views(weight)]
    scale = np.asarray(rounded.scale * np.float32(encoding.scale), np.float32)
    integers = call.constant(index).ravel()
    stored = QuantizedArray(integers, scale, np.zeros_like(scale, np.int32))
    narrow = replace(stored, integers=integers.astype(np.int32))  # ONNX cannot dequantize int64.
    return draft.stored(narrow if (narrow.integers == integers).all() else stored.values())


def _fully_connected(call: Call) -> Value:
    if call.option("weightsFormat"):
        raise QuantkitError("its weights are shuffled for one kernel. Convert the model again.")
    given, weights, draft = call.input(), call.input(1), call.draft
    outputs, inputs = weights.shape
    rows = given.size // inputs
    x = given.origin or given
    x = x if x.shape[-1:] == (inputs,) or rows == x.shape[0] else given
    if x.rank > 2 and x.shape[-1] == inputs and (rows > 1 or call.option("keepNumDims")):
        weight = weights.stored((1, 0))
        y = draft.op("MatMul", x.plain(), weight)
        bias = _bias(call, weight)
        y = draft.op("Add", y, bias) if bias else y
    else:
        if x.rank > 2 and x.shape[0] == rows and x.layout[0] == 0 and weights.is_constant:
            # The image is flattened as it is stored, and the weight's columns move in its place.
            weights = weights.reshape((outputs, *x.shape[1:])).transpose(x.layout)
            weights, x = weights.reshape((outputs, inputs)), x.transpose(x.layout)
        weight, data = weights.plain(), x.reshape((rows, inputs)).plain()
        y = draft.op("Gemm", data, weight, _bias(call, weight), transB=1)
    shape = (*given.shape[:-1], outputs) if call.option("keepNumDims") else (rows, outputs)
    return Value.of(draft, y).reshape(shape)


def _batch_matmul(call: Call) -> Value:
    operands = []
    for x, option in zip(call.inputs(), ("adjX", "adjY"), strict=True):
        *batch, rows, columns = plain(x.rank)
        operands.append(x.stored((*batch, columns, rows)) if call.option(option) else x.plain())
    return Value.of(call.draft, call.draft.op("MatMul", *operands))


CONVERTERS: dict[str, Converter] = {
    "CONV_2D": partial(_conv, NCHW),
    "DEPTHWISE_CONV_2D": partial(_conv, (3, 0, 1, 2)),
    "CONV_3D": partial(_conv, (4, 3, 0, 1, 2)),
    "TRANSPOSE_CONV": _transpose_conv,
    MEDIAPIPE_TRANSPOSE_CONV: _mediapipe_transpose_conv,
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
}
