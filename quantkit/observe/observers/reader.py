"""The range with the least error in what the tensor's readers make of it.

Before a Swish, all values under -7 give about 0, so they need no codes; before a Sigmoid, both
tails are flat.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.arithmetic import Grid
from quantkit.arrays import Array
from quantkit.observe.distribution import Distribution, Range
from quantkit.observe.observers.mse import SHARES, best_range


@dataclass(frozen=True)
class Reading:
    seen: Distribution
    function: Callable[[Array], Array] = np.asarray


def reader(readings: Sequence[Reading], caution: float, grid: Grid) -> Range:
    """Clipping errors count `caution` times, rounding errors once."""
    whole = Distribution.join([reading.seen for reading in readings])
    if whole.low == whole.high:
        return 0, 0
    lows, highs = whole.low * SHARES, whole.high * SHARES
    under, over, rounded = np.zeros_like(lows), np.zeros_like(highs), np.zeros(())
    nudge = (whole.high - whole.low) / 512
    for reading in readings:
        values, weights, function = reading.seen.values, reading.seen.weights, reading.function
        results = function(values).astype(float)
        slopes = (function(values + nudge) - function(values - nudge)).astype(float) / (2 * nudge)
        rounded = rounded + weights @ (slopes**2 * (values != 0))
        under += ((results - function(lows)[:, None]) * (values < lows[:, None])) ** 2 @ weights
        over += ((results - function(highs)[:, None]) * (values > highs[:, None])) ** 2 @ weights
    return best_range(lows, highs, under * caution, over * caution, rounded, grid)
