"""Try options on calibration samples, and return those that help. `advice.py` words them.

Each try reconstructs the model once, so the causes are chosen from an estimate and tried together.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Feed, merged
from quantkit.engine.attribution import ErrorAttribution, TensorNoise
from quantkit.engine.cache import Cache
from quantkit.engine.matching import OutputMatcher
from quantkit.engine.runner import runner
from quantkit.engine.samples import Samples
from quantkit.engine.slices import ErrorSums
from quantkit.graph.network import Network, Node, reads_of
from quantkit.graph.operators.table import FloatReason, Kind, Trait
from quantkit.graph.queries import kind_of
from quantkit.methods.candidates import Candidate
from quantkit.methods.first_candidate import ValidationSplit
from quantkit.methods.fitting import Fitter, requantized
from quantkit.methods.rewrites.rewriting import carried_over
from quantkit.quant.lowering import lower
from quantkit.report.advice import FIXABLE, Advice, Gain, NoFix, TestedFix
from quantkit.report.findings import starved_slice
from quantkit.report.grades import loses_little
from quantkit.report.measure.layers import analysed_samples
from quantkit.run.records.report import Report
from quantkit.targets.cost import share_in_8_bits
from quantkit.targets.plan import EncodingGroup, PlanOptions
from quantkit.targets.planner import make_plan

LEAST_GAIN_DB = 1
LOWEST_DB, HIGHEST_DB = -10, 60  # Beyond these, a change in SQNR means nothing to the user.
WANTED_SHARE, LEAST_SHARE = 0.8, 0.01  # of the noise: in all, and for one quantizer
MOST_NAMES = 32
# A fix is tested on at most this many samples, or steps of a streaming model.
MOST_SAMPLES, MOST_STEPS = 32, 512
# Of the multiply-adds that are in 8 bits. The worst cause may take more, but not all.
MOST_MOVED_TO_FLOAT = 0.3

Cause = tuple[str, ...]  # the names that must all stay in float to remove one source of error


@dataclass(frozen=True)
class _BeforeAndAfter:
    """The error of each output on one sample, without and with a change."""

    before: Mapping[str, ErrorSums]
    after: Mapping[str, ErrorSums]


@dataclass(frozen=True)
class GainMeasurement:
    """The comparison of two candidates by the mean SQNR of the outputs' worst slices."""

    original: Network
    feedback: Mapping[str, str]
    samples: Samples
    matcher: OutputMatcher

    @classmethod
    def of(
        cls,
        original: Network,
        feedback: Mapping[str, str],
        matcher: OutputMatcher,
        split: ValidationSplit,
    ) -> Self:
        """Take the validation set, filled up with the samples that the steps use least."""
        if feedback:
            samples = split.calibration.in_sequence().first(MOST_STEPS)
        else:
            others = split.fitting.items[::-1] if split.is_split else []
            items = [*split.validation.shuffled().items, *others]
            samples = replace(split.validation, items=items[:MOST_SAMPLES])
        return cls(original, feedback, samples, matcher)

    def gain(self, old: Candidate, new: Candidate) -> Gain | None:
        """Return the gain, or None if it is too small to be worth a new calibration.

        One sample can hold most of the noise. So the gain is the lower of two figures: with all
        samples, and without the one that was worst.
        """
        reference = runner(self.original, self.feedback, self.samples, is_float=True)
        before = runner(lower(old.network, old.encodings), self.feedback, self.samples)
        after = runner(lower(new.network, new.encodings), self.feedback, self.samples)
        matcher = self.matcher

        def compare(feed: Feed) -> list[dict[str, ErrorSums]]:
            expected = reference.run(feed)
            return [matcher.sums(expected, each.run(feed)) for each in (before, after)]

        results = [_BeforeAndAfter(*pair) for pair in self.samples.map(compare, "Trying a fix")]
        noises = [sum(sums.whole.noise for sums in each.before.values()) for each in results]
        worst = int(np.argmax(noises))
        others = [*results[:worst], *results[worst + 1 :]] or results
        gain = min(_gain(results), _gain(others), key=lambda each: each.mean)
        return gain if gain.mean >= LEAST_GAIN_DB else None


