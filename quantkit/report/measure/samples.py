"""Check the samples: is the report's set really unseen, and is the calibration set healthy?"""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from quantkit.arrays import Feed, coprime_stride
from quantkit.data.listing import shuffled_indices
from quantkit.engine.samples import Samples
from quantkit.engine.statistics import StatisticsFile
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network
from quantkit.graph.operators.layers import Linear
from quantkit.graph.session import LazySession, Session
from quantkit.loading.samples import DataSplit
from quantkit.loading.statistics import listing_digest
from quantkit.report.measure.looks import Look, look_at
from quantkit.run.records.report import SampleCounts, SampleHealth
from quantkit.targets.plan import Plan

CHECKED_SAMPLES, SIGNAL_SAMPLES, SIGNAL_POSITIONS = 128, 4, 1024
FEATURE_SAMPLES = 16

log = logging.getLogger(__name__)


def check_samples(
    network: Network, plan: Plan, samples: Samples, looks: Sequence[Look]
) -> SampleHealth:
    checked = shuffled_indices(len(samples))[:CHECKED_SAMPLES]
    digests, duplicates, blank = set(), [], []
    for index in checked:
        name, look = samples.items[index].short_name, looks[index]
        if look.digest in digests:
            duplicates.append(name)
        if look.is_blank:
            blank.append(name)
        digests.add(look.digest)
    few = replace(samples.shuffled().first(SIGNAL_SAMPLES), block_size=1)
    return SampleHealth(
        checked=len(checked),
        duplicates=duplicates,
        blank=blank,
        signal_to_bias=_signal_to_bias(network, plan, few),
        narrowest_features=_narrowest_features(network, samples),
    )


def _narrowest_features(network: Network, samples: Samples) -> dict[str, float]:
    """Features are on the last axis, or on axis 1 of a signal. A constant one does not count."""
    inputs = {name: network.tensors[name] for name in network.inputs}
    tables = [name for name, x in inputs.items() if x.dtype == np.float32 and x.rank in (2, 3)]
    items = samples.shuffled().first(FEATURE_SAMPLES).items if tables else []
    feeds, shares = [item.load() for item in items], {}
    for name in (name for name in tables if name in feeds[0]):
        values = np.concatenate([f[name] for f in feeds if f[name].shape == feeds[0][name].shape])
        if values.size and np.isfinite(values).all():
            whole = max(values.max(), 0) - min(values.min(), 0)
            by_feature = (np.moveaxis(values, a, 0).reshape(values.shape[a], -1) for a in (1, -1))
            ranges = np.concatenate([np.ptp(rows, axis=1) for rows in by_feature])
            if ranges.any():
                shares[name] = float(ranges[ranges > 0].min() / whole)
    return shares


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
        by_channel = (linear.by_channel(tensors[layer.output]) for layer, linear in layers.items())
        return [
            rows[:, :: coprime_stride(rows.shape[1], SIGNAL_POSITIONS)].var(axis=1).mean()
            for rows in by_channel
        ]

    first = plan.layers[0].output
    first_layer = Session(without_dead_code(network.with_outputs([first])), optimize=False)
    feed = samples.items[0].load()
    halved = {name: x / 2 for name, x in feed.items() if x.dtype.kind == "f" and x.ndim > 2}
    whole, of_half = (
        layers[plan.layers[0]].by_channel(first_layer.run(each)[first]).var(axis=1).mean()
        for each in (feed, feed | halved)
    )
    if halved and 0 < whole < 1.1 * of_half:
        return []  # The model normalizes each sample, so no --mean and --std change its signal.
    signals = np.mean(list(samples.map(variances, "Checking")), axis=0)
    biases = [network.constants[layer.bias] for layer in layers if layer.bias]
    energies = [np.mean(np.square(bias, dtype=float)) for bias in biases]
    return [float(ratio) for ratio in np.sqrt(signals / energies)]


def sample_counts(
    split: DataSplit, files: Sequence[StatisticsFile], is_streaming: bool, looks: Sequence[Look]
) -> SampleCounts:
    """Count the report's samples, and those of them that calibration or --statistics saw too.

    The `looks` are those of the calibration samples.
    """
    digests = split.report.digests
    by_content = all(file.digests is not None for file in files)
    if not by_content:
        log.warning(
            "--statistics do not hold the samples' digests, so only names could be compared "
            "with the report's samples."
        )
    is_seen = [True] * len(digests)
    if split.source != "calibration":
        is_seen = _seen(split, files, is_streaming, looks)
    return SampleCounts(
        calibration=len(split.calibration),
        report=len(split.report),
        source=split.source,
        shared=_in_seen_sequences(split.report, is_seen),
        fingerprint=fingerprint(sample.short_name for sample in split.report.items),
        content_fingerprint=fingerprint(digests),
        distinct=len(digests if is_streaming else set(digests)),
        skipped=split.report_skipped,
        compared_by_content=by_content,
        calibration_available=split.calibration_available,
        report_available=split.report_available,
        subset=split.subset,
    )


def _seen(
    split: DataSplit, files: Sequence[StatisticsFile], is_streaming: bool, looks: Sequence[Look]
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
    feeds = {look.digest for look in looks}
    rows = zip(report.items, report.digests, look_at(report), strict=True)
    return [
        content in contents or look.digest in feeds or sample.position in positions
        for sample, content, look in rows
    ]


def _in_seen_sequences(samples: Samples, is_seen: Sequence[bool]) -> int:
    """Count the seen steps of the sequences that were mostly seen. Most samples are one step.

    Different recordings may well share a few steps or clips, such as the silence at their start.
    """
    starts = [0]
    for index, (before, sample) in enumerate(pairwise(samples.items), 1):
        if not (sample.step or (sample.origin and sample.origin == before.origin)):
            starts.append(index)
    sequences = [is_seen[start:end] for start, end in pairwise([*starts, len(samples)])]
    return sum(sum(steps) for steps in sequences if sum(steps) > len(steps) / 2)


def fingerprint(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(texts)).encode(errors="replace")).hexdigest()[:16]
