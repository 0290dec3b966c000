"""A layer's weight and bias as integers (Jacob et al. 2018), and rounding to nearest.

The bias is int32, with zero point 0 and scale = input scale x weight scale, unless the target keeps
it in float.
"""

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.graph.network import Network, Node
from quantkit.graph.queries import weight_axis
from quantkit.quant.encoding import UINT8, Encoding, Encodings, QuantizedArray, QuantSpec

# Half of int32's range: the accumulator needs the other half for the products.
LARGEST_QUANTIZED_BIAS = 2.0**30
TRIES = 8  # ranges, for a weight with few bits


@dataclass(frozen=True)
class Layer:
    """A node that multiplies data by a constant weight."""

    node: Node
    bias: str | None
    output: str  # the tensor after the bias, which for a MatMul is a separate Add
    spec: QuantSpec = UINT8
    scale_count: int = 1  # number of weight scales; each covers an equal channel slice

    @property
    def data(self) -> str:
        return self.node.inputs[0]

    @property
    def weight(self) -> str:
        return self.node.inputs[1]


@dataclass(frozen=True)
class WeightScales:
    """A scale and a zero point for each of the `layer.scale_count` channel slices of a weight.

    An argument named `slices` has one row of weights for each scale.
    """

    layer: Layer
    data: Encoding  # of the layer's input
    scale: Array
    zero_point: Array

    @classmethod
    def of(
        cls, layer: Layer, data: Encoding, lows: Array, highs: Array, bias: Array | None
    ) -> Self:
        """Fit the scales to these ranges. To try several sets at once, give them a first axis."""
        return cls.limited(layer, data, *layer.spec.fit(lows, highs), bias)

    @classmethod
    def limited(
        cls, layer: Layer, data: Encoding, scale: Array, zero_point: Array, bias: Array | None
    ) -> Self:
        """Raise the scales where the bias would overflow int32, or where the target needs it."""
        if bias is not None and not layer.spec.float_bias:
            largest = np.abs(bias).reshape(layer.scale_count, -1).max(axis=1, initial=0)
            scale = np.maximum(scale, largest.astype(float) / (data.scale * LARGEST_QUANTIZED_BIAS))
        scale = scale.clip(scale.max(axis=-1, keepdims=True) / layer.spec.max_scale_ratio)
        return cls(layer, data, layer.spec.allowed_scale(scale).astype(np.float32), zero_point)

    def rounded(self, slices: Array) -> Array:
        """Return the nearest integers."""
        integers = np.rint(slices / self.scale[:, None]) + self.zero_point[:, None]
        return np.asarray(integers.clip(self.layer.spec.qmin, self.layer.spec.qmax))

    def dequantized(self, slices: Array) -> Array:
        """Return the values that these integers stand for."""
        return np.asarray((slices - self.zero_point[:, None]) * self.scale[:, None])

    def errors(self, slices: Array) -> Array:
        """Return the squared error of each slice, after rounding to nearest."""
        return np.asarray(np.square(self.dequantized(self.rounded(slices)) - slices).sum(axis=1))

    def to_nearest(self, network: Network) -> Encodings:
        """Return the encodings of the layer's own weight and bias, rounded to nearest."""
        layer, axis = self.layer, weight_axis(self.layer.node)
        shape = np.moveaxis(network.constants[layer.weight], axis, 0).shape
        integers = np.moveaxis(self.rounded(weight_slices(network, layer)).reshape(shape), 0, axis)
        bias = network.constants[layer.bias] if layer.bias else None
        return self.stored(integers, bias).with_arrays(network.stored)

    def stored(self, integers: Array, bias: Array | None) -> Encodings:
        """Return the encodings of the weight, given as `integers`, and of the float `bias`."""
        layer, spec = self.layer, self.layer.spec
        axis = weight_axis(layer.node) % max(integers.ndim, 1)
        scale, zero_point = self.scale.squeeze(), self.zero_point.squeeze()
        if scale.size > 1:  # A file has one scale for the tensor, or one for each channel.
            channels_per_slice = integers.shape[axis] // scale.size
            scale = scale.repeat(channels_per_slice)
            zero_point = zero_point.repeat(channels_per_slice)
        weight = QuantizedArray(
            integers.astype(spec.dtype), scale, zero_point, axis, bits=spec.partial_bits
        )
        constants = {layer.weight: weight}
        if layer.bias and bias is not None:
            constants[layer.bias] = self._stored_bias(bias, scale)
        return Encodings(constants=constants)

    def _stored_bias(self, bias: Array, weight_scale: Array) -> QuantizedArray:
        if self.layer.spec.float_bias:
            return QuantizedArray.in_float(bias)
        scale, limits = np.asarray(weight_scale * np.float32(self.data.scale)), np.iinfo(np.int32)
        integers = np.rint(bias / scale.astype(float)).clip(limits.min, limits.max)
        return QuantizedArray(np.asarray(integers, np.int32), scale, np.zeros_like(scale, np.int32))


def weight_slices(network: Network, layer: Layer, by_channel: bool = False) -> Array:
    """Return a row of weights for each of the layer's scales, or for each output channel."""
    weight = np.moveaxis(network.constants[layer.weight], weight_axis(layer.node), 0)
    return weight.reshape(len(weight) if by_channel else layer.scale_count, -1)


def round_to_nearest(network: Network, layer: Layer, data: Encoding) -> Encodings:
    """Quantize a layer by rounding to nearest, over the min/max range of its weight.

    With few bits or power-of-two scales, the range is the one with the least squared error.
    """
    bias = network.constants[layer.bias] if layer.bias else None
    slices = weight_slices(network, layer)
    lows, highs = slices.min(axis=1, initial=0), slices.max(axis=1, initial=0)

    def scales_for(fraction: Array | int) -> WeightScales:
        return WeightScales.of(layer, data, lows * fraction, highs * fraction, bias)

    fractions = layer.spec.weight_fractions(TRIES)
    if fractions is None:
        scales = scales_for(1)
    else:
        errors = [scales_for(fraction).errors(slices) for fraction in fractions]  # tries x scales
        scales = scales_for(fractions[np.argmin(errors, axis=0)])
    return scales.to_nearest(network)
