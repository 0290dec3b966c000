"""The range whose codes lose the least information (Kullback-Leibler divergence).

Both ends are cut at one magnitude. What is cut off piles up at the ends of the reference, while
the candidate spreads each code's share evenly over the bins that the code covers.
"""

import numpy as np

from quantkit.arithmetic import STEPS
from quantkit.observe.distribution import Distribution, Range

BINS = 2048
# Fewer bins than codes would make any range look lossless.
THRESHOLDS = np.geomspace(1, (STEPS + 1) / BINS, 48)


def entropy(seen: Distribution) -> Range:
    edges = np.linspace(seen.low, seen.high, BINS + 1)
    weights = seen.weights * (
        seen.values != 0
    )  # A Relu's zeros are exact, and would drown the rest.
    counts = np.diff(np.interp(edges, seen.values, np.cumsum(weights), 0))
    losses = {}
    for threshold in THRESHOLDS * max(-seen.low, seen.high):
        kept = np.flatnonzero((edges[:-1] >= -threshold) & (edges[1:] <= threshold))
        if len(kept) <= STEPS or not counts[kept].any():
            continue
        reference = counts[kept]
        reference[0] += counts[: kept[0]].sum()
        reference[-1] += counts[kept[-1] + 1 :].sum()
        code, used = np.arange(len(kept)) * (STEPS + 1) // len(kept), reference > 0
        candidate = (np.bincount(code, counts[kept]) / np.bincount(code, used).clip(1))[code]
        p, q = reference[used] / reference.sum(), candidate[used] / candidate[used].sum()
        losses[edges[kept[0]], edges[kept[-1] + 1]] = p @ np.log(p / q.clip(1e-12))
    return min(losses, key=losses.__getitem__, default=(seen.low, seen.high))
