"""Signs that the calibration samples are not what the model was made for."""

import hashlib
from dataclasses import dataclass

import numpy as np

from quantkit.arrays import Feed
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.runtime import Session
from quantkit.simulate.linear import Linear
from quantkit.targets.plan import Plan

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
    for sample, (digest, is_blank) in zip(
        samples.items, samples.map(_look, "Checking"), strict=True
    ):
        duplicates += [sample.short_name] * (digest in seen)
        blank += [sample.short_name] * is_blank
        seen.add(digest)
    return SampleHealth(
        len(samples), duplicates, blank, _drives(network, plan, samples.first(DRIVEN))
    )


def _look(feed: Feed) -> tuple[bytes, bool]:
    digest = hashlib.blake2b(b"".join(array.tobytes() for array in feed.values())).digest()
    # A plain image has one value a channel, and as many again where it is padded.
    few = (
        len(np.unique(a.ravel()[:: 1 + a.size // 4096 * 2])) <= min(6, a.size // 16)
        for a in feed.values()
    )
    return digest, all(few) and all(array.dtype.kind == "f" for array in feed.values())


def _drives(network: Network, plan: Plan, samples: Samples) -> list[float]:
    biased = (each for each in plan.layers if each.bias and network.constants[each.bias].any())
    layers = {
        each: found for each in biased if (found := Linear.of(network, each.node)) and found.slides
    }
    if not plan.layers or plan.layers[0] not in layers:
        return []
    session = Session(network.exposing(layer.output for layer in layers).to_proto())

    def variances(feed: Feed) -> list[float]:
        found = session.run(feed)
        return [x.by_channel(found[layer.output]).var(axis=1).mean() for layer, x in layers.items()]

    swings = np.mean(list(samples.map(variances, "Checking")), axis=0)
    biases = [
        np.mean(np.square(network.constants[layer.bias or ""], dtype=float)) for layer in layers
    ]
    return [float(drive) for drive in np.sqrt(swings / biases)]
