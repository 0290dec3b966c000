"""The first quantized model: ranges from one pass over the samples, and rounded weights.

It is the result of `--effort fast`, and the start of the search.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.arrays import merged
from quantkit.engine.cache import Cache
from quantkit.engine.collect import DerivedStatistics, observe
from quantkit.engine.runner import is_batchable
from quantkit.engine.samples import LoadedBlocks, Samples
from quantkit.engine.statistics import Statistics
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.table import FloatReason, Kind, operator
from quantkit.graph.queries import feeding_layers, kind_of, operands
from quantkit.methods.candidates import Candidate, FloatModel
from quantkit.methods.efforts import EffortBudget, searches
from quantkit.methods.memory import LOADED_SHARE
from quantkit.methods.preparation import PreparedGraph, plan_options_for
from quantkit.methods.ranges import RangeOptions, choose_encodings
from quantkit.methods.trials import FEWEST_SAMPLES_TO_SELECT
from quantkit.quant.observers import Range
from quantkit.recipe import Recipe
from quantkit.targets.float_fallback import LARGEST_VALUE
from quantkit.targets.plan import Exempt, Plan
from quantkit.targets.planner import make_plan
from quantkit.targets.target import Target

FEW_OUTPUT_VALUES = 32
MIN_MASK_MAGNITUDE = 1000  # a value that stands for infinity is at least this far below zero
# If a Concat's inputs differ more in range, one scale leaves the smallest fewer than 16 levels.
MAX_RANGE_RATIO = 16

# Returns the statistics of these tensors on the fitting samples.
Observer = Callable[[Sequence[str]], dict[str, Statistics]]


@dataclass(frozen=True)
class ValidationSplit:
    """The calibration samples in two parts. Without a search, or with too few, each part is all."""

    calibration: Samples
    fitting: Samples
    validation: Samples  # no candidate is fitted to these

    @property
    def is_split(self) -> bool:
        return self.fitting is not self.validation


def split_off_validation(
    samples: Samples, network: Network, recipe: Recipe, effort: EffortBudget
) -> ValidationSplit:
    """Take an eighth of the samples, up to the effort's limit.

    That is doubled if the outputs have few values, or if mixed precision must meet limits.
    """
    if not searches(recipe) or len(samples) < FEWEST_SAMPLES_TO_SELECT:
        return ValidationSplit(samples, samples, samples)
    output_values = sum(network.tensors[name].size for name in network.outputs)
    count = min(len(samples) // 8, effort.validation_samples)
    if 0 < output_values < FEW_OUTPUT_VALUES or recipe.mixed_precision:
        count *= 2
    input_bytes = sum(network.tensors[name].nbytes for name in network.inputs)
    room = int(LOADED_SHARE * recipe.max_memory) // max(input_bytes, 1)
    parts = samples.hold_out(max(count, FEWEST_SAMPLES_TO_SELECT // 2))
    validation, fitting = (replace(part, loaded=LoadedBlocks(room)) for part in parts)
    return ValidationSplit(samples, fitting.shuffled(), validation)


def first_candidate(
    graph: PreparedGraph,
    target: Target,
    recipe: Recipe,
    split: ValidationSplit,
    observe_fitting: Observer,
    cache: Cache,
) -> Candidate:
    """Plan the graph for the target, observe its tensors, and choose their encodings.

    The statistics may force tensors into float, so this repeats until the plan is stable.
    """
    network = graph.network
    options = plan_options_for(network, recipe)
    of_fitting: dict[str, Statistics] = {}
    of_validation: dict[str, Statistics] = {}
    batchable = split.fitting.workers.beside(
        lambda: searches(recipe) and is_batchable(network, split.fitting)
    )
    while True:
        plan = make_plan(network, target, options)
        derived = DerivedStatistics(network, plan)
        names = [name for name in derived.measured if name not in of_fitting]
        if names:
            of_fitting |= observe_fitting(names)
        if names and split.is_split:
            of_validation |= cache.call(observe, network, names, split.validation)
        of_all = derived.completed(merged([of_fitting, of_validation]))
        more_exempt = _out_of_range(network, plan, of_all)
        if not more_exempt:
            break
        options = replace(options, exempt={**options.exempt, **more_exempt})

    given = {name: each.range for name, each in recipe.tensors.items() if each.range}
    pixels = _pixel_ranges(network, split.calibration)
    ranges = RangeOptions(recipe.observer, pixels, given, graph.trained)
    ranges.check(plan)
    statistics = derived.completed(of_fitting) if split.is_split else of_all
    examples = graph.equivalence.feeds
    model = FloatModel(network, examples, target, options, plan, ranges, statistics, of_all)
    model = replace(model, is_batchable=batchable.result())
    return Candidate(model, cache.call(choose_encodings, network, plan, of_all, ranges), of_all)


def with_given_ranges(first: Candidate, ranges: Mapping[str, Range]) -> Candidate:
    """Return the first candidate as it would be if the recipe had given these ranges too."""
    model, old = first.model, first.model.range_options
    options = replace(old, given={**old.given, **ranges})
    encodings = choose_encodings(model.network, model.plan, first.statistics, options)
    return replace(first, model=replace(model, range_options=options), encodings=encodings)


def _pixel_ranges(network: Network, samples: Samples) -> dict[str, Range]:
    """Return the range of each tensor that holds an input image.

    An image may pass through a Cast and a Transpose in float before it is quantized.
    """
    ranges = samples.pixel_ranges()
    for node in network.nodes:
        if node.op in ("Cast", "Transpose", "Identity") and node.inputs[0] in ranges:
            ranges[node.output] = ranges[node.inputs[0]]
    return ranges


def _out_of_range(network: Network, plan: Plan, statistics: Mapping[str, Statistics]) -> Exempt:
    """Return the tensors and nodes whose values force them into float, each with its reason."""
    reasons: dict[Node | str, FloatReason] = {}
    for name in plan.observed:
        if _holds_infinity(statistics[name]):
            reasons[name] = FloatReason.NOT_FINITE
    before_layers = feeding_layers(network)
    for fused in plan.fused_ops:
        if fused.float_reason:
            continue
        node = fused.nodes[0]
        inputs = [statistics[name] for name in fused.data(network) if name in statistics]
        if kind_of(node) is not Kind.MOVE and any(each.is_empty for each in inputs):
            reasons[node] = FloatReason.EMPTY
        if node.op == "Concat" and plan.quantizes_all and node.output not in before_layers:
            magnitudes = [_magnitude(network, name, statistics) for name in node.inputs]
            smallest = min(magnitude or np.inf for magnitude in magnitudes)
            if max(magnitudes) > MAX_RANGE_RATIO * smallest:
                reasons[node] = FloatReason.DECODING
    return reasons


def _holds_infinity(statistics: Statistics) -> bool:
    """Whether a tensor holds infinity, or a mask value that represents it.

    A mask value is far below zero, with a wide gap between it and all other values.
    """
    if not np.abs([statistics.low, statistics.high]).max() < LARGEST_VALUE:
        return True
    if statistics.low > -MIN_MASK_MAGNITUDE or statistics.high > -statistics.low / 50:
        return False
    fractions = statistics.distribution().values / statistics.low
    is_ordinary = fractions < 1 / 50
    is_in_gap = (fractions > 1 / 50) & (fractions < 1 / 2)
    return bool(is_ordinary.any() and not is_in_gap.any())


def _magnitude(network: Network, name: str, statistics: Mapping[str, Statistics]) -> float:
    """Return a tensor's largest magnitude. If it was not observed, use the inputs of its node."""
    pending, magnitude = [name], 0.0
    while pending:
        name = pending.pop()
        node = network.producer.get(name)
        if name in statistics:
            bounds = operator(node.op).bounds if node else None
            low, high = bounds or (statistics[name].low, statistics[name].high)
            magnitude = max(magnitude, abs(low), abs(high))
        elif node:
            pending += operands(node)
    return magnitude
