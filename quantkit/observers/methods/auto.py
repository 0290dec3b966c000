"""The range with the least error in what the tensor's readers make of it.

Before a Swish, all values under -7 give about 0, so they need no codes; before a Sigmoid, both
tails are flat.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.observers.distribution import Distribution, Range
from quantkit.observers.methods.mse import SHARES, best_range
from quantkit.quant.spec import QuantSpec
from quantkit.utils.arrays import Array


@dataclass(frozen=True)
class ConsumerInput:
    seen: Distribution
    function: Callable[[Array], Array] = np.asarray


def least_consumer_error(
    consumer_inputs: Sequence[ConsumerInput], clip_penalty: float, spec: QuantSpec
) -> Range:
    """Clipping errors count `clip_penalty` times, rounding errors once."""
    whole = Distribution.join([consumer_input.seen for consumer_input in consumer_inputs])
    if whole.low == whole.high:
        return 0, 0
    lows, highs = whole.low * SHARES, whole.high * SHARES
    under, over, rounded = np.zeros_like(lows), np.zeros_like(highs), np.zeros(())
    nudge = (whole.high - whole.low) / 512
    for consumer_input in consumer_inputs:
        values, mass, function = (
            consumer_input.seen.values,
            consumer_input.seen.mass,
            consumer_input.function,
        )
        results = function(values).astype(float)
        slopes = (function(values + nudge) - function(values - nudge)).astype(float) / (2 * nudge)
        rounded = rounded + mass @ (slopes**2 * (values != 0))
        under += ((results - function(lows)[:, None]) * (values < lows[:, None])) ** 2 @ mass
        over += ((results - function(highs)[:, None]) * (values > highs[:, None])) ** 2 @ mass
    return best_range(lows, highs, under * clip_penalty, over * clip_penalty, rounded, spec)
