"""The whole range seen."""

from quantkit.observe.distribution import Distribution, Range


def minmax(seen: Distribution) -> Range:
    return seen.low, seen.high
