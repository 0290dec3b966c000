"""Collect statistics in one pass over the samples, in constant memory."""

import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from quantkit.arrays import Feed, coprime_stride, merged, other_axes
from quantkit.data.sample import Sample
from quantkit.engine.runner import joined, with_free_batch
from quantkit.engine.samples import Block, Samples
from quantkit.engine.statistics import (
    SUBSAMPLE,
    Statistics,
    StatisticsFile,
    TensorSummary,
    write_statistics,
)
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.channels import channel_axes
from quantkit.graph.cut import function_of
from quantkit.graph.network import Network, Tensor
from quantkit.graph.session import LazySession
from quantkit.targets.plan import Consumer, Plan

CHECKPOINT_SECONDS = 20
# A worker merges the statistics of this many samples before it sends them, if their inputs fit.
LARGEST_PART, PART_BYTES = 32, 2**26
BINNED_AT_ONCE = 8  # samples or batches
BATCH_SIZE = 4
REOBSERVED_VALUES = 2**16  # of a tensor, over all samples
FEWEST_REDUCED = 2**15  # a tensor with this many elements is summarized inside the graph
# A smaller tensor may not contain the value at which its activation function has its minimum.
FEWEST_DERIVED = 2**14

# The names of the outputs that summarize a tensor, and of the input at which a subsample starts.
LOWS, HIGHS, SUBSAMPLED = "{}__lows", "{}__highs", "{}__subsample"
START = "__start_{}"


def observe(network: Network, names: Sequence[str], samples: Samples) -> dict[str, Statistics]:
    """Run the float model on the samples, and return the statistics of the named tensors."""
    return merged(statistics for _, statistics in _parts(network, names, samples))


