"""A layer's weight and bias as integers."""

from dataclasses import dataclass

import numpy as np

from quantkit.arithmetic import Encoding, Encodings, Stored
from quantkit.arrays import Array
from quantkit.graph.network import Network
from quantkit.operators import weight_axis
from quantkit.targets.plan import Layer

# Half of int32's range: the accumulator needs the other half for the products.
LARGEST_BIAS_CODE = 2.0**30


@dataclass(frozen=True)
class Scales:
    """One scale and zero point for each of a layer's `scales` runs of output channels."""

    layer: Layer
    data: Encoding
    scale: Array
    zero_point: Array

    @classmethod
    def of(
        cls, layer: Layer, data: Encoding, lows: Array, highs: Array, bias: Array | None
    ) -> "Scales":
        """For these ranges, but wider where the bias would overflow int32."""
        scale, zero_point = layer.grid.fit(lows, highs)
        if bias is not None:
            largest = np.abs(bias).reshape(layer.scales, -1).max(axis=1, initial=0).astype(float)
            scale = np.maximum(scale, largest / (data.scale * LARGEST_BIAS_CODE))
        scale = scale.clip(scale.max() / layer.grid.max_scale_ratio)
        return cls(layer, data, scale.astype(np.float32), zero_point)

    def stored(self, codes: Array, bias: Array | None) -> Encodings:
        layer, axis = self.layer, weight_axis(self.layer.node) % max(codes.ndim, 1)
        scale, zero = (
            a.repeat(codes.shape[axis] // a.size) if a.size > 1 else a.reshape(())
            for a in (self.scale, self.zero_point)
        )
        constants = {layer.weight: Stored(codes.astype(layer.grid.dtype), scale, zero, axis)}
        if layer.bias and bias is not None:
            scale, limits = np.asarray(scale * np.float32(self.data.scale)), np.iinfo(np.int32)
            codes = np.rint(bias / scale.astype(float)).clip(limits.min, limits.max)
            constants[layer.bias] = Stored(
                np.asarray(codes, np.int32), scale, np.zeros_like(scale, np.int32)
            )
        return Encodings(constants=constants)


def rounded_to_nearest(network: Network, layer: Layer, data: Encoding) -> Encodings:
    """Over the weight's whole range."""
    weight, bias = network.constants[layer.weight], network.constants.get(layer.bias or "")
    turned = np.moveaxis(weight, axis := weight_axis(layer.node), 0)
    runs, grid = turned.reshape(layer.scales, -1), layer.grid
    scales = Scales.of(layer, data, runs.min(axis=1, initial=0), runs.max(axis=1, initial=0), bias)
    codes = np.rint(runs / scales.scale[:, None]) + scales.zero_point[:, None]
    codes = codes.clip(grid.least, grid.least + grid.steps).reshape(turned.shape)
    return scales.stored(np.moveaxis(codes, 0, axis), bias)
