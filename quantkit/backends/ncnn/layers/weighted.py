"""ncnn's layers that have weights."""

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
    """Keys from 10 up are for the height, and default to those for the width."""
    window: dict[str, Any] = {}
    for name, key, default in (("kernel_shape", 1, 0), ("dilations", 2, 1), ("strides", 3, 1)):
        across = layer.whole(key, default)
        window[name] = [layer.whole(key + 10, across), across][-rank:]
        if min(window[name]) < 1:
            raise QuantkitError(f"its {name} are {window[name]}.")
    left = layer.whole(4)
    top, right = layer.whole(14, left), layer.whole(15, left)
    pads = [top, left, layer.whole(16, top), right][2 - rank :: 3 - rank]
    return window | ({"auto_pad": SAME_PADDINGS[left]} if left in SAME_PADDINGS else {"pads": pads})


def _parameters(at: LayerContext, bias_key: int, size_key: int) -> list[Array]:
    if at.layer.whole(8):
        raise QuantkitError("it is already quantized. Give the float model instead.")
    weight = at.weights.tagged(at.layer.whole(size_key))
    return [weight, at.weights.plain(at.layer.whole(0))] if at.layer.whole(bias_key) else [weight]


def _convolution(at: LayerContext, x: str, *, rank: int = 2) -> str:
    layer, graph, window = at.layer, at.graph, _window(at.layer, rank)
    weight, *bias = _parameters(at, 5, 6)
    weight = weight.reshape(layer.whole(0), -1, *window["kernel_shape"])
    if (fill := layer.number(18)) and any(pads := window.get("pads", [1])):
        x = graph.op("Pad", x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]], fill)
        del window["pads"]
    is_flat = at.rank(x) == 2
    x = graph.op("Unsqueeze", x, list(range(2, rank + 2))) if is_flat else x
    y = graph.op("Conv", x, weight, *bias, node=layer.name, group=layer.whole(7, 1), **window)
    y = fused_activation(at, y)
    return graph.op("Flatten", y) if is_flat else y


def _deconvolution(at: LayerContext, x: str) -> str:
    layer, window, groups = at.layer, _window(at.layer, 2), at.layer.whole(7, 1)
    weight, *bias = _parameters(at, 5, 6)
    kernel, outputs, right = window["kernel_shape"], layer.whole(0) // groups, layer.whole(18)
    weight = (
        weight.reshape(groups, outputs, -1, *kernel).swapaxes(1, 2).reshape(-1, outputs, *kernel)
    )
    window |= {"group": groups, "output_padding": [layer.whole(19, right), right]}
    return fused_activation(
        at, at.graph.op("ConvTranspose", x, weight, *bias, node=layer.name, **window)
    )


def _inner_product(at: LayerContext, x: str) -> str:
    (weight, *bias), graph = _parameters(at, 1, 2), at.graph
    weight = weight.reshape(at.layer.whole(0), -1)
    if at.rank(x) == 3 and graph.shape(x)[2] == weight.shape[1]:  # It works on each row.
        y = graph.op("MatMul", x, weight.T.copy(), node=at.layer.name)
        return fused_activation(at, graph.op("Add", y, *bias) if bias else y)
    flat = x if at.rank(x) == 2 else graph.op("Flatten", x)
    return fused_activation(at, graph.op("Gemm", flat, weight, *bias, node=at.layer.name, transB=1))


def _by_channel(at: LayerContext, x: str, count: int) -> Array:
    return at.weights.plain(count).reshape((-1,) + (1,) * (at.rank(x) - 2))


def _batch_norm(at: LayerContext, x: str) -> str:
    gain, mean, variance, offset = (at.weights.plain(at.layer.whole(0)) for _ in range(4))
    given = (x, gain, offset, mean, variance)
    return at.graph.op("BatchNormalization", *given, epsilon=at.layer.number(1))


def _scale(at: LayerContext, x: str, gains: str = "") -> str:
    if (count := at.layer.whole(0)) == REST:
        shape = [-1] + [1] * (at.rank(x) - 2)
        return at.graph.op("Mul", x, at.graph.op("Reshape", gains, shape))
    y = at.graph.op("Mul", x, _by_channel(at, x, count))
    return at.graph.op("Add", y, _by_channel(at, x, count)) if at.layer.whole(1) else y


def _memory_data(at: LayerContext) -> str:
    sizes = [size for key in (2, 11, 1, 0) if (size := at.layer.whole(key))]
    read = at.weights.plain if at.layer.whole(21, 1) else at.weights.tagged
    return at.graph.constant(read(math.prod(sizes)).reshape(1, *sizes or [1]))


CONVERTERS: dict[str, Converter] = {
    "BatchNorm": _batch_norm,
    "Bias": lambda at, x: at.graph.op("Add", x, _by_channel(at, x, at.layer.whole(0))),
    "Convolution": _convolution,
    "Convolution1D": partial(_convolution, rank=1),
    "ConvolutionDepthWise": _convolution,
    "ConvolutionDepthWise1D": partial(_convolution, rank=1),
    "Deconvolution": _deconvolution,
    "DeconvolutionDepthWise": _deconvolution,
    "InnerProduct": _inner_product,
    "MemoryData": _memory_data,
    "PReLU": lambda at, x: at.graph.op("PRelu", x, _by_channel(at, x, at.layer.whole(0))),
    "Scale": _scale,
}
