"""The range with the least squared error, of rounding and clipping together."""

import numpy as np

from quantkit.observers.distribution import Distribution, Range
from quantkit.quant.spec import QuantSpec
from quantkit.utils.arrays import Array

# The ends that are tried, as shares of the extremes; the widest first, so that it wins a tie.
SHARES = np.append(np.geomspace(1, 1 / 128, 160), 0)


def mse(seen: Distribution, spec: QuantSpec) -> Range:
    lows, highs = seen.low * SHARES, seen.high * SHARES
    under = np.minimum(seen.values - lows[:, None], 0)
    over = np.maximum(seen.values - highs[:, None], 0)
    rounded = seen.mass @ (seen.values != 0)  # Zero always lies on a code.
    return best_range(lows, highs, under**2 @ seen.mass, over**2 @ seen.mass, rounded, spec)


def best_range(
    lows: Array, highs: Array, under: Array, over: Array, rounded: Array, spec: QuantSpec
) -> Range:
    """Weigh the errors of clipping at each end against the noise of `rounded` values."""
    steps = spec.step_size(lows[:, None], highs)
    errors = under[:, None] + over + rounded * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])
