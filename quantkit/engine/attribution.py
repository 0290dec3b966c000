"""The error that each quantizer causes on one sample, both locally and at the outputs.

A quantizer's effect is its own error, passed on to the outputs to first order. One backward pass
from a random output gradient gives all effects (Fisher sensitivity).

Reconstruction changes a layer's weights to correct earlier errors. That change is not an error of
the layer: only the rounding of the changed weights is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Difference, Feed, coprime_stride, merged, subsample
from quantkit.engine.backward import BackwardPass
from quantkit.engine.runner import Recording
from quantkit.engine.samples import Samples
from quantkit.engine.statistics import Statistics, TensorSummary
from quantkit.graph.channels import channel_axes
from quantkit.graph.choices import Follower, choices_before
from quantkit.graph.cut import Function
from quantkit.graph.network import Network
from quantkit.graph.provenance import BEFORE_QUANTIZE
from quantkit.graph.session import fitting_provider
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.quant.lowering import lower
from quantkit.targets.plan import Plan

IN_FLOAT = "__float_weight"
EVERYTHING = (-np.inf, np.inf)
# The values of a tensor from which its local error is measured, and the effect of its rounding.
SUBSAMPLE, ROUNDED_VALUES = 2**13, 2**17
HISTOGRAM_VALUES = 2**14  # over all samples


@dataclass(frozen=True)
class TensorNoise:
    """The error of one quantized tensor or one layer's weight, summed over samples."""

    alone: Difference  # the local error if nothing else is quantized
    effect: float  # the noise that it causes at the outputs, relative to their signal
    clipping_effect: float = 0
    # The local error in the fully quantized model.
    accumulated: Difference = Difference()  # noqa: RUF009 (frozen)
    clipped: int = 0
    unseen: int = 0  # values outside the range that calibration observed
    count: int = 0
    summaries: tuple[TensorSummary, ...] = ()  # Only a few are ever turned into statistics.

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.alone + other.alone,
            self.effect + other.effect,
            self.clipping_effect + other.clipping_effect,
            self.accumulated + other.accumulated,
            self.clipped + other.clipped,
            self.unseen + other.unseen,
            self.count + other.count,
            self.summaries + other.summaries,
        )


