"""The range whose codes lose the least information (Kullback-Leibler divergence).

Both ends are cut at one magnitude. What is cut off piles up at the ends of the reference, while
the candidate spreads each code's share evenly over the bins that the code covers.
"""

import numpy as np

from quantkit.observers.distribution import Distribution, Range
from quantkit.quant.spec import QuantSpec

BINS = 2048
THRESHOLDS = 48


def entropy(seen: Distribution, spec: QuantSpec) -> Range:
    edges = np.linspace(seen.low, seen.high, BINS + 1)
    mass = seen.mass * (seen.values != 0)  # A Relu's zeros are exact, and would drown the rest.
    counts = np.diff(np.interp(edges, seen.values, np.cumsum(mass), 0))
    losses = {}
    # With fewer bins than levels, any range would look lossless.
    shares = np.geomspace(1, min(spec.levels / BINS, 1), THRESHOLDS)
    for threshold in shares * max(-seen.low, seen.high):
        kept = np.flatnonzero((edges[:-1] >= -threshold) & (edges[1:] <= threshold))
        if len(kept) < spec.levels or not counts[kept].any():
            continue
        reference = counts[kept]
        reference[0] += counts[: kept[0]].sum()
        reference[-1] += counts[kept[-1] + 1 :].sum()
        level, used = np.arange(len(kept)) * spec.levels // len(kept), reference > 0
        candidate = (np.bincount(level, counts[kept]) / np.bincount(level, used).clip(1))[level]
        p, q = reference[used] / reference.sum(), candidate[used] / candidate[used].sum()
        losses[edges[kept[0]], edges[kept[-1] + 1]] = p @ np.log(p / q.clip(1e-12))
    return min(losses, key=losses.__getitem__, default=(seen.low, seen.high))
