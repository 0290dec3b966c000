"""Where TFLite's integer kernels overflow, stop the program, or lose precision."""

import math
from collections.abc import Sequence

import numpy as np

from quantkit.quant.encoding import Encoding

SUMMING = ("AVERAGE_POOL_2D", "MEAN", "SUM")
SMALLEST_SOFTMAX_SCALE = 2.0**-26
LARGEST_HARD_SWISH_RATIO = 128  # of the input's scale to the result's
RESIZE_UNIT = 2.0**-10  # of a pixel
BIASED_FACTORS = (1 / 32, 1 / 2)


def rounds_with_bias(data: object, result: object, slope: float = 1) -> bool:
    """Whether a kernel that multiplies 8-bit integers by `slope` pushes its results from zero.

    With a factor under 1/2 it rounds twice, and is off by about that factor on average. A mean over
    many values then keeps this error, while it removes the usual error of rounding.
    """
    if not (isinstance(data, Encoding) and isinstance(result, Encoding)):
        return False
    low, high = BIASED_FACTORS
    has_8_bits = data.dtype == result.dtype != "int16"
    return has_8_bits and low <= abs(slope) * data.scale / result.scale < high


def overflows(code: str, inputs: Sequence[Encoding], result: Encoding, terms: int) -> bool:
    """Whether the 32 bits of a kernel are too few. It adds up `terms` values for each result."""
    bits = np.iinfo(result.dtype).bits
    if code in SUMMING:
        return terms << bits >= 2**32
    if code == "MUL":
        return math.prod(max(-each.low, each.high) for each in inputs) / result.scale >= 2**30
    return code == "SOFTMAX" and inputs[0].scale <= SMALLEST_SOFTMAX_SCALE


def bilinear_drift(old: Sequence[int], new: Sequence[int], placement: dict[str, bool]) -> float:
    """Return by how many pixels the signed RESIZE_BILINEAR may miss a position, on both axes.

    It rounds the distance between two samples, and the error adds up along each axis.
    """
    corner, drift = int("alignCorners" in placement), 0.0
    for before, after in zip(old, new, strict=True):
        distance = (before - corner) / max(after - corner, 1) / RESIZE_UNIT
        error = abs(distance - round(distance)) * after
        error += round(distance) % 2 / 2 * ("halfPixelCenters" in placement)
        drift += error * RESIZE_UNIT * (before > 1)
    return drift
