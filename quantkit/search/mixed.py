"""Find the lowest rung of the ladder that meets the limits.

Each try is a refit and a measurement. The estimated noise, set right by the tries so far, says
which rung to try next, so a few tries are enough for any number of layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.analysis.report import TradeOff, TradeOffPoint
from quantkit.arrays import Array
from quantkit.parallel import progress
from quantkit.search.candidates import Candidate
from quantkit.search.ladder import Rung
from quantkit.search.umpire import Standing, Umpire
from quantkit.simulate.lower import lower
from quantkit.targets.plan import Plan

MOST_TRIES = 7
MOST_POINTS = 60
FLOOR = 1e-6  # of the first noise; it keeps the last rung's logarithm finite

Maker = Callable[[Sequence[str]], tuple[Plan, Candidate]]


@dataclass(frozen=True)
class Choice:
    promoted: tuple[str, ...]
    plan: Plan
    candidate: Candidate
    trade_off: TradeOff | None = None


def climb(rungs: Sequence[Rung], make: Maker, umpire: Umpire) -> Choice:
    noises = np.array([rung.noise for rung in rungs])
    gains = -10 * np.log10(noises / (noises[0] or 1) + FLOOR)
    tried: dict[int, Standing] = {}
    index: int | None = 0
    for _ in progress(range(MOST_TRIES), "Promoting", MOST_TRIES, "try"):
        if index is None:
            break
        names = tuple(name for rung in rungs[: index + 1] for name in rung.names)
        plan, candidate = make(names)
        tried[index] = umpire.standing(lower(candidate.network, candidate.encodings))
        if index == _chosen(tried):
            best = Choice(names, plan, candidate)
        index = _next(tried, gains, is_last=len(tried) == MOST_TRIES - 1)
    return Choice(best.promoted, best.plan, best.candidate, _trade_off(rungs, tried, gains))


def _chosen(tried: dict[int, Standing]) -> int:
    """The lowest that meets the limits, or else the one that comes nearest."""
    passing = [index for index, standing in tried.items() if standing.slack_db >= 0]
    return min(passing) if passing else max(tried, key=lambda index: tried[index].slack_db)


def _estimated(known: dict[int, float], gains: Array) -> Array:
    """A figure for every rung: the estimate's shape, drawn through the measured ones."""
    places = sorted(known)
    return np.asarray(
        gains + np.interp(gains, gains[places], [known[i] - gains[i] for i in places])
    )


def _next(tried: dict[int, Standing], gains: Array, is_last: bool) -> int | None:
    high = min((i for i, standing in tried.items() if standing.slack_db >= 0), default=len(gains))
    low = max((index for index in tried if index < high), default=high)
    if high - low < 2:
        return None
    # While nothing has passed, each failure calls for a longer stride.
    extra = 0 if high in tried else 12 if is_last else 0.5 * (len(tried) - 1) ** 2
    slacks = _estimated({index: standing.slack_db for index, standing in tried.items()}, gains)
    return next((i for i in range(low + 1, high) if slacks[i] >= extra), high - 1)


def _trade_off(rungs: Sequence[Rung], tried: dict[int, Standing], gains: Array) -> TradeOff:
    figures, chosen = _estimated({i: s.sqnr_db for i, s in tried.items()}, gains), _chosen(tried)
    shown = sorted({*range(0, len(rungs), 1 + len(rungs) // MOST_POINTS), *tried})
    points = [
        TradeOffPoint(
            share_in_8_bits=rungs[i].share,
            promoted_layers=rungs[i].layers,
            sqnr_db=figures[i],
            drop=tried[i].drop if i in tried else None,
            measured=i in tried,
            chosen=i == chosen,
        )
        for i in shown
    ]
    return TradeOff(met=tried[chosen].slack_db >= 0, points=points)
