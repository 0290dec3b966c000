"""From a prepared float graph to its plan and encodings."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np

from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.graph.proof import Rewrite, Witness
from quantkit.observe.choose import choose
from quantkit.observe.rules import RangeRules
from quantkit.observe.runner import observe
from quantkit.observe.statistics import Statistics
from quantkit.pipeline.preparing import exemptions
from quantkit.recipe import Recipe
from quantkit.refine.refit import Workspace
from quantkit.search.candidates import Basis, Candidate, Setting
from quantkit.search.efforts import EFFORTS, Effort
from quantkit.search.improve import Search, Trial
from quantkit.targets.floats import LARGEST_VALUE, NOT_FINITE
from quantkit.targets.plan import Plan
from quantkit.targets.planner import make_plan
from quantkit.targets.target import Target

FEWEST_JUDGES = 2
FEW_NUMBERS = 32


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    best: Candidate
    trials: Sequence[Trial] = ()
    rewrites: Sequence[Rewrite] = ()


def quantize(
    network: Network,
    target: Target,
    samples: Samples,
    witness: Witness,
    recipe: Recipe,
    scratch: Path,
) -> Outcome:
    given = {name: options.range for name, options in recipe.tensors.items() if options.range}
    rules = RangeRules(recipe.observer, samples.pixel_ranges(), given)
    effort, slices = EFFORTS.get(recipe.effort), [samples]
    if effort and len(samples) >= 2 * FEWEST_JUDGES:
        judging, fitting = samples.split(_judge_count(network, len(samples), effort))
        slices = [fitting.shuffled(), judging]

    exempt = exemptions(network, recipe)
    while True:  # A second round is rare: only when some tensor proves not to be finite.
        plan = make_plan(network, target, exempt)
        rules.check(plan)
        names = list(dict.fromkeys(plan.sources + plan.viewed)) if effort else rules.observed(plan)
        parts = [observe(network, names, part) for part in slices]
        statistics = {name: reduce(operator.add, (part[name] for part in parts)) for name in names}
        if not (unfit := [name for name in names if not _fits(statistics[name])]):
            break
        exempt.update(dict.fromkeys(unfit, NOT_FINITE))

    fast = Candidate(network, choose(network, plan, statistics, rules), statistics)
    if not (effort and plan.results and plan.groups):
        return Outcome(plan, fast)
    if len(slices) == 1:
        return Outcome(plan, fast, [Trial("all", note=f"fewer than {2 * FEWEST_JUDGES} samples")])
    workspace = Workspace(recipe.max_memory, scratch)
    setting = Setting(plan, rules, slices[0], slices[1], effort, workspace)
    search = Search(Basis(setting, network, parts[0]), fast, recipe.skip_steps)
    search.run(statistics, witness)
    return Outcome(plan, search.best, search.trials, search.rewrites)


def _judge_count(network: Network, samples: int, effort: Effort) -> int:
    """An eighth of the samples; twice as many where each gives only a few numbers to judge by."""
    numbers = sum(network.tensors[name].size for name in network.outputs)
    count = min(samples // 8, effort.judged) * (2 if 0 < numbers < FEW_NUMBERS else 1)
    return max(count, FEWEST_JUDGES)


def _fits(statistics: Statistics) -> bool:
    return bool(np.abs([statistics.low, statistics.high]).max() < LARGEST_VALUE)
