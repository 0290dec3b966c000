"""Operators as an NPU runs them: integers, fixed-point multipliers, shifts and look-up tables.

Floats appear only where a compiler would use them, to make multipliers and tables. This shares no
code with quantkit, so that the two cannot be wrong in the same way.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

SHIFT = 40


class Quantized(NamedTuple):
    integers: np.ndarray
    scale: float
    zero: int

    @property
    def centred(self):
        return self.integers.astype(np.int64) - self.zero


def fixed(multiplier):
    return round(multiplier * 2**SHIFT)


def settle(scaled, out):
    """From fixed point to the codes of `out`."""
    return np.clip(((scaled + 2 ** (SHIFT - 1)) >> SHIFT) + out.zero, 0, 255).astype(np.int64)


def requantize(sums, scale, out, negative_slope=1.0, ceiling=math.inf):
    sums = sums.astype(object)
    ratio = scale / out.scale
    scaled = np.where(sums < 0, sums * fixed(ratio * negative_slope), sums * fixed(ratio))
    return settle(np.minimum(scaled, fixed(min(ceiling / out.scale, 1e6))), out)


def windows(x, kernel, stride=1, pad=0, dilation=1, fill=0):
    """For each tap, the values under it."""
    padded = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * len(kernel), constant_values=fill)
    spans = [n - (k - 1) * dilation for n, k in zip(padded.shape[2:], kernel, strict=True)]
    for tap in itertools.product(*map(range, kernel)):
        cuts = [
            slice(t * dilation, t * dilation + n, stride) for t, n in zip(tap, spans, strict=True)
        ]
        yield tap, padded[(..., *cuts)]


def convolve(x, w, bias, groups=1, **window):
    sums = 0
    for tap, values in windows(x, w.shape[2:], **window):
        values = values.reshape(len(x), groups, -1, *values.shape[2:])
        taps = w[(..., *tap)].reshape(groups, len(w) // groups, -1)
        sums = sums + np.einsum("ngi...,goi->ngo...", values, taps)
    sums = sums.reshape(len(x), len(w), *sums.shape[3:])
    return sums + bias.reshape((-1,) + (1,) * (x.ndim - 2))


def convolve_transposed(x, w, bias, stride):
    sizes = [(n - 1) * stride + k for n, k in zip(x.shape[2:], w.shape[2:], strict=True)]
    sums = np.zeros((len(x), w.shape[1], *sizes), np.int64)
    for row, column in itertools.product(*map(range, w.shape[2:])):
        part = np.einsum("nihw,io->nohw", x, w[..., row, column])
        sums[..., row::stride, column::stride][..., : x.shape[2], : x.shape[3]] += part
    return sums + bias[:, None, None]


def add(a, b, out, sign=1):
    first, second = (x.centred.astype(object) * fixed(x.scale / out.scale) for x in (a, b))
    return settle(first + sign * second, out)


def look_up(function, x, out):
    table = [round(function((code - x.zero) * x.scale) / out.scale) for code in range(256)]
    return np.clip(np.array(table) + out.zero, 0, 255)[x.integers]


def softmax(x, out):
    table = np.array([round(math.exp(-gap * x.scale) * 2**20) for gap in range(256)])
    powers = table[x.centred.max(-1, keepdims=True) - x.centred].astype(object)
    return settle(powers * fixed(1 / out.scale) // powers.sum(-1, keepdims=True), out)


def upsample_twice_linearly(x, out):
    sums = x.centred
    for axis in (2, 3):
        places = np.arange(2 * sums.shape[axis])
        other = np.clip(places // 2 + 2 * (places % 2) - 1, 0, sums.shape[axis] - 1)
        sums = 3 * sums.take(places // 2, axis) + sums.take(other, axis)
    return requantize(sums, x.scale / 16, out)
