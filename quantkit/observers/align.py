"""Line an activation function's output codes up with its input codes.

A function of one 8-bit tensor has just 256 results. Where the output's codes fall on the results
that matter, rounding a second time adds next to nothing.
"""

from collections.abc import Sequence

import numpy as np

from quantkit.observers.distribution import Distribution
from quantkit.observers.methods.auto import ConsumerInput
from quantkit.quant.encoding import Encoding
from quantkit.quant.spec import QuantSpec
from quantkit.utils.arrays import Array

MOST_ALIGNED_BITS = 8  # with more, a table of all results is large, and the gain is tiny
STRETCHES = np.geomspace(0.8, 1.3, 97)


def aligned(
    start: Encoding,
    tables: Sequence[tuple[Encoding, ConsumerInput]],
    clip_penalty: float,
    spec: QuantSpec,
) -> Encoding:
    """`tables`: for each function whose result takes this encoding, its input's, and the input."""
    levels, steps = np.arange(spec.qmin, spec.qmax + 1), spec.steps
    results = [
        consumer_input.function(before.dequantize(levels)) for before, consumer_input in tables
    ]
    weights = np.concatenate(
        [_level_weights(before, levels, consumer_input.seen) for before, consumer_input in tables]
    )
    straight = [abs(table[-1] - table[-2]) for table in results]  # As in a Swish's upper part.
    tried = np.array([start.scale, *straight, *start.scale * STRETCHES], np.float32)
    scales = np.repeat(tried[tried > start.scale / 2], 2)
    zeros = (-start.low / scales.astype(float) + 1e-6).astype(int) + np.arange(len(scales)) % 2
    zeros = zeros.clip(0, steps) - spec.avoid_middle_zero_point * (zeros == spec.levels // 2)
    exact = np.concatenate(results) / scales[:, None] + zeros[:, None]
    inside = exact.clip(0, steps)
    errors = ((np.rint(inside) - inside) ** 2 + clip_penalty * (exact - inside) ** 2) @ weights
    best = (errors * scales.astype(float) ** 2).argmin()
    return Encoding(float(scales[best]), int(zeros[best]) + spec.qmin, spec.dtype)


def _level_weights(encoding: Encoding, levels: Array, seen: Distribution) -> Array:
    if not seen.values.size:
        return np.zeros(len(levels))
    edges = encoding.dequantize(levels[:-1] + 0.5)
    below = np.interp(edges, seen.values, np.cumsum(seen.mass) - seen.mass / 2, 0, seen.mass.sum())
    return np.asarray(np.diff(below, prepend=0, append=seen.mass.sum()))
