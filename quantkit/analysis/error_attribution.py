"""What each rounding does to one sample: where it stands, and at the outputs.

The effect at the outputs is a first-order estimate: the error times the gradient. Products are
summed within a channel before they are squared, since a channel's errors often pull one way.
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
class QuantizationError:
    """Sums over samples, for one rounded tensor or one layer's weight."""

    alone: Difference
    effect: float
    clipping_effect: float = 0
    accumulated: Difference = Difference()  # noqa: RUF009 (frozen)
    clipped: int = 0
    unseen: int = 0
    count: int = 0
    statistics: Statistics | None = None

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(None if own is None else own + theirs for own, theirs in pairs))  # type: ignore[arg-type]


class ErrorAttribution:
    def __init__(
        self, network: Network, plan: Plan, encodings: Encodings, seen: Mapping[str, Statistics]
    ) -> None:
        """`seen` has whatever statistics calibration gathered of this graph."""
        self._encodings, self._seen, self._axes = encodings, seen, channel_axes(network)
        self._backward_pass, self._results = BackwardPass(network, plan), max(len(plan.results), 1)
        self._weights = {layer.output: layer.weight for layer in plan.layers}
        self._sources = set(plan.sources)
        computed = [name for name in plan.sources if name not in network.inputs]
        self._whole = Session(lower(network, encodings).exposing(computed or network.outputs))
        alone = _layers_apart(network, plan)
        self._alone = (
            Session(lower(alone, encodings.only(alone.constants))) if alone.nodes else None
        )

    def probe(self, feed: Feed) -> dict[str, QuantizationError]:
        """By the name of the tensor or the weight."""
        tensors, output_gradients = self._backward_pass.start(feed)
        whole, alone = self._whole.run(feed), self._alone.run(tensors) if self._alone else {}
        found = {}
        with np.errstate(all="ignore"):
            autograd = self._backward_pass.autograd.backward(tensors, output_gradients)
            for name, gradient in autograd:
                if name in self._weights:
                    exact, rounded = tensors[name], alone[name + ALONE]
                    effect = self._effect(name, gradient * (rounded - exact))
                    found[self._weights[name]] = QuantizationError(_sampled(exact, rounded), effect)
                if name in self._sources:
                    found[name] = self._activation(name, tensors[name], gradient, whole.get(name))
            for name in self._sources - found.keys():  # No gradient reaches these.
                found[name] = self._activation(name, tensors[name], np.zeros(()), whole.get(name))
        return found

    def _activation(
        self, name: str, exact: Array, gradient: Array, whole: Array | None
    ) -> QuantizationError:
        encoding, seen = self._encodings.tensors[name], self._seen.get(name)
        inside = exact.clip(encoding.low, encoding.high)
        rounded = np.rint(inside / np.float32(encoding.scale)) * np.float32(encoding.scale)
        return QuantizationError(
            alone=_sampled(exact, rounded),
            effect=self._effect(name, gradient * (rounded - exact)),
            clipping_effect=self._effect(name, gradient * (inside - exact)),
            accumulated=_sampled(exact, rounded if whole is None else whole),
            clipped=encoding.clipped(exact),
            unseen=int(np.count_nonzero((exact < seen.low) | (exact > seen.high))) if seen else 0,
            count=exact.size,
            statistics=Statistics.of(exact, self._axes.get(name)),
        )

    def _effect(self, name: str, products: Array) -> float:
        if (axis := self._axes.get(name)) is not None:
            products = products.sum(tuple(other for other in range(products.ndim) if other != axis))
        return float(np.nan_to_num(np.square(products, dtype=float).sum())) / self._results


def _sampled(expected: Array, actual: Array) -> Difference:
    if expected.shape != actual.shape:
        return Difference.between(expected, actual)
    stride = coprime_stride(expected.size, SUBSAMPLE)
    return Difference.between(expected.ravel()[::stride], actual.ravel()[::stride])


def _layers_apart(network: Network, plan: Plan) -> Network:
    """Every layer side by side, each reading the float graph's tensor."""
    nodes = []
    for layer in plan.layers:
        own = {layer.node.output: layer.node, layer.output: network.producer[layer.output]}
        for node in own.values():
            inputs = [name + ALONE if name in own else name for name in node.inputs]
            nodes.append(node.changed(inputs, [node.output + ALONE]))
    return network.segment(nodes, [layer.output + ALONE for layer in plan.layers])
