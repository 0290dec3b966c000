"""From a prepared float graph to its plan and encodings."""

import numpy as np

from quantkit.arithmetic import Encodings
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.observe.choose import RangeRules, choose
from quantkit.observe.runner import observe
from quantkit.observe.statistics import Statistics
from quantkit.pipeline.preparing import exemptions
from quantkit.recipe import Recipe
from quantkit.targets.floats import LARGEST_VALUE, NOT_FINITE
from quantkit.targets.plan import Plan
from quantkit.targets.planner import make_plan
from quantkit.targets.target import Target


def quantize(
    network: Network, target: Target, samples: Samples, recipe: Recipe
) -> tuple[Plan, Encodings]:
    given = {name: options.range for name, options in recipe.tensors.items() if options.range}
    rules = RangeRules(recipe.observer, samples.pixel_ranges(), given)
    exempt = exemptions(network, recipe)
    statistics: dict[str, Statistics] = {}
    while True:  # A second round is rare: only when some tensor proves not to be finite.
        plan = make_plan(network, target, exempt)
        rules.check(plan)
        if unseen := [name for name in plan.sources if name not in statistics]:
            statistics |= observe(network, unseen, samples)
        if not (unfit := [name for name in plan.sources if not _fits(statistics[name])]):
            return plan, choose(network, plan, statistics, rules)
        exempt.update(dict.fromkeys(unfit, NOT_FINITE))


def _fits(statistics: Statistics) -> bool:
    return bool(np.abs([statistics.low, statistics.high]).max() < LARGEST_VALUE)
