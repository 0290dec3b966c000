"""Converters for ncnn's layers that have weights."""

import math
from functools import partial
from typing import Any

from quantkit.backends.ncnn.layers.converter import REST, Converter, LayerContext
from quantkit.backends.ncnn.layers.elementwise import fused_activation
from quantkit.backends.ncnn.param_file import NcnnLayer
from quantkit.errors import QuantkitError
from quantkit.utils.arrays import Array

SAME_PADDINGS = {-233: "SAME_UPPER", -234: "SAME_LOWER"}


def _window(layer: NcnnLayer, rank: int) -> dict[str, Any]:
    """Return a convolution's ONNX window attributes.

    Keys from 10 up are for the height, and they default to the values for the width.
    """
    window: dict[str, Any] = {}
    for name, key, default in (("kernel_shape", 1, 0), ("dilations", 2, 1), ("strides", 3, 1)):
        for_width = layer.integer(key, default)
        window[name] = [layer.integer(key + 10, for_width), for_width][-rank:]
        if min(window[name]) < 1:
            raise QuantkitError(f"its {name} are {window[name]}.")
    left = layer.integer(4)
    top, right = layer.integer(14, left), layer.integer(15, left)
    pads = [top, left, layer.integer(16, top), right][2 - rank :: 3 - rank]
    return window | ({"auto_pad": SAME_PADDINGS[left]} if left in SAME_PADDINGS else {"pads": pads})


def _parameters(context: LayerContext, bias_key: int, size_key: int) -> list[Array]:
    if context.layer.integer(8):
        raise QuantkitError("it is already quantized. Give the float model instead.")
    weight = context.weights.tagged(context.layer.integer(size_key))
    return (
        [weight, context.weights.plain(context.layer.integer(0))]
        if context.layer.integer(bias_key)
        else [weight]
    )


def _convolution(context: LayerContext, x: str, *, rank: int = 2) -> str:
    layer, graph, window = context.layer, context.graph, _window(context.layer, rank)
    weight, *bias = _parameters(context, 5, 6)
    weight = weight.reshape(layer.integer(0), -1, *window["kernel_shape"])
    if (fill := layer.number(18)) and any(pads := window.get("pads", [1])):
        x = graph.op("Pad", x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]], fill)
        del window["pads"]
    is_flat = context.rank(x) == 2
    x = graph.op("Unsqueeze", x, list(range(2, rank + 2))) if is_flat else x
    y = graph.op("Conv", x, weight, *bias, node=layer.name, group=layer.integer(7, 1), **window)
    y = fused_activation(context, y)
    return graph.op("Flatten", y) if is_flat else y


def _deconvolution(context: LayerContext, x: str) -> str:
    layer, window, groups = context.layer, _window(context.layer, 2), context.layer.integer(7, 1)
    weight, *bias = _parameters(context, 5, 6)
    kernel, outputs, right = window["kernel_shape"], layer.integer(0) // groups, layer.integer(18)
    weight = (
        weight.reshape(groups, outputs, -1, *kernel).swapaxes(1, 2).reshape(-1, outputs, *kernel)
    )
    window |= {"group": groups, "output_padding": [layer.integer(19, right), right]}
    return fused_activation(
        context, context.graph.op("ConvTranspose", x, weight, *bias, node=layer.name, **window)
    )


def _inner_product(context: LayerContext, x: str) -> str:
    (weight, *bias), graph = _parameters(context, 1, 2), context.graph
    weight = weight.reshape(context.layer.integer(0), -1)
    # The layer applies to each row.
    if context.rank(x) == 3 and graph.shape(x)[2] == weight.shape[1]:
        y = graph.op("MatMul", x, weight.T.copy(), node=context.layer.name)
        return fused_activation(context, graph.op("Add", y, *bias) if bias else y)
    flat = x if context.rank(x) == 2 else graph.op("Flatten", x)
    return fused_activation(
        context, graph.op("Gemm", flat, weight, *bias, node=context.layer.name, transB=1)
    )


def _by_channel(context: LayerContext, x: str, count: int) -> Array:
    return context.weights.plain(count).reshape((-1,) + (1,) * (context.rank(x) - 2))


def _batch_norm(context: LayerContext, x: str) -> str:
    gain, mean, variance, offset = (
        context.weights.plain(context.layer.integer(0)) for _ in range(4)
    )
    inputs = (x, gain, offset, mean, variance)
    return context.graph.op("BatchNormalization", *inputs, epsilon=context.layer.number(1))


def _scale(context: LayerContext, x: str, gains: str = "") -> str:
    if (count := context.layer.integer(0)) == REST:
        shape = [-1] + [1] * (context.rank(x) - 2)
        return context.graph.op("Mul", x, context.graph.op("Reshape", gains, shape))
    y = context.graph.op("Mul", x, _by_channel(context, x, count))
    return (
        context.graph.op("Add", y, _by_channel(context, x, count))
        if context.layer.integer(1)
        else y
    )


def _memory_data(context: LayerContext) -> str:
    sizes = [size for key in (2, 11, 1, 0) if (size := context.layer.integer(key))]
    read = context.weights.plain if context.layer.integer(21, 1) else context.weights.tagged
    return context.graph.constant(read(math.prod(sizes)).reshape(1, *sizes or [1]))


CONVERTERS: dict[str, Converter] = {
    "BatchNorm": _batch_norm,
    "Bias": lambda context, x: context.graph.op(
        "Add", x, _by_channel(context, x, context.layer.integer(0))
    ),
    "Convolution": _convolution,
    "Convolution1D": partial(_convolution, rank=1),
    "ConvolutionDepthWise": _convolution,
    "ConvolutionDepthWise1D": partial(_convolution, rank=1),
    "Deconvolution": _deconvolution,
    "DeconvolutionDepthWise": _deconvolution,
    "InnerProduct": _inner_product,
    "MemoryData": _memory_data,
    "PReLU": lambda context, x: context.graph.op(
        "PRelu", x, _by_channel(context, x, context.layer.integer(0))
    ),
    "Scale": _scale,
}
