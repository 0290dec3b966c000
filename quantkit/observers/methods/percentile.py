"""Cut off a fixed share of the values at each end."""

import numpy as np

from quantkit.observers.distribution import Distribution, Range
from quantkit.quant.spec import QuantSpec

TAIL = 1e-5  # keeps the 0.001th to the 99.999th percentile


def percentile(seen: Distribution, spec: QuantSpec) -> Range:
    share = np.cumsum(seen.mass) / seen.mass.sum()
    first, last = np.searchsorted(share, [TAIL, 1 - TAIL])
    return (
        seen.values[first] if first > 0 else seen.low,
        seen.values[last] if last < len(share) - 1 else seen.high,
    )