def observe_again(
    network: Network, names: Sequence[str], samples: Samples, is_batchable: bool
) -> dict[str, Statistics]:
    """Observe the tensors that a step has changed.

    Unlike the first statistics, these need not be the same for every split of the list. So they
    may come from batches, and many samples give fewer values each.
    """
    subsample = min(max(REOBSERVED_VALUES // len(samples), SUBSAMPLE // 4), SUBSAMPLE)
    batch_size = BATCH_SIZE if is_batchable and samples.block_size >= BATCH_SIZE else 1
    parts = _parts(network, names, samples, subsample, batch_size)
    return merged(statistics for _, statistics in parts)


def observe_rest(
    network: Network,
    names: Sequence[str],
    samples: Samples,
    known: StatisticsFile,
    checkpoint: Path,
) -> StatisticsFile:
    """Add the samples that `known` lacks, and save a checkpoint at regular intervals."""
    lacking = [sample for sample in samples.items if sample.position not in known.positions]
    rest = replace(samples, items=lacking)
    positions, total, saved_at = set(known.positions), known.statistics, time.monotonic()
    for part, statistics in _parts(network, names, rest):
        total = merged([total, statistics])
        positions.update(sample.position for sample in part)
        if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            write_statistics(checkpoint, StatisticsFile(known.origin, frozenset(positions), total))
            saved_at = time.monotonic()
    return StatisticsFile(known.origin, frozenset(positions), total)


class DerivedStatistics:
    """Statistics that need no pass over the samples: those of a large activation's output.

    They follow from the statistics of the activation's input.
    """

    def __init__(self, network: Network, plan: Plan) -> None:
        self._network, self._names = network, plan.observed
        self._functions: dict[str, Consumer] = {}  # by their output
        observed = set(self._names)
        for group in plan.groups:
            for consumer in group.consumers:
                if consumer.measured_at in observed and self._can_derive(consumer):
                    self._functions[consumer.measured_at] = consumer

    @property
    def measured(self) -> list[str]:
        """The tensors that must be observed on the samples."""
        return [name for name in self._names if name not in self._functions]

    def completed(self, measured: Mapping[str, Statistics]) -> dict[str, Statistics]:
        """Return the measured statistics together with the derived ones."""
        statistics = {name: measured[name] for name in self.measured}
        for name in self._network.producer:  # In this order, each input comes before its output.
            if consumer := self._functions.get(name):
                function = function_of(self._network, consumer.function)
                statistics[name] = statistics[consumer.tensor].mapped(function)
        return statistics

    def _can_derive(self, consumer: Consumer) -> bool:
        if not consumer.function:
            return False
        before = self._network.tensors[consumer.tensor]
        after = self._network.tensors[consumer.measured_at]
        return before.size >= FEWEST_DERIVED and before.shape == after.shape


class Summarizer:
    """A function object that runs one sample and returns a `TensorSummary` for each name.

    Large tensors are summarized inside the graph, while they are still in the cache.
    """

    def __init__(
        self,
        network: Network,
        names: Sequence[str],
        is_uniform: bool,
        provider: str,
        subsample: int = SUBSAMPLE,
    ) -> None:
        """`is_uniform` says that all samples have the traced shapes. It affects only the speed."""
        self._names, self._axes = names, channel_axes(network)
        self._subsample = subsample
        self._strides: dict[str, int] = {}  # of the subsample of each large tensor
        exposed = []
        for name in names:
            if name not in network.producer:
                continue
            tensor = network.tensors[name]
            is_large = is_uniform and tensor.size >= FEWEST_REDUCED
            # A vector of channels has no axis to reduce, and to ONNX that means all axes.
            if is_large and other_axes(tensor.rank or 0, self._axes.get(name)):
                self._strides[name] = coprime_stride(tensor.size, subsample)
                exposed += [LOWS.format(name), HIGHS.format(name), SUBSAMPLED.format(name)]
            else:
                exposed.append(name)
        summarizing = self._with_reductions(network).with_outputs(exposed or network.outputs)
        self._session = LazySession(summarizing, provider=provider)

    def __call__(self, *feeds: Feed) -> dict[str, TensorSummary]:
        """Several feeds run as one batch, whose shapes are not the traced ones."""
        feed = joined(feeds)
        # The offset depends on the data, not on the sample's index, so that every split of the list
        # into shards has the same result.
        some_bytes = [array.ravel()[:: 1 + array.size // 1021].tobytes() for array in feed.values()]
        offset = zlib.crc32(b"".join(some_bytes))
        starts = {START.format(n): np.array([offset % n]) for n in set(self._strides.values())}
        tensors = feed | self._session.run(feed | starts)
        return {name: self._summary(name, tensors, offset, len(feeds)) for name in self._names}

    def _summary(self, name: str, tensors: Feed, offset: int, samples: int) -> TensorSummary:
        if name not in self._strides:
            axis = self._axes.get(name)
            return TensorSummary.of(tensors[name], axis, offset, self._subsample, samples)
        return TensorSummary(
            lows=tensors[LOWS.format(name)].reshape(1, -1).copy(),
            highs=tensors[HIGHS.format(name)].reshape(1, -1).copy(),
            subsample=tensors[SUBSAMPLED.format(name)].copy(),
            stride=self._strides[name],
        )

    def _with_reductions(self, network: Network) -> Network:
        """Return the graph with nodes that compute each large tensor's min, max and subsample."""
        new, inputs = NetworkBuilder(network), dict(network.inputs)
        new.nodes += network.nodes
        # onnxruntime schedules from the last node, so this order frees each tensor early.
        for name in reversed(list(network.producer)):
            if name not in self._strides:
                continue
            tensor, stride = network.tensors[name], self._strides[name]
            axes = other_axes(tensor.rank or 0, self._axes.get(name))
            start = START.format(stride)
            inputs[start] = Tensor(np.dtype(np.int64), (1,)).declared(start)
            new.prefix = name
            new.along("ReduceMin", name, axes, output=LOWS.format(name))
            new.along("ReduceMax", name, axes, output=HIGHS.format(name))
            flat, end = new.op("Reshape", name, [-1]), tensor.size
            new.op("Slice", flat, start, [end], [0], [stride], output=SUBSAMPLED.format(name))
        return replace(new.result(), inputs=inputs)


def _parts(
    network: Network,
    names: Sequence[str],
    samples: Samples,
    subsample: int = SUBSAMPLE,
    batch_size: int = 1,
) -> Iterator[tuple[Sequence[Sample], dict[str, Statistics]]]:
    if not (names and samples):
        return iter(())
    sizes = {name: network.tensors[name].sizes for name in network.inputs}
    is_uniform = batch_size == 1 and samples.all_have(sizes)
    network = with_free_batch(network) if batch_size > 1 else network
    summarizer = Summarizer(network, names, is_uniform, samples.provider, subsample)
    input_bytes = sum(network.tensors[name].nbytes for name in network.inputs)
    size = min(PART_BYTES // max(input_bytes, 1), len(samples) // 2, LARGEST_PART)
    return samples.map_parts(partial(_statistics_of, summarizer, batch_size), size, "Observing")


def _statistics_of(
    summarizer: Summarizer, batch_size: int, *blocks: Block
) -> dict[str, Statistics]:
    summaries = (each for block in blocks for each in block.map_batches(summarizer, batch_size))
    groups = iter(lambda: list(islice(summaries, BINNED_AT_ONCE)), [])
    return merged(
        {name: Statistics.of_summaries([each[name] for each in group]) for name in group[0]}
        for group in groups
    )
