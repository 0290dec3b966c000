"""Try options on calibration samples, and return those that help.

Each try reconstructs the model once, so the causes are chosen from an estimate and tried together.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantkit.algorithms.advice.causes import Cause, before_steep_functions, by_effect
from quantkit.algorithms.advice.gain import GainMeasurement
from quantkit.algorithms.candidates import Candidate
from quantkit.algorithms.requantize import requantized
from quantkit.algorithms.rewriting import carried_over
from quantkit.analysis.error_attribution import ErrorAttribution, TensorNoise
from quantkit.analysis.findings.advice import Advice, NoFix, TestedFix
from quantkit.analysis.layers import analysed_samples
from quantkit.data.samples import Samples
from quantkit.graph.network import Network, Node
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.multiply_adds import share_in_8_bits
from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.utils.cache.memo import Cache

MOST_NAMES = 32
# Of the multiply-adds that are in 8 bits now. The worst cause may take more, but not all.
MOST_MOVED_TO_FLOAT = 0.3


@dataclass(frozen=True)
class Advisor:
    """The search for a fix of the candidate `best`."""

    best: Candidate
    prepared: Network  # the graph whose names the user's options refer to
    measurement: GainMeasurement
    cache: Cache = field(default_factory=Cache)

    def advise(self, suspects: Sequence[str]) -> Advice:
        """`suspects` are tensors that are known to need more than one 8-bit scale."""
        can_use_float = "float" in self.best.model.context.target.usable_promotions
        outcome = NoFix.NOTHING_TO_FREE if can_use_float else NoFix.NO_FLOAT
        fixes = []
        for observer, names in self._options(suspects, can_use_float):
            candidate = self._changed(observer, names)
            if gain := self.measurement.gain(self.best, candidate):
                share = share_in_8_bits(candidate.network, candidate.plan)
                time_ratio = candidate.model.time_on_chip / max(self.best.model.time_on_chip, 1)
                samples, overhead = len(self.measurement.samples), 100 * (time_ratio - 1)
                fixes.append(TestedFix(observer, names, gain, samples, share, overhead))
            outcome = NoFix.NO_GAIN if names else outcome
        return fixes or outcome

    def _options(
        self, suspects: Sequence[str], can_use_float: bool
    ) -> Iterator[tuple[str | None, list[str]]]:
        """Yield an observer or names to keep in float."""
        effects = [(error.effect, error.clipping_effect) for error in self._errors.values()]
        total, clipping = (sum(column) for column in zip((0, 0), *effects, strict=True))
        if self.best.model.context.range_options.observer != "minmax" and clipping > total / 2 > 0:
            yield "minmax", []
        groups = (group.tensors for group in self.best.plan.groups)
        causes = [
            *(tensors for tensors in groups if set(tensors) & set(suspects)),
            before_steep_functions(self.best),
            *by_effect(self.best, self._errors),
        ]
        if can_use_float and (names := self._affordable(causes)):
            yield None, names

    @cached_property
    def _errors(self) -> dict[str, TensorNoise]:
        return self.cache.call(_tensor_errors, self.best, self.measurement.samples)

    def _affordable(self, causes: Iterable[Cause]) -> list[str]:
        """Return the user's names of the causes, without those that cost too much."""
        network, target = self.best.network, self.best.model.context.target
        names: list[str] = []
        lowest = (1 - MOST_MOVED_TO_FLOAT) * share_in_8_bits(network, self.best.plan)
        for cause in causes:
            more = list(dict.fromkeys([*names, *filter(None, map(self._user_names.get, cause))]))
            if len(names) < len(more) <= MOST_NAMES:
                share = share_in_8_bits(network, make_plan(network, target, self._in_float(more)))
                if share >= lowest or (share > 0 and not names):
                    names, lowest = more, min(lowest, share)
        return names

    @cached_property
    def _user_names(self) -> dict[str, str]:
        """Map each tensor and node of the candidate to the one that it was made from."""
        lineage, producer = self.best.model.lineage, self.best.network.producer
        names = {name: name for name in self.prepared.inputs}
        for name, node in self.prepared.producer.items():
            parts = lineage.current_names(name)
            names |= {producer[part].name: node.name for part in parts if part in producer}
            names |= dict.fromkeys(parts, name)
        return names

    def _in_float(self, names: Sequence[str]) -> PlanOptions:
        """Return the plan's options as they would be with `--keep-float` for these names."""
        model, nodes = self.best.model, [n for n in self.prepared.nodes if n.name in names]
        keys: list[Node | str] = [*nodes, *names]
        asked = dict.fromkeys(keys, FloatReason.REQUESTED)
        exempt = {**model.plan_options.exempt, **carried_over(asked, model.network, model.lineage)}
        return replace(model.plan_options, exempt=exempt)

    def _changed(self, observer: str | None, names: Sequence[str]) -> Candidate:
        start, context = self.best, self.best.model.context
        if observer:
            ranges = replace(context.range_options, observer=observer)
            model = replace(start.model, context=replace(context, range_options=ranges))
            start = replace(start, model=model, clip_penalty=None)
        return self.cache.call(requantized, start, self._in_float(names))


def _tensor_errors(best: Candidate, samples: Samples) -> dict[str, TensorNoise]:
    attribution = ErrorAttribution(best.network, best.plan, best.encodings, {})
    samples = analysed_samples(best.network, best.plan, samples)
    return attribution.measure(samples, "Looking for a fix")
