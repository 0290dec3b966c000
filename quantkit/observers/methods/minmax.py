"""The whole range seen."""

from quantkit.observers.distribution import Distribution, Range
from quantkit.quant.spec import QuantSpec


def minmax(seen: Distribution, spec: QuantSpec) -> Range:
    return seen.low, seen.high
