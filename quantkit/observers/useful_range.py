"""The part of a tensor's range that its consumers can tell apart."""

import numpy as np

from quantkit.graph.evaluate import function_of
from quantkit.graph.network import Network
from quantkit.observers.statistics import Statistics
from quantkit.targets.plan import EncodingGroup
from quantkit.utils.arrays import Array

POINTS = 1024
FLAT = 2e-3  # a change in a consumer's result that is not worth any levels


def useful_ranges(
    network: Network, group: EncodingGroup, name: str, statistics: Statistics
) -> tuple[Array, Array]:
    """Return each channel's range, which contains 0, without ends where all consumers are flat."""
    lows, highs = (
        statistics.lows.clip(max=0).astype(float),
        statistics.highs.clip(min=0).astype(float),
    )
    if not group.consumers or not all(consumer.function for consumer in group.consumers):
        return lows, highs
    points = np.linspace(statistics.low, statistics.high, POINTS)
    results = np.stack([function_of(network, each.function)(points) for each in group.consumers])
    tolerance = FLAT * np.minimum(np.ptp(results, axis=1, keepdims=True), 4)
    left, right = ((np.abs(results - results[:, [end]]) > tolerance).any(axis=0) for end in (0, -1))
    low, high = points[max(left.argmax() - 1, 0)], points[::-1][max(right.argmax() - 1, 0)]
    return lows.clip(min(low, 0)), highs.clip(max=max(high, 0))
