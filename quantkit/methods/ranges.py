"""Choose an encoding for every tensor of a plan, from its statistics.

The arithmetic of each observer is in `quant/observers.py`. This module decides what an observer
sees, and knows the tensors whose range follows from something else: a probability, an image, or a
detector's logits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.engine.sensitivity import ValueSensitivity
from quantkit.engine.statistics import Statistics
from quantkit.errors import QuantkitError, suggestion
from quantkit.graph.cut import function_of
from quantkit.graph.network import Network
from quantkit.graph.operators.table import operator
from quantkit.graph.provenance import INSIDE_NORM, ROUGH
from quantkit.quant.encoding import Encoding, Encodings, QuantSpec
from quantkit.quant.observers import (
    ConsumerInput,
    Distribution,
    LookupTable,
    Observer,
    Range,
    align_levels,
    least_consumer_error,
)
from quantkit.quant.trained import TrainedScales, held_encoding
from quantkit.quant.weights import Layer, WeightScales, round_to_nearest
from quantkit.recipe.registry import OBSERVERS, resolve_entry
from quantkit.targets.plan import Consumer, EncodingGroup, Plan

SURE_LOGIT = 5.0  # a score of 0.99
FEWEST_STEPS = 2  # of the smallest rough factor of a normalization
# A trained range was fitted to other samples, so it may lack the last tenth of a tensor's.
TOLERATED_SHARE = 0.9
UNLIMITED = [-np.inf, np.inf]
MOST_ALIGNED_BITS = 8  # with more bits, the lookup table is large and the gain is tiny


@dataclass(frozen=True)
class RangeOptions:
    """Everything that decides the activation ranges, other than the statistics."""

    observer: str = "auto"
    # The range that any image can have, by input.
    pixels: Mapping[str, Range] = field(default_factory=dict)
    given: Mapping[str, Range] = field(default_factory=dict)  # ranges set by the user
    trained: TrainedScales = field(default_factory=TrainedScales)  # of a quantized model
    # The sensitivities by which `auto` weights the values.
    by_value: Mapping[str, ValueSensitivity] = field(default_factory=dict)
    # The weight of a clipping error relative to a rounding error of the same size. Clipping errors
    # of neighbouring values add up, while rounding errors cancel. Also, large values usually matter
    # most.
    clip_penalty: float = 4

    def check(self, plan: Plan) -> None:
        """Reject a range for a tensor that is not quantized, and different ranges in one group."""
        quantized = [name for group in plan.groups for name in group.tensors]
        if unknown := self.given.keys() - quantized:
            name = min(unknown)
            raise QuantkitError(
                f"the recipe gives a range for {name!r}, which is not a quantized activation."
                + (suggestion(name, quantized) or " encodings.json lists them.")
            )
        for group in plan.groups:
            names = [name for name in group.tensors if name in self.given]
            if len({self.given[name] for name in names}) > 1:
                raise QuantkitError(f"{names} share one encoding. Give them one range.")


def choose_encodings(
    network: Network, plan: Plan, statistics: Mapping[str, Statistics], options: RangeOptions
) -> Encodings:
    """Choose activation ranges with the observer, and round weights to nearest."""
    chooser = _RangeChooser(network, statistics, options)
    chosen: dict[str, Encoding] = {}
    for group in plan.groups:
        chosen |= dict.fromkeys((*group.tensors, *group.constants), chooser.encoding(group))
    if options.observer == "auto":
        chosen = chooser.with_aligned_levels(plan, chosen)

    tensors, constants = {}, {}
    for group in plan.groups:
        for name in group.tensors:
            tensors[name] = chosen[name]
        for name in group.constants:
            constants[name] = chosen[name].stored(network.constants[name])
    for layer in plan.layers:
        constants |= _rounded(network, layer, chosen[layer.data], options.trained).constants
    return Encodings(tensors, constants)


def _rounded(network: Network, layer: Layer, data: Encoding, trained: TrainedScales) -> Encodings:
    levels = trained.kept_levels(network, layer)
    if levels is None:
        return round_to_nearest(network, layer, data)
    bias = network.constants[layer.bias] if layer.bias else None
    return WeightScales.limited(layer, data, *levels, bias).to_nearest(network)


@dataclass(frozen=True)
class _RangeChooser:
    """Chooses the encoding of a group. Its `ends` are values that the range must contain."""

    network: Network
    statistics: Mapping[str, Statistics]
    options: RangeOptions

    def encoding(self, group: EncodingGroup) -> Encoding:
        options, spec = self.options, group.spec
        if given := options.given.keys() & group.tensors:
            return spec.encoding(*options.given[given.pop()])  # They are all the same.
        if trained := self._trained(group):
            return trained
        ends = [0.0]
        for name in group.constants:
            values = self.network.constants[name]
            ends += [values.min(initial=0), values.max(initial=0)]

        if _is_rough(group):
            ends += self._rough_ends(group)
        elif options.observer != "auto":
            ends += self._observer_ends(group)
        elif group.bounds:
            ends += [end * _known_range_fraction(spec) for end in group.bounds]
        elif options.pixels.keys() & group.sources:
            ends += self._image_ends(group)
            fraction, cover = _known_range_fraction(spec), not spec.power_of_two
            return spec.encoding(min(ends) * fraction, max(ends) * fraction, cover)
        elif limit := group.logit_limit:
            ends += list(np.clip(self._extremes(group.sources), -limit, limit))
            # A head may have seen only background, but must still be able to report an object.
            ends.append(min(-min(ends), SURE_LOGIT))
        elif group.consumers:
            # The expected tails end at a Clip. Saturation then does its work, which chips rely on.
            limits = [self._clip_limits(name) for name in group.sources] or [UNLIMITED]
            ends += list(np.clip(self._auto_ends(group), np.min(limits), np.max(limits)))
            if not all(map(self._is_bounded, group.sources)):
                ends = [end * spec.headroom for end in ends]
        return spec.encoding(min(ends), max(ends))

    def with_aligned_levels(
        self, plan: Plan, chosen: Mapping[str, Encoding]
    ) -> dict[str, Encoding]:
        """Align the levels of each group whose sources are all results of activation functions."""
        bits: dict[str, int] = {}
        functions: dict[str, Consumer] = {}  # by their output
        for group in plan.groups:
            bits |= dict.fromkeys(group.tensors, group.spec.bits)
            functions |= {each.measured_at: each for each in group.consumers if each.function}

        aligned = dict(chosen)
        for group in filter(self._can_be_aligned, plan.groups):
            if not all(name in functions for name in group.sources):
                continue
            producers = [functions[name] for name in group.sources]
            if any(bits[producer.tensor] != group.spec.bits for producer in producers):
                continue
            tables = [
                LookupTable.of(read, aligned[producer.tensor], group.spec)
                for producer, read in zip(producers, self._inputs_of(producers), strict=True)
            ]
            start = aligned[group.tensors[0]]
            encoding = align_levels(start, tables, self.options.clip_penalty, group.spec)
            aligned |= dict.fromkeys(group.tensors, encoding)
        return aligned

    def _can_be_aligned(self, group: EncodingGroup) -> bool:
        """Whether the group's encoding depends only on the error that `auto` minimizes."""
        if group.bounds or group.constants or self.options.given.keys() & group.tensors:
            return False
        if _is_rough(group) or self._trained(group):
            return False
        spec = group.spec
        return bool(group.sources) and spec.is_unconstrained and spec.bits <= MOST_ALIGNED_BITS

    def _trained(self, group: EncodingGroup) -> Encoding | None:
        """Return the finest trained encoding in the group that clips none of its other values."""
        network, trained = self.network, self.options.trained
        if not trained:
            return None
        own = {name: trained.of(network, name) for name in (*group.tensors, *group.constants)}
        for given in sorted(filter(None, own.values()), key=lambda each: each.scale):
            ends = self._extremes([name for name in group.sources if own[name] != given])
            for values in (network.constants[name] for name in group.constants):
                ends += [values.min(initial=0), values.max(initial=0)]
            held = held_encoding(given, group.spec)
            if held and not given.clipped(np.array(ends) * TOLERATED_SHARE):
                return held
        return None

    def _observer_ends(self, group: EncodingGroup) -> list[float]:
        """Return the range that an observer other than `auto` chooses for all sources together."""
        if not group.sources:
            return []
        observer: Observer = resolve_entry(OBSERVERS[self.options.observer])
        joined = Distribution.join([self.statistics[name].distribution() for name in group.sources])
        return list(observer(joined, group.spec)) if joined.low < joined.high else []

    def _rough_ends(self, group: EncodingGroup) -> list[float]:
        """No sensitivity shows what a rough factor needs: it may be clipped, but never be 0."""
        [name, *_] = group.sources
        if self.network.producer[name].op != "Pow":
            return self._extremes(group.sources)
        seen = self.statistics[name]
        return [min(seen.high, float(seen.lows.min()) * group.spec.steps / FEWEST_STEPS)]

    def _image_ends(self, group: EncodingGroup) -> list[float]:
        """Return the ends of all possible pixels, and of any values that share their encoding."""
        images = self.options.pixels.keys() & group.sources
        ends = [end for name in images for end in self.options.pixels[name]]
        if len(group.sources) > len(images):
            ends += self._extremes([consumer.tensor for consumer in group.consumers])
        return ends

    def _auto_ends(self, group: EncodingGroup) -> list[float]:
        """Return the range with the least error after the group's consumers."""
        inputs = self._inputs_of(group.consumers)
        ends = list(least_consumer_error(inputs, self.options.clip_penalty, group.spec))
        for consumer, read in zip(group.consumers, inputs, strict=True):
            # Clipped top logits become equal, which loses the prediction. So leave headroom for
            # larger logits in new samples.
            if any(node.op == "Softmax" for node in self.network.readers[consumer.tensor]):
                ends.append(read.seen.high)
        return ends

    def _inputs_of(self, consumers: Sequence[Consumer]) -> list[ConsumerInput]:
        """Return each consumer's input distribution, weighted by sensitivity if all have one.

        Weighted values cannot be compared with plain counts, so either all are weighted or none is.
        """
        by_value = self.options.by_value
        is_weighted = all(consumer.measured_at in by_value for consumer in consumers)
        inputs = []
        for consumer in consumers:
            seen = self.statistics[consumer.tensor].distribution().with_extrapolated_tails()
            if is_weighted:
                sensitivities = by_value[consumer.measured_at].at(seen.values)
                seen = replace(seen, mass=seen.mass * sensitivities)
            if consumer.function:
                inputs.append(ConsumerInput(seen, function_of(self.network, consumer.function)))
            else:
                inputs.append(ConsumerInput(seen))
        return inputs

    def _extremes(self, names: Sequence[str]) -> list[float]:
        """Return the lowest and the highest observed value of each tensor."""
        extremes = []
        for name in names:
            extremes += [self.statistics[name].low, self.statistics[name].high]
        return extremes

    def _clip_limits(self, name: str) -> list[float]:
        node, constants = self.network.producer.get(name), self.network.constants
        if not (node and node.op == "Clip"):
            return UNLIMITED
        return [float(np.squeeze(constants.get(node.input(i + 1), UNLIMITED[i]))) for i in (0, 1)]

    def _is_bounded(self, name: str) -> bool:
        """Whether new samples cannot widen this tensor's range."""
        node = self.network.producer.get(name)
        return node is not None and (node.op == "Clip" or bool(operator(node.op).bounds))


def _is_rough(group: EncodingGroup) -> bool:
    """Whether its tensors find the first factor of a normalization that is spelled out."""
    return any(INSIDE_NORM + ROUGH in name for name in group.sources)


def _known_range_fraction(spec: QuantSpec) -> float:
    """A power of two may clip the last step, so that 0 to 1 gets a scale of 1/256, not 1/128."""
    return spec.steps / spec.levels if spec.power_of_two else 1
