"""Find the first point in the promotion order that meets the limits.

Each try needs a layer reconstruction and a measurement. The estimated noise, corrected by the
earlier tries, selects the next point to try. So a few tries are enough for any number of layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.algorithms.candidates import Candidate
from quantkit.algorithms.mixed_precision.limit_evaluator import LimitEvaluator, LimitResult
from quantkit.algorithms.mixed_precision.promotion_order import SearchPoint
from quantkit.analysis.records.report import TradeOff, TradeOffPoint
from quantkit.simulate.lower import lower
from quantkit.utils.arrays import Array
from quantkit.utils.parallel import progress

MOST_TRIES = 7
MOST_POINTS = 60
FLOOR = 1e-6  # a fraction of the initial noise; it keeps the last point's logarithm finite

CandidateFactory = Callable[[Sequence[str]], Candidate]


@dataclass(frozen=True)
class Promotion:
    """The promoted tensors, the resulting candidate, and the trade-off curve if it was searched."""

    promoted: tuple[str, ...]
    candidate: Candidate
    trade_off: TradeOff | None = None


def search_promotions(
    points: Sequence[SearchPoint], make: CandidateFactory, evaluator: LimitEvaluator
) -> Promotion:
    """Measure up to `MOST_TRIES` search points, and return the smallest promotion that passes."""
    noises = np.array([point.noise for point in points])
    # The estimated SQNR gain of each point over the first, in dB.
    gains = -10 * np.log10(noises / (noises[0] or 1) + FLOOR)
    tried: dict[int, LimitResult] = {}
    index: int | None = 0
    for _ in progress(range(MOST_TRIES), "Promoting", MOST_TRIES, "try"):
        if index is None:
            break
        names = tuple(name for point in points[: index + 1] for name in point.names)
        candidate = make(names)
        tried[index] = evaluator.margin(lower(candidate.network, candidate.encodings))
        if index == _chosen(tried):
            best = Promotion(names, candidate)
        index = _next(tried, gains, is_last=len(tried) == MOST_TRIES - 1)
    return replace(best, trade_off=_trade_off(points, tried, gains))


def _chosen(tried: dict[int, LimitResult]) -> int:
    """Return the first tried point that meets the limits, or else the one that comes nearest."""
    passing = [index for index, margin in tried.items() if margin.slack_db >= 0]
    return min(passing) if passing else max(tried, key=lambda index: tried[index].slack_db)


def _estimated(known: dict[int, float], gains: Array) -> Array:
    """Predict a value for every point: its estimated gain, plus an interpolated correction.

    The correction makes the curve pass through the `known` measurements.
    """
    indices = sorted(known)
    return np.asarray(
        gains + np.interp(gains, gains[indices], [known[i] - gains[i] for i in indices])
    )


def _next(tried: dict[int, LimitResult], gains: Array, is_last: bool) -> int | None:
    """Return the next point to try, between a failure and the first pass. None ends the search."""
    high = min((i for i, margin in tried.items() if margin.slack_db >= 0), default=len(gains))
    low = max((index for index in tried if index < high), default=high)
    if high - low < 2:
        return None
    # Until a point passes, aim for more slack after each failure.
    wanted_slack = 0 if high in tried else 12 if is_last else 0.5 * (len(tried) - 1) ** 2
    slacks = _estimated({index: margin.slack_db for index, margin in tried.items()}, gains)
    return next((i for i in range(low + 1, high) if slacks[i] >= wanted_slack), high - 1)


def _trade_off(
    points: Sequence[SearchPoint], tried: dict[int, LimitResult], gains: Array
) -> TradeOff:
    sqnrs, chosen = (
        _estimated({i: margin.sqnr_db for i, margin in tried.items()}, gains),
        _chosen(tried),
    )
    shown = sorted({*range(0, len(points), 1 + len(points) // MOST_POINTS), *tried})
    curve = [
        TradeOffPoint(
            share_in_8_bits=points[i].share,
            promoted_layers=points[i].layers,
            sqnr_db=sqnrs[i],
            drop=tried[i].drop if i in tried else None,
            measured=i in tried,
            chosen=i == chosen,
        )
        for i in shown
    ]
    return TradeOff(met=tried[chosen].slack_db >= 0, points=curve)
