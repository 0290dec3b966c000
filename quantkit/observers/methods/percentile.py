"""The observer `percentile`: clip a fixed fraction of the values at each end."""

import numpy as np

from quantkit.observers.distribution import Distribution, Range
from quantkit.quant.spec import QuantSpec

TAIL = 1e-5  # keeps the 0.001th to the 99.999th percentile


def percentile(distribution: Distribution, spec: QuantSpec) -> Range:
    cdf = np.cumsum(distribution.mass) / distribution.mass.sum()
    first, last = np.searchsorted(cdf, [TAIL, 1 - TAIL])
    return (
        distribution.values[first] if first > 0 else distribution.low,
        distribution.values[last] if last < len(cdf) - 1 else distribution.high,
    )
