"""The observer `minmax`: the full range of the observed values."""

from quantkit.observers.distribution import Distribution, Range
from quantkit.quant.spec import QuantSpec


def minmax(distribution: Distribution, spec: QuantSpec) -> Range:
    return distribution.low, distribution.high
