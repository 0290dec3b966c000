"""A function of uint8 values as convolutions, for NPUs that cannot look it up in a table.

A 1x1 convolution with saturation is a ramp. A sum of ramps is a broken line, which can follow any
function to a fraction of a step.
"""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.converters.layers import Weights, convolve
from quantkit.backends.tflite.converters.node_call import Geometry
from quantkit.backends.tflite.values import Value
from quantkit.graph.cut import Function
from quantkit.quant.encoding import Encoding

LEVELS = np.arange(256)
ONE, LARGEST_WEIGHT = 128, 127  # as integers; a signed weight has the zero point `ONE`
MOST_ERROR = 0.3  # in steps of the result, before that is rounded


@dataclass(frozen=True)
class _BrokenLine:
    """`start + unit * sum(weight * max(level - knot, 0))`, in steps of the result."""

    start: float
    unit: float
    knots: list[int]
    weights: list[int]


def saturated_ramp(x: Value, slope: float, offset: float, result: Encoding) -> Value:
    """Return `x * slope + offset`, which only the range of `result` clamps."""
    data = x.tensor.encoding
    assert data
    image = x if x.rank == 4 else _as_one_channel(x)
    channels, scale = image.shape[1], abs(slope) / LARGEST_WEIGHT
    values = np.full((channels, 1, 1, 1), ONE + np.sign(slope) * LARGEST_WEIGHT)
    bias = np.full(channels, offset / (scale * data.scale))
    return _pointwise(image, values, bias, scale, ONE, result).reshape(x.shape)


def broken_line(x: Value, function: Function, result: Encoding) -> Value:
    """One convolution makes a ramp for each knot, without rounding. A second one adds them up."""
    data = x.tensor.encoding
    assert data
    steps = function(data.dequantize(LEVELS)).astype(float) / result.scale
    line = _fitted(steps.clip(-result.zero_point, LEVELS[-1] - result.zero_point))
    ones = np.full((len(line.knots), 1, 1, 1), ONE)
    shifts = (data.zero_point - np.array(line.knots)) * ONE
    ramps = _pointwise(_as_one_channel(x), ones, shifts, 1 / ONE, 0, replace(data, zero_point=0))
    weights = ONE + np.reshape(line.weights, (1, -1, 1, 1))
    scale, start = line.unit * result.scale / data.scale, np.array([line.start / line.unit])
    return _pointwise(ramps, weights, start, scale, ONE, result).reshape(x.shape)


def _fitted(steps: Array) -> _BrokenLine:
    """From each knot, take the slope that stays close to the function for the most levels."""
    slopes = np.append(np.diff(steps), 0)
    unit = max(np.ptp(slopes), MOST_ERROR) / (LARGEST_WEIGHT - 1)
    choices = np.arange(-LARGEST_WEIGHT, LARGEST_WEIGHT + 1)
    knots, weights = list[int](), list[int]()
    knot, height = 0, steps[0]
    while knot < LEVELS[-1]:
        lines = height + unit * np.outer(sum(weights) + choices, LEVELS[1 : len(LEVELS) - knot])
        errors = np.maximum.accumulate(np.abs(lines - steps[knot + 1 :]), axis=1)
        length = max((errors <= MOST_ERROR).sum(axis=1).max(), 1)
        best = errors[:, length - 1].argmin()
        if choices[best] or not knots:
            knots.append(knot)
            weights.append(int(choices[best]))
        knot, height = knot + length, lines[best, length - 1]
    return _BrokenLine(steps[0], unit, knots, weights)


def _as_one_channel(x: Value) -> Value:
    """An NPU keeps each channel's rows together, so this moves no data there."""
    width = x.shape[-1] if x.rank else 1
    return x.reshape((1, 1, x.tensor.size // width, width))


def _pointwise(
    image: Value, values: Array, bias: Array, scale: float, zero_point: int, result: Encoding
) -> Value:
    stored = np.asarray(scale, np.float32), np.asarray(zero_point, np.uint8)
    weights = Weights(values.astype(np.uint8), np.rint(bias), *stored)
    return convolve(image, weights, Geometry.unpadded((1, 1), image.shape[2:]), result)
