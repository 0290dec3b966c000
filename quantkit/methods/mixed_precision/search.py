"""Promote the tensors that the recipe lists, or else the fewest that meet the limits.

The search looks for the first point in the promotion order that passes. Each try needs a layer
reconstruction and a measurement. The estimated noise, corrected by the earlier tries, selects the
next point to try. So a few tries are enough for any number of layers.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from quantkit.arrays import Array
from quantkit.engine.cache import Cache
from quantkit.engine.sensitivity import Sensitivity
from quantkit.errors import QuantkitError, suggestion
from quantkit.formatting import progress
from quantkit.methods.candidates import Candidate, FloatModel
from quantkit.methods.fitting import Fitter, requantized
from quantkit.methods.mixed_precision.limits import LimitEvaluator, LimitResult
from quantkit.methods.mixed_precision.order import PromotionOrder, SearchPoint
from quantkit.methods.noise import estimate_noise
from quantkit.methods.standing import Promotion
from quantkit.methods.trials import TradeOff, TradeOffPoint
from quantkit.quant.lowering import lower
from quantkit.recipe import Recipe
from quantkit.targets.plan import PROMOTED_BITS
from quantkit.targets.target import Target

Result = TypeVar("Result")

MOST_TRIES = 7
MOST_POINTS = 60
FLOOR = 1e-6  # a fraction of the initial noise; it keeps the last point's logarithm finite


log = logging.getLogger(__name__)


def check_promotion(recipe: Recipe, target: Target) -> None:
    """Reject mixed-precision options that are incomplete, or that the target does not support."""
    if not recipe.mixed_precision:
        if recipe.promoted:
            raise QuantkitError("the recipe has a `promoted` list. Give --mixed-precision too.")
    elif recipe.mixed_precision not in target.promotions:
        others = " or ".join(target.promotions)
        fix = (
            f"Give --mixed-precision {others}, or"
            if others
            else "Remove --mixed-precision, or give"
        )
        raise QuantkitError(
            f"{target.name} cannot promote to {recipe.mixed_precision}. {fix} another target."
        )
    elif min(spec.bits for spec in target.specs) >= PROMOTED_BITS.get(recipe.mixed_precision, 32):
        raise QuantkitError(
            f"--mixed-precision {recipe.mixed_precision}: no tensor of {target.name} has fewer "
            "bits than that. Give a higher precision, or remove the option."
        )
    elif recipe.promoted is None and not (
        recipe.min_sqnr or recipe.min_cosine or recipe.max_drop is not None
    ):
        raise QuantkitError("--mixed-precision needs --min-sqnr, --min-cosine or --max-drop.")
    elif recipe.mixed_precision not in target.usable_promotions:
        others = " or ".join(target.usable_promotions)
        raise QuantkitError(
            f"{target.name} has no float operators, so it could not run what is promoted to float. "
            + (f"Give --mixed-precision {others}." if others else "Remove --mixed-precision.")
        )


def promote_listed(
    start: Candidate, names: tuple[str, ...], fitter: Fitter, cache: Cache
) -> Promotion:
    """Apply a recipe's `promoted` list."""
    _check_names(names, start.model)
    return Promotion(names, _promoted(start, names, fitter, cache))


def promote_to_limits(
    start: Candidate, evaluator: LimitEvaluator, fitter: Fitter, cache: Cache
) -> Promotion:
    """Search for the fewest tensors whose promotion meets the limits."""
    points = search_points(start, fitter.sensitivity_of(start), evaluator.limits.max_float_layers)

    def attempt(index: int) -> tuple[Promotion, LimitResult]:
        names = tuple(name for point in points[: index + 1] for name in point.names)
        candidate = _promoted(start, names, fitter, cache)
        margin = evaluator.margin(lower(candidate.network, candidate.encodings))
        return Promotion(names, candidate), margin

    promotion, trade_off = search_promotions(points, attempt)
    return replace(promotion, trade_off=trade_off)


def search_promotions(
    points: Sequence[SearchPoint], attempt: Callable[[int], tuple[Result, LimitResult]]
) -> tuple[Result, TradeOff]:
    """Try up to `MOST_TRIES` search points, and return the result of the first that passes."""
    noises = np.array([point.noise for point in points])
    # The estimated SQNR gain of each point over the first, in dB.
    gains = -10 * np.log10(noises / (noises[0] or 1) + FLOOR)
    tried: dict[int, LimitResult] = {}
    index: int | None = 0
    for _ in progress(range(MOST_TRIES), "Promoting", MOST_TRIES, "try"):
        if index is None:
            break
        result, tried[index] = attempt(index)
        if index == _chosen(tried):
            best = result
        index = _next(tried, gains, is_last=len(tried) == MOST_TRIES - 1)
    trade_off = _trade_off(points, tried, gains)
    if not trade_off.met:
        log.warning("No promotion that was tried meets the limits. The best one is written.")
    return best, trade_off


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
    sqnrs = _estimated({index: margin.sqnr_db for index, margin in tried.items()}, gains)
    chosen = _chosen(tried)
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


def _promoted(start: Candidate, names: Sequence[str], fitter: Fitter, cache: Cache) -> Candidate:
    if not names:
        return start
    promoted = frozenset(new for name in names for new in start.model.lineage.current_names(name))
    options = replace(start.model.plan_options, promoted=promoted)
    return cache.call(requantized, start, options, fitter)


def search_points(
    start: Candidate, sensitivity: Sensitivity, max_float_layers: int | None
) -> list[SearchPoint]:
    model = start.model
    bits = PROMOTED_BITS.get(model.plan_options.promotion)
    to_float = bits is None
    noise = estimate_noise(model.network, model.plan, start.encodings, sensitivity)
    float_results = model.target.float_results or not to_float
    first, *others = PromotionOrder(model.network, model.plan, noise, bits, float_results).points()
    if to_float and max_float_layers is not None:
        others = [point for point in others if point.layers <= max_float_layers]
    return [first, *others]


def _check_names(names: Sequence[str], model: FloatModel) -> None:
    network = model.network
    known = [*network.inputs, *network.producer, *network.constants, *model.lineage.replaced]
    unknown = sorted(set(names).difference(known))
    if unknown:
        hint = suggestion(unknown[0], known)
        raise QuantkitError(f"`promoted` lists {unknown[0]!r}, which is not a tensor.{hint}")
