"""Check the samples: is the report's set really unseen, and is the calibration set healthy?"""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from quantkit.arrays import Array, Feed, digest, subsample
from quantkit.engine.cache import Cache
from quantkit.engine.samples import Samples
from quantkit.engine.statistics import StatisticsFile
from quantkit.graph.network import Network
from quantkit.graph.operators.layers import Linear
from quantkit.graph.session import LazySession
from quantkit.loading.samples import DataSplit
from quantkit.loading.statistics import listing_digest
from quantkit.run.records.report import SampleCounts, SampleHealth
from quantkit.targets.plan import Plan

CHECKED_SAMPLES, SIGNAL_SAMPLES = 128, 4

log = logging.getLogger(__name__)


def check_samples(network: Network, plan: Plan, samples: Samples) -> SampleHealth:
    samples = samples.shuffled().first(CHECKED_SAMPLES)
    digests, duplicates, blank = set(), [], []
    for sample, found in zip(samples.items, samples.map(_looked_at, "Checking"), strict=True):
        if found.digest in digests:
            duplicates.append(sample.short_name)
        if found.is_blank:
            blank.append(sample.short_name)
        digests.add(found.digest)
    signal_to_bias = _signal_to_bias(network, plan, samples.first(SIGNAL_SAMPLES))
    return SampleHealth(
        checked=len(samples), duplicates=duplicates, blank=blank, signal_to_bias=signal_to_bias
    )


class _Look(NamedTuple):
    digest: bytes
    is_blank: bool


def _looked_at(feed: Feed) -> _Look:
    return _Look(digest(feed), all(map(_is_blank, feed.values())))


def _is_blank(array: Array) -> bool:
    """Return whether the array is constant. An image may have two values for each channel.

    One value is the image's colour, and the other is its padding.
    """
    values = np.unique(subsample(array, 4096))
    return array.size > 16 and len(values) <= (6 if array.ndim == 4 else 1)


def _signal_to_bias(network: Network, plan: Plan, samples: Samples) -> list[float]:
    """Return a ratio for each convolution with a bias, if the first layer is one."""
    layers = {}
    for layer in plan.layers:
        if layer.bias and network.constants[layer.bias].any():
            linear = Linear.of(network, layer.node)
            if linear and linear.is_convolution:
                layers[layer] = linear
    if not plan.layers or plan.layers[0] not in layers:
        return []
    session = LazySession(network.with_outputs(layer.output for layer in layers))

    def variances(feed: Feed) -> list[float]:
        tensors = session.run(feed)
        return [
            linear.by_channel(tensors[layer.output]).var(axis=1).mean()
            for layer, linear in layers.items()
        ]

    feed = samples.items[0].load()
    halved = {name: x / 2 for name, x in feed.items() if x.dtype.kind == "f" and x.ndim > 2}
    if halved and 0 < variances(feed)[0] < 1.1 * variances(feed | halved)[0]:
        return []  # The model normalizes each sample, so no --mean and --std change its signal.
    signals = np.mean(list(samples.map(variances, "Checking")), axis=0)
    biases = [network.constants[layer.bias] for layer in layers if layer.bias]
    energies = [np.mean(np.square(bias, dtype=float)) for bias in biases]
    return [float(ratio) for ratio in np.sqrt(signals / energies)]


def sample_counts(
    split: DataSplit, files: Sequence[StatisticsFile], is_streaming: bool, cache: Cache
) -> SampleCounts:
    """Count the report's samples, and those of them that calibration or --statistics saw too."""
    digests = split.report.digests
    by_content = all(file.digests is not None for file in files)
    if not by_content:
        log.warning(
            "--statistics do not hold the samples' digests, so only names could be compared "
            "with the report's samples."
        )
    is_seen = [True] * len(digests)
    if split.source != "calibration":
        is_seen = _seen(split, files, is_streaming, cache)
    return SampleCounts(
        calibration=len(split.calibration),
        report=len(split.report),
        source=split.source,
        shared=_in_seen_sequences(split.report, is_seen),
        fingerprint=_fingerprint(sample.short_name for sample in split.report.items),
        content_fingerprint=_fingerprint(digests),
        distinct=len(digests if is_streaming else set(digests)),
        skipped=split.report_skipped,
        compared_by_content=by_content,
        calibration_available=split.calibration_available,
        report_available=split.report_available,
        subset=split.subset,
    )


def _seen(
    split: DataSplit, files: Sequence[StatisticsFile], is_streaming: bool, cache: Cache
) -> list[bool]:
    """Return, for each of the report's samples, whether calibration or --statistics had it."""
    calibration, report = split.calibration, split.report
    listing = listing_digest(split.listed) if files else None
    contents, positions = set[str](), set[int]()
    for file in files:
        contents.update(file.digests or ())
        if file.origin.listing == listing:
            positions.update(file.positions)
    if not is_streaming:  # Without its state, a step such as one token is not unique.
        contents.update(calibration.digests)
    # The same values may be stored in another format, so the model's inputs are compared too.
    feeds = set(cache.call(_feed_digests, calibration))
    rows = zip(report.items, report.digests, _feed_digests(report), strict=True)
    return [
        content in contents or feed in feeds or sample.position in positions
        for sample, content, feed in rows
    ]


def _in_seen_sequences(samples: Samples, is_seen: Sequence[bool]) -> int:
    """Count the seen steps of the sequences that were mostly seen. Most samples are one step.

    Different recordings may well share a few steps, such as the silence at their start.
    """
    starts = [index for index, sample in enumerate(samples.items) if not (index and sample.step)]
    sequences = [is_seen[start:end] for start, end in pairwise([*starts, len(samples)])]
    return sum(sum(steps) for steps in sequences if sum(steps) > len(steps) / 2)


def _fingerprint(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(texts)).encode(errors="replace")).hexdigest()[:16]


def _feed_digests(samples: Samples) -> list[str]:
    return [each.hex() for each in samples.map(digest, "Hashing")]
