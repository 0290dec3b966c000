"""Line an activation function's output codes up with its input codes.

A function of one 8-bit tensor has just 256 results. Where the output's codes fall on the results
that matter, rounding a second time adds next to nothing.
"""

from collections.abc import Sequence

import numpy as np

from quantkit.arithmetic import STEPS, Encoding, Grid
from quantkit.arrays import Array
from quantkit.observe.distribution import Distribution
from quantkit.observe.observers.reader import Reading

STRETCHES = np.geomspace(0.8, 1.3, 97)


def aligned(
    start: Encoding, tables: Sequence[tuple[Encoding, Reading]], caution: float, grid: Grid
) -> Encoding:
    """`tables`: for each function whose result takes this encoding, its input's, and the input."""
    results = [reading.function(before.decode(np.arange(STEPS + 1))) for before, reading in tables]
    weights = np.concatenate([_code_weights(before, reading.seen) for before, reading in tables])
    straight = [abs(table[-1] - table[-2]) for table in results]  # As in a Swish's upper part.
    tried = np.array([start.scale, *straight, *start.scale * STRETCHES], np.float32)
    scales = np.repeat(tried[tried > start.scale / 2], 2)
    zeros = (-start.low / scales.astype(float) + 1e-6).astype(int) + np.arange(len(scales)) % 2
    zeros = zeros.clip(0, STEPS) - grid.avoid_middle * (zeros == (STEPS + 1) // 2)
    exact = np.concatenate(results) / scales[:, None] + zeros[:, None]
    inside = exact.clip(0, STEPS)
    errors = ((np.rint(inside) - inside) ** 2 + caution * (exact - inside) ** 2) @ weights
    best = (errors * scales.astype(float) ** 2).argmin()
    return Encoding(float(scales[best]), int(zeros[best]))


def _code_weights(encoding: Encoding, seen: Distribution) -> Array:
    if not seen.values.size:
        return np.zeros(STEPS + 1)
    edges = encoding.decode(np.arange(STEPS) + 0.5)
    below = np.interp(
        edges, seen.values, np.cumsum(seen.weights) - seen.weights / 2, 0, seen.weights.sum()
    )
    return np.asarray(np.diff(below, prepend=0, append=seen.weights.sum()))
