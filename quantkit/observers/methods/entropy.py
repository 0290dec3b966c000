"""The observer `entropy`: the range with the least Kullback-Leibler divergence (Migacz 2017).

Both ends are clipped at the same magnitude. The reference distribution adds the clipped values to
its end bins. The candidate spreads each level's mass evenly over the bins of that level.
"""

import numpy as np

from quantkit.observers.distribution import Distribution, Range
from quantkit.quant.spec import QuantSpec

BINS = 2048
THRESHOLDS = 48


def entropy(distribution: Distribution, spec: QuantSpec) -> Range:
    edges = np.linspace(distribution.low, distribution.high, BINS + 1)
    mass = distribution.mass * (
        distribution.values != 0
    )  # A Relu's zeros are exact, and would dominate.
    counts = np.diff(np.interp(edges, distribution.values, np.cumsum(mass), 0))
    divergences = {}
    # With fewer bins than levels, any range would look lossless.
    fractions = np.geomspace(1, min(spec.levels / BINS, 1), THRESHOLDS)
    for threshold in fractions * max(-distribution.low, distribution.high):
        kept = np.flatnonzero((edges[:-1] >= -threshold) & (edges[1:] <= threshold))
        if len(kept) < spec.levels or not counts[kept].any():
            continue
        reference = counts[kept]
        reference[0] += counts[: kept[0]].sum()
        reference[-1] += counts[kept[-1] + 1 :].sum()
        level, used = np.arange(len(kept)) * spec.levels // len(kept), reference > 0
        candidate = (np.bincount(level, counts[kept]) / np.bincount(level, used).clip(1))[level]
        p, q = reference[used] / reference.sum(), candidate[used] / candidate[used].sum()
        divergences[edges[kept[0]], edges[kept[-1] + 1]] = p @ np.log(p / q.clip(1e-12))
    return min(
        divergences, key=divergences.__getitem__, default=(distribution.low, distribution.high)
    )
