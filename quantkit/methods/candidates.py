"""The candidate quantized models, and the float models that they are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from typing_extensions import Self

from quantkit.arrays import Array, Feed, merged
from quantkit.engine.collect import DerivedStatistics, observe_again
from quantkit.engine.samples import SampleBudget, Samples
from quantkit.engine.sensitivity import Sensitivity
from quantkit.engine.statistics import Statistics
from quantkit.graph.network import Network
from quantkit.methods.ranges import RangeOptions, choose_encodings
from quantkit.quant.encoding import Encodings
from quantkit.targets.cost import estimated_time, multiply_adds
from quantkit.targets.plan import Exempt, Plan, PlanOptions
from quantkit.targets.target import Target

MOST_REOBSERVED = 256  # samples
TRIAL_SAMPLES = SampleBudget(2**29, 32, MOST_REOBSERVED)  # for the tensors that a rewrite adds
MULTIPLY_ADDS_PER_ELEMENT = 128  # They take about as long as one element of a tensor.
# They show the distribution of a scaled tensor, whose extremes are known already.
SCALED_SAMPLES = SampleBudget(2**27, 16, 256)
# The gates that can be scaled. Further below zero than this, they pass almost nothing.
GATE_SHUTS_AT = {"HardSigmoid": 3.0, "Sigmoid": 7.0}


@dataclass(frozen=True)
class Lineage:
    """What the rewrites so far have added to a graph."""

    # The new tensors and weights that do the work of an original one.
    replaced: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Constants of added Muls, which equalization sets. They start as ones.
    gate_scales: frozenset[str] = frozenset()  # each undoes its input's factors
    branch_scales: frozenset[str] = frozenset()  # each applies one factor to a Concat's branch

    def __or__(self, other: Self) -> Self:
        return type(self)(
            {**self.replaced, **other.replaced},
            self.gate_scales | other.gate_scales,
            self.branch_scales | other.branch_scales,
        )

    def current_names(self, name: str) -> list[str]:
        """The name, and all names that stand for it now."""
        return [
            name,
            *(new for each in self.replaced.get(name, ()) for new in self.current_names(each)),
        ]


@dataclass(frozen=True)
class Rewritten:
    """The result of one rewrite."""

    network: Network
    lineage: Lineage = field(default_factory=Lineage)
    stale: frozenset[str] = frozenset()  # tensors that keep their name but have new values
    exempt: Exempt = field(default_factory=dict)  # what is to run in float from now on


@dataclass(frozen=True)
class FloatModel:
    """A float graph, possibly rewritten and equalized, with all that its ranges are chosen from."""

    network: Network
    examples: Sequence[Feed]  # a few inputs, from which a rewritten graph's shapes are traced
    target: Target
    plan_options: PlanOptions
    plan: Plan
    range_options: RangeOptions
    statistics: Mapping[str, Statistics]  # on the fitting samples
    all_statistics: Mapping[str, Statistics]  # also on the validation set, and before equalization
    lineage: Lineage = field(default_factory=Lineage)
    factors: Mapping[str, Array] = field(default_factory=dict)  # equalization factors, by tensor
    is_batchable: bool = False  # No rewrite makes a graph mix its samples.
    # New tensors that were observed only on the few samples that are enough for a trial.
    partly_observed: frozenset[str] = frozenset()

    @cached_property
    def time_on_chip(self) -> float:
        return estimated_time(self.network, self.plan, self.target)

    @cached_property
    def kept_weights(self) -> set[str]:
        """The weights that keep their trained integers."""
        trained, layers = self.range_options.trained, self.plan.layers
        return {layer.weight for layer in layers if trained.kept_levels(self.network, layer)}

    def affordable(self, samples: Samples, budget: SampleBudget) -> Samples:
        return affordable(self.network, self.plan, samples, budget)

    def scaled(self, network: Network, factors: Mapping[str, Array], fitting: Samples) -> Self:
        """Return the model after equalization. Only the scaled tensors are observed again."""
        derived = DerivedStatistics(network, self.plan)
        names = [name for name in derived.measured if name in factors]
        reobserved = observe_again(
            network, names, self.affordable(fitting, SCALED_SAMPLES), self.is_batchable
        )
        for name, of_subset in reobserved.items():
            reobserved[name] = of_subset.extended_to(self.statistics[name], factors[name])
        statistics = derived.completed({**self.statistics, **reobserved})
        return replace(self, network=network, statistics=statistics, factors=factors)

    def fully_observed(self, fitting: Samples) -> Self:
        """Add the samples that trials leave out. A range needs their rare values."""
        derived = DerivedStatistics(self.network, self.plan)
        names = [name for name in derived.measured if name in self.partly_observed]
        if not names:
            return self
        rest = replace(fitting, items=fitting.items[TRIAL_SAMPLES.min_samples : MOST_REOBSERVED])
        more = observe_again(self.network, names, rest, self.is_batchable)
        statistics = derived.completed(merged([self.statistics, more]))
        return replace(self, statistics=statistics, partly_observed=frozenset())

    def quantized(
        self, sensitivity: Sensitivity | None = None, clip_penalty: float | None = None
    ) -> "Candidate":
        """Return a candidate with weights rounded to nearest.

        With a `clip_penalty`, the ranges are chosen with each value weighted by its sensitivity.
        """
        options = self.range_options
        if sensitivity and clip_penalty is not None:
            options = replace(options, by_value=sensitivity.by_value, clip_penalty=clip_penalty)
        encodings = choose_encodings(self.network, self.plan, self.statistics, options)
        return Candidate(self, encodings, self.statistics, sensitivity, clip_penalty)


@dataclass(frozen=True)
class Candidate:
    """A quantized model: a float model and its encodings."""

    model: FloatModel
    encodings: Encodings
    statistics: Mapping[str, Statistics]  # the statistics from which its ranges were chosen
    sensitivity: Sensitivity | None = None  # of its float model, once a step has measured it
    clip_penalty: float | None = None  # set if its ranges are weighted by sensitivity
    is_reconstructed: bool = False

    @property
    def network(self) -> Network:
        return self.model.network

    @property
    def plan(self) -> Plan:
        return self.model.plan

    @property
    def is_quantized(self) -> bool:
        """Whether it has any quantizer whose error a step could lower."""
        return bool(self.plan.results and self.plan.groups)


def affordable(network: Network, plan: Plan, samples: Samples, budget: SampleBudget) -> Samples:
    """Return the first samples, as many as the budget allows for a model of this size."""
    sizes = [network.tensors[name].size for name in plan.sources]
    arithmetic = sum(multiply_adds(network, fused) for fused in plan.fused_ops)
    return budget.of(samples, [*sizes, arithmetic // MULTIPLY_ADDS_PER_ELEMENT])