class ErrorAttribution:
    """Measures the error of each quantizer, and its effect on the outputs."""

    def __init__(
        self, network: Network, plan: Plan, encodings: Encodings, observed: Mapping[str, Statistics]
    ) -> None:
        """`observed` holds the statistics of this graph that calibration collected, if any."""
        self._encodings, self._axes = encodings, channel_axes(network)
        self._observed = {name: (each.low, each.high) for name, each in observed.items()}
        self._network, self._plan = network, plan
        self._result_count = max(len(plan.results), 1)
        self._weights = {layer.output: layer.weight for layer in plan.layers}
        self._sources = set(plan.sources)
        computed = (n for n in (*plan.sources, *self._weights) if n not in network.inputs)
        exposed = [
            *map(self._before_quantizer, computed),
            *(name + IN_FLOAT for name in self._weights),
        ]
        quantized = lower(_with_float_copies(network, plan, encodings), encodings)
        self._quantized_model = quantized.with_outputs(exposed or network.outputs)

    def measure(self, samples: Samples, title: str) -> dict[str, TensorNoise]:
        """Return the errors, keyed by the name of the tensor or the weight."""
        choices = choices_before(self._network, [*self._sources, *self._weights])
        run = Follower(self._quantized_model, self._network, choices).run
        backward_pass = BackwardPass(self._network, self._plan, fitting_provider(samples.provider))
        errors = partial(self._errors, backward_pass, HISTOGRAM_VALUES // len(samples))
        if not self._network.has_weights_on_disk:
            return merged(samples.map(partial(_with_outputs, errors, run), title))
        # This model is too large for two sessions at once. Each is built when it first runs.
        recording = Recording(run, samples)
        del run
        return merged(recording.map(errors, title))

    def _before_quantizer(self, name: str) -> str:
        return name + BEFORE_QUANTIZE if name in self._encodings.tensors else name

    def _errors(
        self, backward_pass: BackwardPass, kept_values: int, feed: Feed, recorded: Feed
    ) -> dict[str, TensorNoise]:
        tensors, output_gradients = backward_pass.start(feed)
        in_model = recorded | {self._before_quantizer(name): array for name, array in feed.items()}
        errors = {}

        def record(name: str, gradient: Array | None) -> None:
            if name in self._weights:
                exact, actual = in_model[name + IN_FLOAT], in_model[self._before_quantizer(name)]
                errors[self._weights[name]] = TensorNoise(
                    _subsampled_difference(exact, actual), self._effect(gradient, actual - exact)
                )
            if name in self._sources:
                actual = in_model[self._before_quantizer(name)]
                summary = TensorSummary.of(tensors[name], self._axes.get(name), 0, kept_values)
                errors[name] = self._activation(name, tensors[name], summary, actual, gradient)

        with np.errstate(all="ignore"):
            for name, gradient in backward_pass.autograd.backward(tensors, output_gradients):
                record(name, gradient)
            for name in self._sources - errors.keys():  # These have no gradient.
                record(name, None)
        return errors

    def _activation(
        self,
        name: str,
        exact: Array,
        summary: TensorSummary,
        in_model: Array,
        gradient: Array | None,
    ) -> TensorNoise:
        """`in_model` is what the tensor's quantizer receives in the quantized model."""
        encoding, (low, high) = self._encodings.tensors[name], self._observed.get(name, EVERYTHING)
        lowest, highest = summary.lows.min(initial=np.inf), summary.highs.max(initial=-np.inf)
        unseen = 0 if low <= lowest and highest <= high else (exact < low) | (exact > high)
        part = subsample(exact, SUBSAMPLE)
        excess = in_model.clip(encoding.low, encoding.high)
        excess -= in_model
        clipping_effect = self._effect(gradient, excess)
        return TensorNoise(
            alone=Difference.between(part, encoding.fake_quantize(part)),
            effect=clipping_effect + self._rounding_effect(gradient, in_model, encoding),
            clipping_effect=clipping_effect,
            accumulated=_subsampled_difference(
                exact, in_model, partial(_rounded, encoding=encoding)
            ),
            clipped=encoding.clipped(exact),
            unseen=int(np.count_nonzero(unseen)),
            count=exact.size,
            summaries=(summary,),
        )

    def _effect(self, gradient: Array | None, error: Array) -> float:
        if gradient is None or gradient.shape != error.shape:
            return 0
        return self._per_result(np.vdot(gradient, error) ** 2)

    def _rounding_effect(self, gradient: Array | None, values: Array, encoding: Encoding) -> float:
        """These errors are independent, so their energies add up. That estimate is less noisy."""
        if gradient is None or gradient.shape != values.shape:
            return 0
        inside = subsample(values, ROUNDED_VALUES).clip(encoding.low, encoding.high)
        terms = subsample(gradient, ROUNDED_VALUES) * (_rounded(inside, encoding) - inside)
        return self._per_result(np.vdot(terms, terms) * coprime_stride(values.size, ROUNDED_VALUES))

    def _per_result(self, energy: Any) -> float:
        return float(energy) / self._result_count if np.isfinite(energy) else 0


def _rounded(values: Array, encoding: Encoding) -> Array:
    """Unlike `fake_quantize`, this keeps a NaN."""
    scale = np.float32(encoding.scale)
    return np.asarray(np.rint(values.clip(encoding.low, encoding.high) / scale) * scale)


def _with_outputs(
    errors: Callable[[Feed, Feed], dict[str, TensorNoise]], run: Callable[[Feed], Feed], feed: Feed
) -> dict[str, TensorNoise]:
    return errors(feed, run(feed))


def _subsampled_difference(
    expected: Array, actual: Array, change: Function = np.asarray
) -> Difference:
    """`change` is applied to the actual values that are compared."""
    if expected.shape != actual.shape:
        return Difference.between(expected, actual)
    return Difference.between(subsample(expected, SUBSAMPLE), change(subsample(actual, SUBSAMPLE)))


def _with_float_copies(network: Network, plan: Plan, encodings: Encodings) -> Network:
    """Add a copy of each layer that reads the same input, but whose constants are not rounded."""
    nodes, constants = list(network.nodes), dict(network.constants)
    fitted = {n: a.unrounded for n, a in encodings.constants.items() if a.unrounded is not None}
    for layer in plan.layers:
        own = {layer.node.output: layer.node, layer.output: network.producer[layer.output]}
        copied = {name: network.constants[name] for name in (layer.weight, layer.bias) if name}
        constants |= {n + IN_FLOAT: fitted.get(n, values) for n, values in copied.items()}
        for node in own.values():
            inputs = [n + IN_FLOAT if n in own or n in copied else n for n in node.inputs]
            nodes.append(node.changed(inputs, [node.output + IN_FLOAT], node.output + IN_FLOAT))
    return replace(network, nodes=nodes, constants=constants)
