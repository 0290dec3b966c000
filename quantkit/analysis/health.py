"""Signs that the calibration samples are not what the model was made for."""

from dataclasses import dataclass

import numpy as np

from quantkit.data.samples import Samples
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.targets.plan import Plan
from quantkit.utils.arrays import Array, Feed, coprime_stride, digest

CHECKED, DRIVEN = 128, 4


@dataclass(frozen=True)
class SampleHealth:
    checked: int
    duplicates: list[str]  # each repeats an earlier sample
    blank: list[str]
    # How far each convolution's outputs swing, against its biases. Training leaves the two alike.
    drives: list[float]


def check_samples(network: Network, plan: Plan, samples: Samples) -> SampleHealth:
    samples = samples.shuffled().first(CHECKED)
    seen, duplicates, blank = set(), [], []
    for index, (key, is_blank) in enumerate(samples.map(_look, "Checking")):
        if key in seen:
            duplicates.append(samples.items[index].short_name)
        if is_blank:
            blank.append(samples.items[index].short_name)
        seen.add(key)
    drives = _drives(network, plan, samples.first(DRIVEN))
    return SampleHealth(len(samples), duplicates, blank, drives)


def _look(feed: Feed) -> tuple[bytes, bool]:
    return digest(feed), all(map(_is_blank, feed.values()))


def _is_blank(array: Array) -> bool:
    """A plain image has one value a channel, and as many again where it is padded."""
    values = np.unique(array.ravel()[:: coprime_stride(array.size, 4096)])
    return array.size > 16 and len(values) <= (6 if array.ndim == 4 else 1)


def _drives(network: Network, plan: Plan, samples: Samples) -> list[float]:
    biased = (each for each in plan.layers if each.bias and network.constants[each.bias].any())
    layers = {
        each: found for each in biased if (found := Linear.of(network, each.node)) and found.slides
    }
    if not plan.layers or plan.layers[0] not in layers:
        return []
    session = Session(network.exposing(layer.output for layer in layers))

    def variances(feed: Feed) -> list[float]:
        found = session.run(feed)
        return [x.by_channel(found[layer.output]).var(axis=1).mean() for layer, x in layers.items()]

    swings = np.mean(list(samples.map(variances, "Checking")), axis=0)
    biases = [
        np.mean(np.square(network.constants[layer.bias or ""], dtype=float)) for layer in layers
    ]
    return [float(drive) for drive in np.sqrt(swings / biases)]
