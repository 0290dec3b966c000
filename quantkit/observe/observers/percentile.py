"""Cut off a fixed share of the values at each end."""

import numpy as np

from quantkit.observe.distribution import Distribution, Range

TAIL = 1e-5  # keeps the 0.001th to the 99.999th percentile


def percentile(seen: Distribution) -> Range:
    share = np.cumsum(seen.weights) / seen.weights.sum()
    first, last = np.searchsorted(share, [TAIL, 1 - TAIL])
    return (
        seen.values[first] if first > 0 else seen.low,
        seen.values[last] if last < len(share) - 1 else seen.high,
    )
