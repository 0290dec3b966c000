"""From a prepared float graph to its plan and encodings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.graph.proof import Rewrite, Witness
from quantkit.observe.choose import choose
from quantkit.observe.distribution import Range
from quantkit.observe.rules import RangeRules
from quantkit.observe.runner import observe
from quantkit.observe.statistics import Statistics
from quantkit.observe.unfit import unfit
from quantkit.pipeline.preparing import exemptions
from quantkit.recipe import Recipe
from quantkit.refine.refit import Workspace
from quantkit.search.candidates import Basis, Candidate, Setting
from quantkit.search.efforts import EFFORTS, Effort
from quantkit.search.improve import Search, Trial
from quantkit.sums import merged
from quantkit.targets.floats import Exempt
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
    rules = RangeRules(recipe.observer, _pixel_ranges(network, samples), given)
    effort, slices = EFFORTS.get(recipe.effort), [samples]
    if effort and len(samples) >= 2 * FEWEST_JUDGES:
        judging, fitting = samples.split(_judge_count(network, len(samples), effort))
        slices = [fitting.shuffled(), judging]

    plan, parts = _plan_and_observe(network, target, exemptions(network, recipe), slices)
    rules.check(plan)
    statistics = merged(parts)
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


def _plan_and_observe(
    network: Network, target: Target, exempt: Exempt, slices: Sequence[Samples]
) -> tuple[Plan, list[dict[str, Statistics]]]:
    """The statistics may show that more must stay in float, which changes the plan."""
    parts: list[dict[str, Statistics]] = [{} for _ in slices]
    while True:
        plan = make_plan(network, target, exempt)
        if names := [name for name in plan.observed if name not in parts[0]]:
            parts = [
                known | observe(network, names, s) for known, s in zip(parts, slices, strict=True)
            ]
        if not (more := unfit(network, plan, merged(parts))):
            return plan, [{name: part[name] for name in plan.observed} for part in parts]
        exempt = {**exempt, **more}


def _pixel_ranges(network: Network, samples: Samples) -> dict[str, Range]:
    """An image may pass a Cast and a Transpose in float before it is rounded."""
    ranges = samples.pixel_ranges()
    for node in network.nodes:
        if node.op in ("Cast", "Transpose", "Identity") and node.inputs[0] in ranges:
            ranges[node.output] = ranges[node.inputs[0]]
    return ranges
