"""The calibration runner: one pass, in constant memory."""

from collections.abc import Sequence

from quantkit.arrays import Feed
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.observe.statistics import Statistics
from quantkit.operators import channel_axes
from quantkit.runtime import Session
from quantkit.sums import merged


def observe(network: Network, names: Sequence[str], samples: Samples) -> dict[str, Statistics]:
    computed = [name for name in names if name not in network.inputs]
    session = Session(network.exposing(computed or network.outputs))
    axes = channel_axes(network)

    def measure(feed: Feed) -> dict[str, Statistics]:
        tensors = feed | session.run(feed)
        return {name: Statistics.of(tensors[name], axes.get(name)) for name in names}

    return merged(samples.map(measure, "Observing"))
