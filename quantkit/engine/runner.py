"""Run a model on samples: one by one, as a sequence, or in batches.

A streaming model reads its own previous state, as on the device. A batch joins samples along the
first axis of each tensor. On small tensors, calling numpy and onnxruntime takes longer than their
arithmetic, and a batch needs fewer calls.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Protocol, TypeVar

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Feed, digest
from quantkit.engine.samples import Block, Samples
from quantkit.engine.workers.threads import Kept, Workers
from quantkit.errors import QuantkitError
from quantkit.files.low_memory import on_disk
from quantkit.graph.load import is_quantized
from quantkit.graph.network import Network, Tensor
from quantkit.graph.session import LazySession, Session

Result = TypeVar("Result")
MOST_BYTES_IN_MEMORY = 2**26

TENSOR_BYTES = 2**20  # A block makes the mean tensor about this large.
LARGEST_BLOCK = 16
FEWEST_BLOCKS = 8  # so that several workers have work
# The bytes for one batch. Between these limits, they are a part of --max-memory.
LEAST_ROOM, MOST_ROOM, BATCHES_IN_MEMORY = 2**25, 2**27, 8
TOLERANCE = 1e-3  # as a fraction of a tensor's largest magnitude


class Runner(Protocol):
    """An object that computes a model's outputs for one sample."""

    def run(self, feed: Feed) -> Feed: ...


def runner(
    network: Network, feedback: Mapping[str, str], samples: Samples, is_float: bool = False
) -> Runner:
    """Return a runner for one pass over the samples.

    With feedback, the samples must be run in order, on one thread.
    """
    is_float = is_float and not is_quantized(network)  # Other sums would flip a few of its levels.
    session = LazySession(network, is_float, samples.provider if is_float else "cpu")
    return StateLoop(session.run, feedback, samples) if feedback else session


class StateLoop:
    """A runner that feeds state outputs back as inputs, except at the first step of a stream."""

    def __init__(
        self, run: Callable[[Feed], Feed], feedback: Mapping[str, str], samples: Samples
    ) -> None:
        assert type(samples.workers) is Workers
        self._run, self._feedback = run, feedback
        self._steps = (sample.step for sample in samples.items)
        self._state: Feed = {}

    def run(self, feed: Feed) -> Feed:
        results = self._run(feed | (self._state if next(self._steps) else {}))
        self._state = {name: results[output] for name, output in self._feedback.items()}
        return results


class Recording:
    """Each sample's outputs. They stay with the workers, in temporary files if they are large.

    A session holds a copy of all weights, and buffers for all tensors. With a recording, two models
    can be compared while only one has a session.
    """

    def __init__(self, run: Callable[..., Feed], samples: Samples, *others: Self) -> None:
        """`run` gets each sample's inputs, and its outputs in the `others`."""
        self._samples = samples
        record = partial(_record, run, MOST_BYTES_IN_MEMORY // len(samples))
        self._blocks: list[Kept[list[Feed]]] = samples.keep(record, *(o._blocks for o in others))

    def map(self, work: Callable[..., Result], title: str, *others: Self) -> Iterator[Result]:
        """Apply `work` to each sample's inputs, its recorded outputs, and those of the `others`."""
        recorded = (each._blocks for each in (self, *others))
        results = self._samples.map_blocks(lambda b, *rec: b.map(work, *rec), title, *recorded)
        return chain.from_iterable(results)


def _record(
    run: Callable[..., Feed], room_per_sample: int, block: Block, *others: list[Feed]
) -> list[Feed]:
    def stored(*feeds: Feed) -> Feed:
        tensors = run(*feeds)
        arrays = {n: a for n, a in tensors.items() if isinstance(a, np.ndarray)}
        fits = sum(array.nbytes for array in arrays.values()) <= room_per_sample
        # Without a copy, an array would keep all buffers of the session alive.
        return tensors | {n: a.copy("K") if fits else on_disk(a) for n, a in arrays.items()}

    return block.map(stored, *others)


def block_size(network: Network, samples: int) -> int:
    """Return how many of so many samples a worker takes at once. It is a power of two."""
    total = sum(network.tensors[name].nbytes for name in network.live) or 1
    size = min(TENSOR_BYTES * len(network.live) // total, samples // FEWEST_BLOCKS, LARGEST_BLOCK)
    return _power_of_two(size)


def batch_size(block: int, bytes_per_sample: int, max_memory: int) -> int:
    """Return how many samples of a block fit in the memory as one batch."""
    room = min(max(max_memory // BATCHES_IN_MEMORY, LEAST_ROOM), MOST_ROOM)
    return _power_of_two(min(room // max(bytes_per_sample, 1), block))


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)


def joined(feeds: Sequence[Feed]) -> Feed:
    if len(feeds) == 1:
        return feeds[0]
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def parted(tensor: Array, count: int) -> list[Array]:
    """Return each sample's part of a tensor of a batch."""
    return np.split(tensor, count) if count > 1 else [tensor]


def with_free_batch(network: Network) -> Network:
    """Return the graph with inputs of any size, and with Reshapes that keep the batch size."""
    constants = dict(network.constants)
    for name in (node.inputs[1] for node in network.nodes if node.op == "Reshape"):
        if name in constants and constants[name][:1].tolist() == [1]:
            rest = constants[name][1:]
            constants[name] = np.append(0 if -1 in rest else -1, rest)  # 0 copies the input's size.
    inputs = {name: Tensor(network.tensors[name].dtype).declared(name) for name in network.inputs}
    return replace(network, constants=constants, inputs=inputs)


def is_batchable(network: Network, samples: Samples) -> bool:
    """Whether these samples can run as batches, and gain by it."""
    input_sizes = {name: network.tensors[name].sizes for name in network.inputs}
    if samples.block_size == 1 or not samples.all_have(input_sizes):
        return False
    return can_batch(network, samples.items[0].load(), samples.items[-1].load())


def can_batch(network: Network, first: Feed, second: Feed) -> bool:
    """Whether each tensor of `with_free_batch` holds those of two single runs, in their order."""
    tensors = [network.tensors[name] for name in network.live]
    if digest(first) == digest(second) or any((t.rank or 0) < 2 or not t.size for t in tensors):
        return False
    names = [name for name in network.producer if name in network.live]
    try:
        session = Session(with_free_batch(network).with_outputs(names), optimize=False, arena=False)
        apart = [session.run(feed) for feed in (first, second)]
        together = session.run(joined([first, second]))
    except QuantkitError:
        return False
    shapes_hold = all(run[n].shape == network.tensors[n].shape for run in apart for n in names)
    return shapes_hold and all(_is_close(a, together[n]) for n, a in joined(apart).items())


def _is_close(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    with np.errstate(invalid="ignore"):
        return bool(np.abs(expected - actual).max() <= TOLERANCE * np.abs(expected).max())
