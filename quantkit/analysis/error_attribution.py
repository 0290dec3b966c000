"""The error that each quantizer causes on one sample, both locally and at the outputs.

The effect at the outputs is a first-order estimate: the error times the gradient. Products are
summed within a channel before they are squared, since a channel's errors often have the same sign.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.graph.network import Network
from quantkit.graph.queries import channel_axes
from quantkit.graph.session import Session
from quantkit.observers.statistics import Statistics
from quantkit.quant.encoding import Encodings
from quantkit.sensitivity.fisher import BackwardPass
from quantkit.simulate.lower import lower
from quantkit.targets.plan import Plan
from quantkit.utils.arrays import Array, Feed, coprime_stride
from quantkit.utils.difference import Difference

ALONE = "__alone"
SUBSAMPLE = 32768


@dataclass(frozen=True)
class TensorNoise:
    """The error of one quantized tensor or one layer's weight, summed over samples."""

    alone: Difference  # the local error if nothing else is quantized
    effect: float  # the estimated noise at the outputs, relative to their signal
    clipping_effect: float = 0
    # The local error in the fully quantized model.
    accumulated: Difference = Difference()  # noqa: RUF009 (frozen)
    clipped: int = 0
    unseen: int = 0  # values outside the range that calibration observed
    count: int = 0
    statistics: Statistics | None = None

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(None if a is None else a + b for a, b in pairs))  # type: ignore[arg-type]


class ErrorAttribution:
    """Measures the error of each quantizer, and estimates its effect on the outputs."""

    def __init__(
        self, network: Network, plan: Plan, encodings: Encodings, observed: Mapping[str, Statistics]
    ) -> None:
        """`observed` holds the statistics of this graph that calibration collected, if any."""
        self._encodings, self._observed, self._axes = encodings, observed, channel_axes(network)
        self._backward_pass = BackwardPass(network, plan)
        self._result_count = max(len(plan.results), 1)
        self._weights = {layer.output: layer.weight for layer in plan.layers}
        self._sources = set(plan.sources)
        computed = [name for name in plan.sources if name not in network.inputs]
        self._quantized_model = Session(
            lower(network, encodings).with_outputs(computed or network.outputs)
        )
        isolated = _isolated_layers(network, plan)
        self._isolated = (
            Session(lower(isolated, encodings.only(isolated.constants))) if isolated.nodes else None
        )

    def probe(self, feed: Feed) -> dict[str, TensorNoise]:
        """Return one sample's errors, keyed by the name of the tensor or the weight."""
        tensors, output_gradients = self._backward_pass.start(feed)
        in_model = self._quantized_model.run(feed)
        isolated = self._isolated.run(tensors) if self._isolated else {}
        errors = {}
        with np.errstate(all="ignore"):
            gradients = self._backward_pass.autograd.backward(tensors, output_gradients)
            for name, gradient in gradients:
                if name in self._weights:
                    exact, quantized = tensors[name], isolated[name + ALONE]
                    effect = self._effect(name, gradient * (quantized - exact))
                    errors[self._weights[name]] = TensorNoise(
                        _subsampled_difference(exact, quantized), effect
                    )
                if name in self._sources:
                    errors[name] = self._activation(
                        name, tensors[name], gradient, in_model.get(name)
                    )
            for name in self._sources - errors.keys():  # These have no gradient.
                errors[name] = self._activation(
                    name, tensors[name], np.zeros(()), in_model.get(name)
                )
        return errors

    def _activation(
        self, name: str, exact: Array, gradient: Array, in_model: Array | None
    ) -> TensorNoise:
        encoding, observed = self._encodings.tensors[name], self._observed.get(name)
        clamped = exact.clip(encoding.low, encoding.high)
        quantized = np.rint(clamped / np.float32(encoding.scale)) * np.float32(encoding.scale)
        unseen = (
            np.count_nonzero((exact < observed.low) | (exact > observed.high)) if observed else 0
        )
        return TensorNoise(
            alone=_subsampled_difference(exact, quantized),
            effect=self._effect(name, gradient * (quantized - exact)),
            clipping_effect=self._effect(name, gradient * (clamped - exact)),
            accumulated=_subsampled_difference(exact, quantized if in_model is None else in_model),
            clipped=encoding.clipped(exact),
            unseen=int(unseen),
            count=exact.size,
            statistics=Statistics.of(exact, self._axes.get(name)),
        )

    def _effect(self, name: str, products: Array) -> float:
        if (axis := self._axes.get(name)) is not None:
            products = products.sum(tuple(other for other in range(products.ndim) if other != axis))
        return float(np.nan_to_num(np.square(products, dtype=float).sum())) / self._result_count


def _subsampled_difference(expected: Array, actual: Array) -> Difference:
    if expected.shape != actual.shape:
        return Difference.between(expected, actual)
    stride = coprime_stride(expected.size, SUBSAMPLE)
    return Difference.between(expected.ravel()[::stride], actual.ravel()[::stride])


def _isolated_layers(network: Network, plan: Plan) -> Network:
    """Return a graph of all layers, each of which reads its input from the float graph."""
    nodes = []
    for layer in plan.layers:
        layer_nodes = {layer.node.output: layer.node, layer.output: network.producer[layer.output]}
        for node in layer_nodes.values():
            inputs = [name + ALONE if name in layer_nodes else name for name in node.inputs]
            nodes.append(node.changed(inputs, [node.output + ALONE]))
    return network.segment(nodes, [layer.output + ALONE for layer in plan.layers])
