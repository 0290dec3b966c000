"""Promote the tensors that the recipe lists, or else search for the tensors to promote."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from quantkit.algorithms.candidates import Candidate
from quantkit.algorithms.mixed_precision.limit_evaluator import LimitEvaluator
from quantkit.algorithms.mixed_precision.noise_estimate import estimate_noise
from quantkit.algorithms.mixed_precision.promotion_order import PromotionOrder, SearchPoint
from quantkit.algorithms.mixed_precision.search import Promotion, search_promotions
from quantkit.algorithms.requantize import requantized
from quantkit.errors import QuantkitError, suggestion
from quantkit.recipe import Recipe
from quantkit.targets.plan import PROMOTED_BITS
from quantkit.targets.target import Target
from quantkit.utils.cache.memo import Cache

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


@dataclass(frozen=True)
class Promoter:
    """A factory of candidates like `start`, but with some tensors in higher precision."""

    start: Candidate
    cache: Cache = field(default_factory=Cache)

    def choose(self, recipe: Recipe, evaluator: LimitEvaluator) -> Promotion:
        """Apply the recipe's `promoted` list, or search for one that meets the limits."""
        if recipe.promoted is not None:
            self._check_names(recipe.promoted)
            return Promotion(recipe.promoted, self.promote(recipe.promoted))
        promotion = search_promotions(self._search_points(recipe), self.promote, evaluator)
        if promotion.trade_off and not promotion.trade_off.met:
            log.warning("No promotion that was tried meets the limits. The best one is written.")
        return promotion

    def promote(self, names: Sequence[str]) -> Candidate:
        """Plan and quantize the model again, with these tensors promoted."""
        if not names:
            return self.start
        old = self.start.model
        promoted = frozenset(new for name in names for new in old.lineage.current_names(name))
        options = replace(old.plan_options, promoted=promoted)
        return self.cache.call(requantized, self.start, options)

    def _search_points(self, recipe: Recipe) -> list[SearchPoint]:
        model = self.start.model
        bits = PROMOTED_BITS.get(model.plan_options.promotion)
        to_float = bits is None
        noise = estimate_noise(model.network, model.plan, self.start.encodings, model.sensitivity)
        float_results = model.context.target.float_results or not to_float
        order = PromotionOrder(model.network, model.plan, noise, bits, float_results)
        first, *others = order.points()
        max_layers = recipe.max_float_layers if to_float else None
        return [
            first,
            *(point for point in others if max_layers is None or point.layers <= max_layers),
        ]

    def _check_names(self, names: Sequence[str]) -> None:
        network = self.start.network
        known = [
            *network.inputs,
            *network.producer,
            *network.constants,
            *self.start.model.lineage.replaced,
        ]
        for name in set(names).difference(known):
            raise QuantkitError(
                f"`promoted` lists {name!r}, which is not a tensor.{suggestion(name, known)}"
            )
