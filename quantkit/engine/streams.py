"""The activations of all samples in the float and the quantized model, wave by wave.

A wave has the layers that can be fitted side by side, because none of them depends on another. A
method walks the waves in order. For each, it advances the float stream, reads both streams at the
wave's layers, and advances the quantized stream with what it fitted. The streams never leave the
workers that own their shards: the method reads them through functions that it sends there.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from quantkit.arrays import Array, Feed
from quantkit.engine.runner import joined
from quantkit.engine.samples import SHARDS, Block, Samples, call
from quantkit.engine.workers.threads import Kept, Pending, Result
from quantkit.files.low_memory import is_on_disk, on_disk
from quantkit.graph.choices import as_inputs, choice_of, choices_before, following
from quantkit.graph.network import Network, Node
from quantkit.graph.provenance import INTEGERS
from quantkit.graph.queries import feeding_layers
from quantkit.graph.session import LazySession, fitting_provider
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.quant.lowering import lower_segment
from quantkit.quant.weights import Layer
from quantkit.targets.plan import FusedOp

# The streams' shares of the memory. The other half is for the sessions and for the method.
FLOAT_SHARE, QUANTIZED_SHARE = 0.4, 0.1
WIDEST_WAVE = 8  # layers

Picked = TypeVar("Picked")  # what a method keeps of a layer's float output
# Gets the indices of a batch's samples, and the layer's output for them.
Picker = Callable[[range, Array], Picked]
# Gets, for each batch of a shard, what was picked and the layer's input as integers.
Reader = Callable[[Sequence[tuple[Picked, Array]]], Result]


@dataclass(frozen=True)
class Wave:
    """Some layers, and the fused ops that follow them up to the next layers."""

    layers: Sequence[Layer]  # without those that stay in float
    nodes: Sequence[Node]
    outputs: Sequence[str]  # its tensors that later waves read
    carried: frozenset[str]  # tensors of this and earlier waves that later waves read


def waves(
    network: Network, fused_ops: Sequence[FusedOp], memory_shares: Mapping[Layer, float]
) -> Iterator[Wave]:
    """Put each fused op into the first wave that has its inputs, and room for its layer."""
    groups: list[list[FusedOp]] = [[]]
    used: dict[int, float] = defaultdict(float)  # each wave's share of the memory
    wave_of: dict[str, int] = {}
    for fused in fused_ops:
        index = max(wave_of.get(name, 0) for node in fused.nodes for name in ("", *node.reads))
        if fused.layer:
            index, share = index + 1, max(memory_shares.get(fused.layer, 0), 1 / WIDEST_WAVE)
            while used[index] and used[index] + share > 1:
                index += 1
            used[index] += share
        if index == len(groups):
            groups.append([])
        groups[index].append(fused)
        wave_of |= {name: index for node in fused.nodes for name in node.outputs}

    all_nodes = [[node for fused in group for node in fused.nodes] for group in groups]
    last_reader = {name: i for i, nodes in enumerate(all_nodes) for n in nodes for name in n.reads}
    carried = frozenset(network.inputs)
    for index, (group, nodes) in enumerate(zip(groups, all_nodes, strict=True)):
        layers = [fused.layer for fused in group if fused.layer and not fused.float_reason]
        written = [name for node in nodes for name in node.outputs]
        carried = frozenset(n for n in (*carried, *written) if last_reader.get(n, index) > index)
        yield Wave(layers, nodes, [name for name in written if name in carried], carried)


class Streams:
    """The two streams. The float stream may be a wave ahead. No method waits for the workers.

    The quantized stream follows the float stream's choices, so that both have the same rows.
    """

    def __init__(
        self, network: Network, encodings: Encodings, samples: Samples, batch_size: int, memory: int
    ) -> None:
        """Load the samples. Activations that exceed `memory`, in bytes, go to temporary files."""
        self._network, self._encodings = network.with_header(metadata_props=[]), encodings
        self._workers, self._provider = samples.workers, fitting_provider(samples.provider)
        self._choices = choices_before(network, feeding_layers(network))
        self._floats: list[Kept[Shard]] = []
        self._quantized: list[Kept[Shard]] = []
        self.shard_count = min(samples.block_count, SHARDS)
        room, of_inputs = memory / self.shard_count, encodings.only(network.inputs).tensors
        for place in range(self.shard_count):
            indices = range(place, samples.block_count, SHARDS)
            starts = [index * samples.block_size for index in indices]
            load = partial(_float_inputs, starts, batch_size, room * FLOAT_SHARE)
            self._floats.append(self._workers.keep(place, load, *samples.blocks(indices)))
            quantize = partial(_quantized_inputs, of_inputs, room * QUANTIZED_SHARE)
            self._quantized.append(self._workers.keep(place, quantize, self._floats[place]))

    def advance_floats(self, wave: Wave, pickers: Mapping[Layer, Picker[Any]]) -> None:
        """Run a wave in float, and keep what the pickers take from its layers' outputs."""
        choices, by_output = self._choices_in(wave), {k.output: v for k, v in pickers.items()}
        exposed = dict.fromkeys([*wave.outputs, *choices, *by_output])
        if exposed:
            session = self._session(self._network.segment(wave.nodes, exposed))
            self._advance(self._floats, _Step(session, _stored_names(wave), choices, by_output))

    def read(self, readers: Mapping[Layer, Reader[Any, Result]]) -> list[Pending[list[Result]]]:
        """Return, for each shard, the readers' results. Both streams must be at their layers.

        A reader does not get the batches in which its layer's output was empty.
        """
        if not readers:
            return []
        by_tensors = {(layer.output, layer.data): read for layer, read in readers.items()}
        work = self._workers.share(partial(_read, by_tensors))
        shards = enumerate(zip(self._floats, self._quantized, strict=True))
        return [self._workers.submit(place, call, work, *both) for place, both in shards]

    def advance_quantized(self, wave: Wave, fitted: Encodings) -> None:
        """Run a wave quantized, with the weights that were just fitted."""
        if not wave.outputs:
            return
        part, choices = self._network.segment(wave.nodes, wave.outputs), self._choices_in(wave)
        encodings = self._encodings.only([*part.inputs, *part.constants, *part.producer]) | fitted
        session = self._session(lower_segment(following(part, choices), encodings))
        leaders = [self._floats] if choices else []
        self._advance(self._quantized, _Step(session, _stored_names(wave)), *leaders)

    def _advance(
        self, shards: list[Kept["Shard"]], step: "_Step", *leaders: Sequence[Kept["Shard"]]
    ) -> None:
        """Replace the shards one by one, so that only one of them exists twice at a time."""
        shared = self._workers.share(step)
        for place in range(self.shard_count):
            others = [each[place] for each in leaders]
            shards[place] = self._workers.keep(place, call, shared, shards[place], *others)

    def _session(self, network: Network) -> LazySession:
        """Without an arena, each tensor can be freed on its own."""
        return LazySession(network, provider=self._provider, arena=False)

    def _choices_in(self, wave: Wave) -> list[str]:
        return [name for name in map(choice_of, wave.nodes) if name in self._choices]


