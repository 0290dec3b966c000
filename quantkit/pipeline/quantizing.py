"""From a prepared float graph to its plan and encodings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.analysis.report import TradeOff
from quantkit.analysis.tasks.scoring import Scoring
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.graph.proof import Rewrite
from quantkit.observe.choose import choose
from quantkit.observe.derived import Derivation
from quantkit.observe.distribution import Range
from quantkit.observe.rules import RangeRules
from quantkit.observe.runner import observe
from quantkit.observe.statistics import Statistics
from quantkit.observe.unfit import unfit
from quantkit.pipeline.observing import Observer
from quantkit.pipeline.promoting import Promoter
from quantkit.pipeline.starting import Start
from quantkit.recipe import Recipe
from quantkit.refine.refit import Workspace
from quantkit.search.candidates import Basis, Candidate, Setting
from quantkit.search.efforts import EFFORTS, Effort
from quantkit.search.improve import Search, Trial
from quantkit.search.umpire import Umpire
from quantkit.sums import merged
from quantkit.targets.plan import Plan, Wishes
from quantkit.targets.planner import make_plan

FEWEST_JUDGES = 2
FEW_NUMBERS = 32
MOST_REMEASURED = 256


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    best: Candidate
    trials: Sequence[Trial] = ()
    rewrites: Sequence[Rewrite] = ()
    promoted: tuple[str, ...] = ()
    trade_off: TradeOff | None = None


def quantize(start: Start, scoring: Callable[[], Scoring] | None, scratch: Path) -> Outcome:
    """`scoring` makes a scoring of the calibration samples, if the task's drop has a limit."""
    recipe, ready, samples = start.recipe, start.ready, start.samples.calibration
    network, effort = ready.network, EFFORTS.get(recipe.effort, EFFORTS["balanced"])
    given = {name: options.range for name, options in recipe.tensors.items() if options.range}
    rules = RangeRules(recipe.observer, _pixel_ranges(network, samples), given)
    improves, slices = recipe.effort != "fast", [samples]
    if (improves or recipe.mixed_precision) and len(samples) >= 2 * FEWEST_JUDGES:
        judging, fitting = samples.split(_judge_count(network, len(samples), effort, recipe))
        slices = [fitting.shuffled(), judging]

    wishes, plan, fitted, statistics = _plan_and_observe(start, slices)
    rules.check(plan)
    fast = Candidate(network, choose(network, plan, statistics, rules), statistics)
    setting = Setting(
        plan, rules, slices[0], slices[-1], effort, Workspace(recipe.max_memory, scratch)
    )
    outcome, basis = Outcome(plan, fast), Basis(setting, network, fitted)
    if not (plan.results and plan.groups):
        return outcome
    if improves and len(slices) == 1:
        outcome = Outcome(
            plan, fast, [Trial("all", note=f"fewer than {2 * FEWEST_JUDGES} samples")]
        )
    elif improves:
        search = Search(basis, fast, recipe.skip_steps)
        search.run(statistics, ready.witness)
        outcome = Outcome(plan, search.best, search.trials, search.rewrites)
        basis = search.best_basis
    if not recipe.mixed_precision:
        return outcome

    refits = any(trial.kept and trial.step.startswith("refit") for trial in outcome.trials)
    promoter = Promoter(basis, outcome.best, start.target, wishes, refits)
    choice = promoter.choose(recipe, _umpire(start, setting, scoring))
    return replace(
        outcome,
        plan=choice.plan,
        best=choice.candidate,
        promoted=choice.promoted,
        trade_off=choice.trade_off,
    )


def _umpire(start: Start, setting: Setting, scoring: Callable[[], Scoring] | None) -> Umpire:
    samples, judging = start.samples.calibration, setting.judging
    if start.recipe.feedback:  # A state builds up over whole sequences.
        samples = judging = samples.in_sequence()
    elif judging is not setting.fitting:
        samples = replace(samples, items=[*judging.items, *setting.fitting.items[:MOST_REMEASURED]])
    return Umpire(start.ready.network, start.recipe, samples, len(judging), scoring)


def _judge_count(network: Network, samples: int, effort: Effort, recipe: Recipe) -> int:
    """An eighth of the samples; twice as many if each gives few numbers, or limits must be met."""
    numbers = sum(network.tensors[name].size for name in network.outputs)
    times = 2 if 0 < numbers < FEW_NUMBERS or recipe.mixed_precision else 1
    return max(min(samples // 8, effort.judged) * times, FEWEST_JUDGES)


def _plan_and_observe(
    start: Start, slices: Sequence[Samples]
) -> tuple[Wishes, Plan, dict[str, Statistics], dict[str, Statistics]]:
    """With the statistics of the first slice, and of all. They may change the plan."""
    network, wishes, observer = start.ready.network, start.wishes, Observer(start, slices[0])
    parts: list[dict[str, Statistics]] = [{} for _ in slices]
    while True:
        plan = make_plan(network, start.target, wishes)
        derivation = Derivation(network, plan)
        if names := [name for name in derivation.measured if name not in parts[0]]:
            parts[0] |= observer.statistics(names)
            for part, samples in zip(parts[1:], slices[1:], strict=True):
                part |= observe(network, names, samples)
        everything = derivation.completed(merged(parts))
        if not (more := unfit(network, plan, everything)):
            first = derivation.completed(parts[0]) if parts[1:] else everything
            return wishes, plan, first, everything
        wishes = replace(wishes, exempt={**wishes.exempt, **more})


def _pixel_ranges(network: Network, samples: Samples) -> dict[str, Range]:
    """An image may pass a Cast and a Transpose in float before it is rounded."""
    ranges = samples.pixel_ranges()
    for node in network.nodes:
        if node.op in ("Cast", "Transpose", "Identity") and node.inputs[0] in ranges:
            ranges[node.output] = ranges[node.inputs[0]]
    return ranges
