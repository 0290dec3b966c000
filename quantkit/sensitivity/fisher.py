"""Measure sensitivities: one forward and one backward pass for each sample."""

import zlib
from collections import ChainMap
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from quantkit.data.samples import Samples
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network
from quantkit.graph.queries import channel_axes
from quantkit.graph.session import Session
from quantkit.sensitivity.autograd import Autograd
from quantkit.sensitivity.output_gradients import OutputGradients
from quantkit.sensitivity.sensitivity import Sensitivity, ValueSensitivity
from quantkit.targets.plan import Plan
from quantkit.utils.arrays import Array, Feed, by_channel, coprime_stride

PLACES_FOR_MOMENTS = 512


class Bounded(Protocol):
    """Anything that knows a tensor's smallest and largest value, such as its statistics."""

    @property
    def low(self) -> float: ...

    @property
    def high(self) -> float: ...


class BackwardPass:
    """Gives a sample's float tensors, and the gradients that reach them from the results."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self._network, self.autograd = network, Autograd(network)
        self._session = Session(network.exposing(network.producer))
        self._output_gradients = OutputGradients(network)
        # What enters an operator that has no gradient here must count as a result itself.
        self._results = dict.fromkeys(plan.results) | dict.fromkeys(
            name
            for node in network.nodes
            if node.output in plan.before_results and not self.autograd.can_cross(node)
            for name in node.reads
            if name in network.live and network.tensors[name].dtype == np.float32
        )

    def start(self, feed: Feed) -> tuple[Mapping[str, Array], Feed]:
        """All tensors, and the seeds for `autograd.backward`."""
        tensors = ChainMap(feed, self._session.run(feed), dict(self._network.constants))
        # Seeded by the sample itself, so that neither order nor threads matter.
        random = np.random.default_rng(
            [zlib.crc32(np.ravel(array).data) for array in feed.values()]
        )
        with np.errstate(all="ignore"):
            return tensors, dict(
                self._output_gradients.at(n, tensors, random) for n in self._results
            )


def fisher_sensitivity(
    network: Network, plan: Plan, ranges: Mapping[str, Bounded], samples: Samples
) -> Sensitivity:
    images = samples.pixel_ranges().keys() & network.inputs  # Their ranges are settled.
    backward_pass, axes, sources = (
        BackwardPass(network, plan),
        channel_axes(network),
        set(plan.sources),
    )
    layers = {
        each.output: found for each in plan.layers if (found := Linear.of(network, each.node))
    }
    consumed = {
        consumer.measured_at: consumer.tensor
        for group in plan.groups
        for consumer in group.consumers
    }

    def record(
        found: Sensitivity, tensors: Mapping[str, Array], name: str, gradient: Array
    ) -> None:
        squares = np.square(gradient)
        if name in consumed:
            seen = ranges[consumed[name]]
            found.by_value[name] = ValueSensitivity.of(
                tensors[consumed[name]], squares, seen.low, seen.high
            )
        if linear := layers.get(name):
            found.moments[name] = _moments(tensors[linear.node.inputs[0]], linear.input_axis)
            found.places[0][name] = linear.by_channel(squares).sum(axis=0)
        elif name in sources:
            squares *= tensors[name] != 0  # Zero lies on a code, and so has no error.
        if linear or name in sources:
            others = tuple(axis for axis in range(squares.ndim) if axis != axes.get(name))
            found.channels[name] = np.atleast_1d(squares.sum(others)).astype(float)

    def measure(feed: Feed) -> Sensitivity:
        found = Sensitivity(places=[{}])
        tensors, output_gradients = backward_pass.start(feed)
        with np.errstate(all="ignore"):
            for name, gradient in backward_pass.autograd.backward(
                tensors, output_gradients, images
            ):
                if name in consumed or name in layers or name in sources:
                    is_sound = np.isfinite(np.vdot(gradient, gradient))
                    record(found, tensors, name, gradient if is_sound else np.zeros_like(gradient))
        return found

    return sum(samples.map(measure, "Weighing"), Sensitivity())


def _moments(data: Array, axis: int) -> Array:
    rows = by_channel(data, axis)
    rows = rows[:, :: coprime_stride(rows.shape[1], PLACES_FOR_MOMENTS)].astype(float)
    return np.stack([np.full(len(rows), rows.shape[1]), rows.sum(1), np.square(rows).sum(1)])
