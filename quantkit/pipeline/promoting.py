"""Mixed precision: promote what the recipe lists, or else search for what to promote."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantkit.errors import QuantkitError, suggestion
from quantkit.observe.runner import observe
from quantkit.recipe import Recipe
from quantkit.search.candidates import Basis, Candidate
from quantkit.search.ladder import Ladder
from quantkit.search.mixed import Choice, climb
from quantkit.search.noises import noises
from quantkit.search.umpire import Umpire
from quantkit.targets.plan import Plan, Wishes
from quantkit.targets.planner import make_plan
from quantkit.targets.target import Target

log = logging.getLogger(__name__)


def check_promotion(recipe: Recipe, target: Target) -> None:
    if not recipe.mixed_precision:
        if recipe.promoted:
            raise QuantkitError("the recipe lists what is `promoted`. Give --mixed-precision too.")
    elif recipe.mixed_precision not in target.promotions:
        raise QuantkitError(
            f"{target.name} cannot promote to {recipe.mixed_precision}. "
            f"Give --mixed-precision {' or '.join(target.promotions)}, or another target."
        )
    elif recipe.promoted is None and not (
        recipe.min_sqnr or recipe.min_cosine or recipe.max_drop is not None
    ):
        raise QuantkitError("--mixed-precision needs --min-sqnr, --min-cosine or --max-drop.")


@dataclass(frozen=True)
class Promoter:
    basis: Basis
    start: Candidate  # with nothing promoted
    target: Target
    wishes: Wishes
    refits: bool

    def choose(self, recipe: Recipe, umpire: Umpire) -> Choice:
        network, plan = self.basis.network, self.basis.setting.plan
        if recipe.promoted is not None:
            known = [*network.inputs, *network.producer, *network.constants]
            for name in set(recipe.promoted).difference(known):
                raise QuantkitError(
                    f"`promoted` lists {name!r}, which is no tensor.{suggestion(name, known)}"
                )
            return Choice(recipe.promoted, *self.make(recipe.promoted))
        found = noises(network, plan, self.start.encodings, self.basis.sensitivity)
        to_float = self.wishes.promotion == "float"
        rungs = list(
            Ladder(
                network, plan, found, to_float, self.target.float_results or not to_float
            ).rungs()
        )
        if to_float and (most := recipe.max_float_layers) is not None:
            rungs = rungs[:1] + [rung for rung in rungs[1:] if rung.layers <= most]
        choice = climb(rungs, self.make, umpire)
        if choice.trade_off and not choice.trade_off.met:
            log.warning("No promotion that was tried meets the limits. The best is written.")
        return choice

    def make(self, names: Sequence[str]) -> tuple[Plan, Candidate]:
        old, setting = self.basis, self.basis.setting
        if not names:
            return setting.plan, self.start
        plan = make_plan(old.network, self.target, replace(self.wishes, promoted=frozenset(names)))
        missing = [name for name in plan.observed if name not in old.statistics]
        statistics = {
            **old.statistics,
            **(observe(old.network, missing, setting.fitting) if missing else {}),
        }
        basis = replace(
            old, setting=replace(setting, plan=plan), statistics=statistics, known=old.sensitivity
        )
        candidate = basis.ranged(self.start.caution)
        return plan, basis.refitted(candidate) if self.refits else candidate
