"""Measure sensitivities: one forward and one backward pass for each sample."""

import zlib
from collections import ChainMap
from collections.abc import Mapping

import numpy as np

from quantkit.arrays import Array, Feed, by_channel
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.observe.seeds import Seeds
from quantkit.observe.sensitivity import Curve, Sensitivity
from quantkit.observe.statistics import Statistics, coprime_stride
from quantkit.operators import channel_axes
from quantkit.runtime import Session
from quantkit.simulate.gradients import Gradients
from quantkit.simulate.linear import Linear
from quantkit.targets.plan import Plan

PLACES_FOR_MOMENTS = 512


class Weigher:
    """Gives a sample's float tensors, and the gradients that reach them from the results."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self._network, self.gradients = network, Gradients(network)
        self._session = Session(network.exposing(network.producer))
        self._seeds = Seeds(network)
        # What enters an operator that has no gradient here must count as a result itself.
        self._results = dict.fromkeys(plan.results) | dict.fromkeys(
            name
            for node in network.nodes
            if node.output in plan.before_results and not self.gradients.can_cross(node)
            for name in node.reads
            if name in network.live and network.tensors[name].dtype == np.float32
        )

    def start(self, feed: Feed) -> tuple[Mapping[str, Array], Feed]:
        """All tensors, and the seeds for `gradients.backward`."""
        tensors = ChainMap(feed, self._session.run(feed), dict(self._network.constants))
        # Seeded by the sample itself, so that neither order nor threads matter.
        random = np.random.default_rng(
            [zlib.crc32(np.ravel(array).data) for array in feed.values()]
        )
        with np.errstate(all="ignore"):
            return tensors, dict(self._seeds.at(n, tensors, random) for n in self._results)


def weigh(
    network: Network, plan: Plan, statistics: Mapping[str, Statistics], samples: Samples
) -> Sensitivity:
    images = samples.pixel_ranges().keys() & network.inputs  # Their ranges are settled.
    weigher, axes, sources = Weigher(network, plan), channel_axes(network), set(plan.sources)
    layers = {
        each.output: found for each in plan.layers if (found := Linear.of(network, each.node))
    }
    viewed = {view.weighed_at: view.tensor for group in plan.groups for view in group.views}

    def record(
        found: Sensitivity, tensors: Mapping[str, Array], name: str, gradient: Array
    ) -> None:
        squares = np.square(gradient)
        if name in viewed:
            seen = statistics[viewed[name]]
            found.curves[name] = Curve.of(tensors[viewed[name]], squares, seen.low, seen.high)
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
        tensors, seeds = weigher.start(feed)
        with np.errstate(all="ignore"):
            for name, gradient in weigher.gradients.backward(tensors, seeds, images):
                if name in viewed or name in layers or name in sources:
                    is_sound = np.isfinite(np.vdot(gradient, gradient))
                    record(found, tensors, name, gradient if is_sound else np.zeros_like(gradient))
        return found

    return sum(samples.map(measure, "Weighing"), Sensitivity())


def _moments(data: Array, axis: int) -> Array:
    rows = by_channel(data, axis)
    rows = rows[:, :: coprime_stride(rows.shape[1], PLACES_FOR_MOMENTS)].astype(float)
    return np.stack([np.full(len(rows), rows.shape[1]), rows.sum(1), np.square(rows).sum(1)])
