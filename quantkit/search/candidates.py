"""Quantized models that compete, and how one is made from a float graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantkit.arithmetic import Encodings
from quantkit.arrays import Array
from quantkit.data.ration import Ration
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.observe.choose import choose
from quantkit.observe.derived import Derivation
from quantkit.observe.rules import RangeRules
from quantkit.observe.runner import observe
from quantkit.observe.sensitivity import Sensitivity
from quantkit.observe.statistics import Statistics
from quantkit.observe.weighing import weigh
from quantkit.refine.refit import Workspace, refit
from quantkit.search.efforts import Effort
from quantkit.targets.plan import Plan

MOST_REOBSERVED = 256


@dataclass(frozen=True)
class Candidate:
    network: Network
    encodings: Encodings
    statistics: Mapping[str, Statistics]  # from which its ranges come
    factors: Mapping[str, Array] = field(default_factory=dict)  # of equalization
    caution: float | None = None  # of its ranges, if they were weighed


@dataclass(frozen=True)
class Setting:
    """What stays the same for every candidate."""

    plan: Plan
    rules: RangeRules
    fitting: Samples
    judging: Samples
    effort: Effort
    workspace: Workspace


@dataclass(frozen=True)
class Basis:
    """A float graph, equalized or not, with what was measured of it on the fitting samples."""

    setting: Setting
    network: Network
    statistics: Mapping[str, Statistics]
    factors: Mapping[str, Array] = field(default_factory=dict)
    known: Sensitivity | None = None  # if it was measured already

    @cached_property
    def sensitivity(self) -> Sensitivity:
        samples = self._samples(self.setting.effort.weighed)
        return self.known or weigh(self.network, self.setting.plan, self.statistics, samples)

    def scaled(self, network: Network, factors: Mapping[str, Array]) -> "Basis":
        """The basis of the equalized graph. Only what was scaled is observed again, on a few."""
        derivation, samples = Derivation(network, self.setting.plan), self.setting.fitting
        few = samples.first(MOST_REOBSERVED)
        found = observe(network, [name for name in derivation.measured if name in factors], few)
        for name, own in found.items():
            found[name] = own.standing_for(self.statistics[name], factors[name])
        return Basis(
            self.setting, network, derivation.completed({**self.statistics, **found}), factors
        )

    def ranged(self, caution: float | None = None) -> Candidate:
        """With ranges by the observer alone, or weighed and with this caution."""
        rules = self.setting.rules
        if caution is not None:
            rules = replace(rules, curves=self.sensitivity.curves, caution=caution)
        encodings = choose(self.network, self.setting.plan, self.statistics, rules)
        return Candidate(self.network, encodings, self.statistics, self.factors, caution)

    def refitted(self, start: Candidate) -> Candidate:
        setting, samples = self.setting, self._samples(self.setting.effort.refitted)
        given = (self.sensitivity, samples, setting.effort.care, setting.workspace)
        return replace(start, encodings=refit(self.network, setting.plan, start.encodings, *given))

    def _samples(self, ration: Ration) -> Samples:
        sizes = (self.network.tensors[name].size for name in self.setting.plan.sources)
        return ration.of(self.setting.fitting.with_variants(self.setting.effort.variants), sizes)