@dataclass(frozen=True)
class Advisor:
    """The search for a fix of the candidate `best`."""

    best: Candidate
    fitter: Fitter
    prepared: Network  # the graph whose names the user's options refer to
    measurement: GainMeasurement
    cache: Cache = field(default_factory=Cache)

    def advise(self, report: Report) -> Advice:
        """Look for a fix, if the model has lost more than a little."""
        if not self.best.plan.groups or not report.outputs or loses_little(report):
            return NoFix.NOT_NEEDED
        if not any(finding.kind in FIXABLE for finding in report.findings):
            return NoFix.NOT_FIXABLE
        errors = self.cache.call(_tensor_errors, self.best, self.measurement.samples)
        can_use_float = "float" in self.best.model.target.usable_promotions
        names = self._affordable(_causes(self.best, errors, report)) if can_use_float else []
        tried = []
        if self.best.model.range_options.observer != "minmax" and _is_mostly_clipping(errors):
            tried.append(self._tested(observer="minmax"))
        if names:
            tried.append(self._tested(keep_float=names))
        if fixes := [fix for fix in tried if fix]:
            return fixes
        if names:
            return NoFix.NO_GAIN
        return NoFix.NOTHING_TO_FREE if can_use_float else NoFix.NO_FLOAT

    def _tested(
        self, observer: str | None = None, keep_float: Sequence[str] = ()
    ) -> TestedFix | None:
        """Quantize again with these options. Return None if they do not help."""
        start = self.best
        if observer:
            ranges = replace(start.model.range_options, observer=observer)
            model = replace(start.model, range_options=ranges)
            start = replace(start, model=model, clip_penalty=None)
        new = self.cache.call(requantized, start, self._in_float(keep_float), self.fitter)
        gain = self.measurement.gain(self.best, new)
        if gain is None:
            return None
        share = share_in_8_bits(new.network, new.plan)
        overhead = 100 * (new.model.time_on_chip / max(self.best.model.time_on_chip, 1) - 1)
        return TestedFix(observer, keep_float, gain, len(self.measurement.samples), share, overhead)

    def _affordable(self, causes: Iterable[Cause]) -> list[str]:
        """Return the user's names of the causes, without those that cost too much."""
        network, target = self.best.network, self.best.model.target
        names: list[str] = []
        lowest = (1 - MOST_MOVED_TO_FLOAT) * share_in_8_bits(network, self.best.plan)
        for cause in causes:
            known = filter(None, map(self._user_names.get, cause))
            more = list(dict.fromkeys([*names, *known]))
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


def _tensor_errors(best: Candidate, samples: Samples) -> dict[str, TensorNoise]:
    attribution = ErrorAttribution(best.network, best.plan, best.encodings, {})
    samples = analysed_samples(best.network, best.plan, samples)
    return attribution.measure(samples, "Looking for a fix")


def _is_mostly_clipping(errors: Mapping[str, TensorNoise]) -> bool:
    total = sum(error.effect for error in errors.values())
    return total > 0 and sum(error.clipping_effect for error in errors.values()) > total / 2


def _causes(best: Candidate, errors: Mapping[str, TensorNoise], report: Report) -> list[Cause]:
    """Return what causes most of the error, the surest first."""
    starved = {output.name for output in report.outputs if starved_slice(output)}
    known = [group.tensors for group in best.plan.groups if starved.intersection(group.tensors)]
    return [*known, _before_steep_functions(best), *_by_effect(best, errors)]


def _by_effect(candidate: Candidate, errors: Mapping[str, TensorNoise]) -> Iterator[Cause]:
    """Yield the quantizers that make most of the noise, the worst first.

    Tensors that share an encoding, such as the parts of a packed state, are one quantizer.
    """
    effects: dict[Cause, float] = {}
    for group in candidate.plan.groups:
        if group.sources:
            effect = sum(errors[name].effect for name in group.sources)
            effects[_with_activations(group, candidate)] = effect
    for layer in candidate.plan.layers:
        if layer.weight in errors:
            effects[(layer.node.name,)] = errors[layer.weight].effect
    total, covered = sum(effects.values()), 0.0
    for cause in sorted(effects, key=lambda cause: -effects[cause]):
        if covered >= WANTED_SHARE * total or effects[cause] < LEAST_SHARE * total:
            return
        covered += effects[cause]
        yield cause


def _with_activations(group: EncodingGroup, candidate: Candidate) -> Cause:
    """Add the results of the activation functions that read the group.

    Such a result has about the same scale, so it would bring the same error back.
    """
    results = (each.measured_at for each in group.consumers if each.function)
    return (*group.tensors, *(name for name in results if name in candidate.encodings.tensors))


def _before_steep_functions(candidate: Candidate) -> Cause:
    """Return the tensors between the last layers and each Log, Sqrt or divisor, as in a spectrum.

    Such a function magnifies the error of small values, or makes it infinite. A first-order
    estimate misses that, and freeing one tensor of the chain does not help.
    """
    network, wanted = candidate.network, set[str]()
    for fused in candidate.plan.fused_ops:
        if fused.float_reason is FloatReason.WIDE_RANGE:
            node = fused.nodes[0]
            wanted.update(node.inputs[:1] if node.has(Trait.STEEP_AT_ZERO) else node.inputs[1:])
    wanted &= candidate.encodings.tensors.keys()
    nodes = network.upstream(wanted, through=lambda node: kind_of(node) is not Kind.LAYER)
    region = wanted | reads_of(nodes)
    return tuple(name for name in candidate.encodings.tensors if name in region)


def _gain(results: Sequence[_BeforeAndAfter]) -> Gain:
    """Compare output by output, so that one that becomes exact still counts."""
    before = _levels(merged(result.before for result in results))
    after = _levels(merged(result.after for result in results))
    gains = {name: after[name] - level for name, level in before.items() if level < HIGHEST_DB}
    return Gain(float(np.mean(list(gains.values()))) if gains else 0, gains)


def _levels(outputs: Mapping[str, ErrorSums]) -> dict[str, float]:
    return {
        name: float(np.clip(sums.loss(name).worst_db, LOWEST_DB, HIGHEST_DB))
        for name, sums in outputs.items()
    }
