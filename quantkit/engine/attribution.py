"""The error that each quantizer causes on one sample, both locally and at the outputs.

A quantizer's effect is its own error, passed on to the outputs to first order. One backward pass
from a random output gradient gives all effects (Fisher sensitivity).

Reconstruction changes a layer's weights to correct earlier errors. That change is not an error of
the layer: only the rounding of the changed weights is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Difference, Feed, merged, subsample
from quantkit.engine.backward import BackwardPass
from quantkit.engine.runner import Recording
from quantkit.engine.samples import Samples
from quantkit.engine.statistics import Statistics
from quantkit.graph.channels import channel_axes
from quantkit.graph.choices import Follower, choices_before
from quantkit.graph.network import Network
from quantkit.graph.provenance import BEFORE_QUANTIZE
from quantkit.quant.encoding import Encodings
from quantkit.quant.lowering import lower
from quantkit.targets.plan import Plan

IN_FLOAT = "__float_weight"
SUBSAMPLE = 32768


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
    statistics: Statistics | None = None

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.alone + other.alone,
            self.effect + other.effect,
            self.clipping_effect + other.clipping_effect,
            self.accumulated + other.accumulated,
            self.clipped + other.clipped,
            self.unseen + other.unseen,
            self.count + other.count,
            self.statistics and other.statistics and self.statistics + other.statistics,
        )


class ErrorAttribution:
    """Measures the error of each quantizer, and its effect on the outputs."""

    def __init__(
        self, network: Network, plan: Plan, encodings: Encodings, observed: Mapping[str, Statistics]
    ) -> None:
        """`observed` holds the statistics of this graph that calibration collected, if any."""
        self._encodings, self._observed, self._axes = encodings, observed, channel_axes(network)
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
        errors = partial(self._errors, BackwardPass(self._network, self._plan, samples.provider))
        if not self._network.has_weights_on_disk:
            return merged(samples.map(partial(_with_outputs, errors, run), title))
        # This model is too large for two sessions at once. Each is built when it first runs.
        recording = Recording(run, samples)
        del run
        return merged(recording.map(errors, title))

    def _before_quantizer(self, name: str) -> str:
        return name + BEFORE_QUANTIZE if name in self._encodings.tensors else name

    def _errors(
        self, backward_pass: BackwardPass, feed: Feed, recorded: Feed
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
                errors[name] = self._activation(name, tensors[name], actual, gradient)

        with np.errstate(all="ignore"):
            for name, gradient in backward_pass.autograd.backward(tensors, output_gradients):
                record(name, gradient)
            for name in self._sources - errors.keys():  # These have no gradient.
                record(name, None)
        return errors

    def _activation(
        self, name: str, exact: Array, in_model: Array, gradient: Array | None
    ) -> TensorNoise:
        """`in_model` is what the tensor's quantizer receives in the quantized model."""
        encoding, observed = self._encodings.tensors[name], self._observed.get(name)
        clamped = in_model.clip(encoding.low, encoding.high)
        quantized = np.rint(clamped / np.float32(encoding.scale)) * np.float32(encoding.scale)
        unseen = (exact < observed.low) | (exact > observed.high) if observed else False
        part = subsample(exact, SUBSAMPLE)
        clipping_effect = self._effect(gradient, clamped - in_model)
        return TensorNoise(
            alone=Difference.between(part, encoding.fake_quantize(part)),
            effect=clipping_effect + self._effect(gradient, quantized - clamped, independent=True),
            clipping_effect=clipping_effect,
            accumulated=_subsampled_difference(exact, quantized),
            clipped=encoding.clipped(exact),
            unseen=int(np.count_nonzero(unseen)),
            count=exact.size,
            statistics=Statistics.of(exact, self._axes.get(name)),
        )

    def _effect(self, gradient: Array | None, error: Array, independent: bool = False) -> float:
        """Errors that are `independent` from value to value add up as energies.

        That holds for the rounding of activations, and makes the estimate far less noisy.
        """
        if gradient is None or gradient.shape != error.shape:
            return 0
        terms = gradient * error
        energy = np.vdot(terms, terms) if independent else np.square(terms.sum())
        effect = float(energy) / self._result_count
        return effect if np.isfinite(effect) else 0


def _with_outputs(
    errors: Callable[[Feed, Feed], dict[str, TensorNoise]], run: Callable[[Feed], Feed], feed: Feed
) -> dict[str, TensorNoise]:
    return errors(feed, run(feed))


def _subsampled_difference(expected: Array, actual: Array) -> Difference:
    if expected.shape != actual.shape:
        return Difference.between(expected, actual)
    return Difference.between(subsample(expected, SUBSAMPLE), subsample(actual, SUBSAMPLE))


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