@dataclass(frozen=True)
class Batch:
    """One stream's tensors for some samples."""

    samples: range
    tensors: Feed
    chosen: Feed = field(default_factory=dict)  # all choices so far, as inputs of a follower
    picked: Mapping[str, Any] = field(default_factory=dict)  # by the outputs of the wave's layers


@dataclass
class Shard:
    """Some batches of one stream: up to `room` bytes in memory, and the rest in temporary files.

    A step makes a new shard, so that a cluster can repeat the step if it loses the result.
    """

    room: float
    batches: list[Batch] = field(default_factory=list)
    used: int = 0

    def add(self, batch: Batch) -> None:
        tensors = dict(batch.tensors)
        for name, array in batch.tensors.items():
            size = getattr(array, "nbytes", 0)  # A sequence of tensors is a list.
            if self.used + size > self.room:
                tensors[name] = on_disk(array)
            elif not is_on_disk(array):
                self.used += size
        self.batches.append(replace(batch, tensors=tensors))

    def __sizeof__(self) -> int:
        """Dask moves work away from its input only if that input is small."""
        return self.used


@dataclass(frozen=True)
class _Step:
    """Runs a shard through a wave, and stores only what later waves read."""

    session: LazySession
    stored: Collection[str]
    choices: Sequence[str] = ()
    pickers: Mapping[str, Picker[Any]] = field(default_factory=dict)

    def __call__(self, shard: Shard, leader: Shard | None = None) -> Shard:
        new = Shard(shard.room)
        for batch, leading in zip(shard.batches, (leader or shard).batches, strict=True):
            outputs = self.session.run(batch.tensors | leading.chosen)
            tensors = {n: a for n, a in (batch.tensors | outputs).items() if n in self.stored}
            picked = {
                name: pick(batch.samples, outputs[name])
                for name, pick in self.pickers.items()
                if outputs[name].size
            }
            chosen = batch.chosen | as_inputs(outputs, self.choices)
            new.add(Batch(batch.samples, tensors, chosen, picked))
        return new


def _float_inputs(starts: Sequence[int], batch_size: int, room: float, *blocks: Block) -> Shard:
    shard = Shard(room)
    for start, block in zip(starts, blocks, strict=True):
        for feeds in block.map_batches(lambda *feeds: feeds, batch_size):
            shard.add(Batch(range(start, start + len(feeds)), joined(feeds)))
            start += len(feeds)
    return shard


def _quantized_inputs(encodings: Mapping[str, Encoding], room: float, floats: Shard) -> Shard:
    shard = Shard(room)
    for batch in floats.batches:
        tensors = {name: array for name, array in batch.tensors.items() if name not in encodings}
        for name, encoding in encodings.items():
            tensors[name + INTEGERS] = encoding.quantize(batch.tensors[name])
        shard.add(Batch(batch.samples, tensors))
    return shard


def _read(
    readers: Mapping[tuple[str, str], Reader[Any, Result]], floats: Shard, quantized: Shard
) -> list[Result]:
    both = list(zip(floats.batches, quantized.batches, strict=True))
    return [
        read(
            [(a.picked[output], b.tensors[data + INTEGERS]) for a, b in both if output in a.picked]
        )
        for (output, data), read in readers.items()
    ]


def _stored_names(wave: Wave) -> frozenset[str]:
    """Return the names that the carried tensors have in a shard, as floats or as integers."""
    return wave.carried.union(name + INTEGERS for name in wave.carried)
