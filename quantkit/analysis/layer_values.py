"""A layer's histogram and channel ranges, in few enough numbers to store for every layer."""

import numpy as np

from quantkit.analysis.records.report import ChannelRanges, ValueHistogram
from quantkit.observers.statistics import Statistics
from quantkit.quant.encoding import Encoding, QuantizedArray, integer_limits
from quantkit.utils.arrays import Array, by_channel

BINS, MOST_RANGES = 64, 64


def value_figures(
    tensor: str, statistics: Statistics | None, encoding: Encoding
) -> dict[str, ValueHistogram | ChannelRanges]:
    """Return the fields of a `LayerLoss` that describe the values of one tensor."""
    if statistics is None or not statistics.sampled.counts.any():
        return {}
    if not np.isfinite([statistics.lows, statistics.highs]).all():
        return {}
    return {
        "histogram": _histogram(tensor, statistics, encoding),
        "channels": channel_ranges(statistics.lows, statistics.highs),
    }


def weight_figures(
    name: str, values: Array, stored: QuantizedArray
) -> dict[str, ValueHistogram | ChannelRanges]:
    """Return the fields that describe a weight. With several scales, the range covers them all."""
    channels = by_channel(values if stored.unrounded is None else stored.unrounded, stored.axis)
    counts, edges = np.histogram(channels, BINS, (channels.min(initial=0), channels.max(initial=0)))
    limits = integer_limits(stored.integers.dtype.name, stored.bits)
    ends = (np.reshape(limits, (2, 1)) - stored.zero_point) * stored.scale
    histogram = ValueHistogram(
        tensor=name,
        low=edges[0],
        high=edges[-1],
        counts=_rounded(counts),
        range=(ends.min(), ends.max()),
    )
    return {
        "weight_histogram": histogram,
        "weight_channels": channel_ranges(channels.min(axis=1), channels.max(axis=1)),
    }


def channel_ranges(lows: Array, highs: Array) -> ChannelRanges:
    """Sort the channels by their largest magnitude, and pool neighbours if there are many.

    Without the sorting, one wide channel in each pool would hide all the narrow ones.
    """
    order = np.argsort(-np.maximum(-lows, highs), kind="stable")
    pools = min(len(order), MOST_RANGES)
    starts = np.arange(pools) * len(order) // pools
    return ChannelRanges(
        count=len(order),
        widest=int(order[0]),
        lows=_rounded(np.minimum.reduceat(lows[order], starts)),
        highs=_rounded(np.maximum.reduceat(highs[order], starts)),
    )


def _histogram(tensor: str, statistics: Statistics, encoding: Encoding) -> ValueHistogram:
    observed = statistics.distribution()
    low, high = observed.low, observed.high
    if low == high:  # All values are 0.
        high = low + encoding.scale * BINS
    edges = np.linspace(low, high, BINS + 1)
    below = np.interp(edges[1:], observed.values, np.cumsum(observed.mass), left=0)
    return ValueHistogram(
        tensor=tensor,
        low=low,
        high=high,
        counts=_rounded(np.diff(below, prepend=0).round(2)),
        range=(encoding.low, encoding.high),
    )


def _rounded(values: Array) -> list[float]:
    """Keep three significant digits, which is as much as a plot can show."""
    return [float(f"{value:.3g}") for value in values.tolist()]
