"""A sequence of samples that can be processed any number of times.

The samples are cut into blocks, each of which belongs to one worker. Neither the blocks nor the
order of their results depend on the number of workers, so the bytes of a run do not either.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from typing_extensions import Self

from quantkit.arrays import Feed, digest
from quantkit.data.listing import held_apart, shuffled_indices
from quantkit.data.sample import DIGEST_LENGTH, Sample
from quantkit.engine.workers.threads import Kept, Result, Workers, in_order, in_parallel
from quantkit.errors import located
from quantkit.files.low_memory import trim_heap
from quantkit.formatting import progress

# The first samples of a list are those that the method fits to. Their blocks are dealt out to a
# fixed number of shards. More would keep more workers busy, but each shard has sums to send.
SHARDS, MOST_SHARDED = 16, 512


class Block(NamedTuple):
    """Some neighbouring samples, loaded."""

    names: Sequence[str]
    feeds: Sequence[Feed]

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        return cls([sample.name for sample in samples], [sample.load() for sample in samples])

    def map(self, work: Callable[..., Result], *others: Iterable[Any]) -> list[Result]:
        """Apply `work` to each feed, and to its item of the `others`. An error names the sample."""
        results = []
        for name, *arguments in zip(self.names, self.feeds, *others, strict=True):
            with located(name):
                results.append(work(*arguments))
        return results

    def map_batches(self, work: Callable[..., Result], size: int) -> Iterator[Result]:
        """Apply `work` to `size` feeds at a time. An error names the first of them."""
        for start in range(0, len(self.feeds), size):
            with located(self.names[start]):
                result = work(*self.feeds[start : start + size])
            yield result


@dataclass
class LoadedBlocks:
    """The blocks that stay with their workers, so that a sample is decoded only once."""

    room: int  # for further samples
    kept: dict[object, Kept[Block]] = field(default_factory=dict)


@dataclass(frozen=True)
class Samples:
    """A list of samples, with the workers that process them."""

    items: Sequence[Sample]
    workers: Workers = field(default=Workers(), compare=False)
    provider: str = "cpu"  # the onnxruntime provider that runs the float model
    block_size: int = 1
    loaded: LoadedBlocks | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.items)

    def map(self, work: Callable[[Feed], Result], title: str) -> Iterator[Result]:
        """Apply `work` to each sample's feed. An error names the sample."""
        return chain.from_iterable(self.map_blocks(lambda block: block.map(work), title))

    def map_blocks(
        self, work: Callable[..., Result], title: str, *others: Sequence[Kept[Any]]
    ) -> Iterator[Result]:
        """Apply `work` to each block, and to what `keep` has made of that block."""
        trim_heap()
        shared = self.workers.share(work)
        pending = (
            self.workers.submit(self.place(index), call, shared, block, *(o[index] for o in others))
            for index, block in enumerate(self.blocks(range(self.block_count)))
        )
        results = in_order(pending, ahead=2 * self.workers.count - 2)
        yield from progress(results, title, self.block_count, "block")

    def keep(self, work: Callable[..., Result], *others: Sequence[Kept[Any]]) -> list[Kept[Result]]:
        """Like `map_blocks`, but the results stay with the workers."""
        shared = self.workers.share(work)
        return [
            self.workers.keep(self.place(index), call, shared, block, *(o[index] for o in others))
            for index, block in enumerate(self.blocks(range(self.block_count)))
        ]

    def map_parts(
        self, work: Callable[..., Result], size: int, title: str
    ) -> Iterator[tuple[Sequence[Sample], Result]]:
        """Apply `work` to several blocks at once, of about `size` samples together.

        The parts depend on the number of workers, so their results must merge exactly.
        """
        trim_heap()
        workers, shared = self.workers, self.workers.share(work)
        per_round = workers.count * max(size // self.block_size, 1)
        parts = defaultdict(list)
        for index in range(self.block_count):
            parts[index // per_round, self.place(index) % workers.count].append(index)
        pending = (
            workers.submit(self.place(part[0]), call, shared, *self.blocks(part))
            for part in parts.values()
        )
        results = progress(in_order(pending, 2 * workers.count - 2), title, len(parts), "part")
        for part, result in zip(parts.values(), results, strict=True):
            yield [sample for index in part for sample in self._in_block(index)], result

    @property
    def block_count(self) -> int:
        return -(-len(self) // self.block_size)

    def place(self, block: int) -> int:
        return block % SHARDS if block * self.block_size < MOST_SHARDED else block

    def blocks(self, indices: Sequence[int]) -> Iterator[Kept[Block]]:
        """Have the workers load these blocks, unless they still hold them."""
        loaded = self.loaded or LoadedBlocks(0)
        lacking = [index for index in indices if self._key(index) not in loaded.kept]
        loaders = self._loaders(map(self._in_block, lacking))
        for index in indices:
            key = self._key(index)
            block = loaded.kept.get(key) or self.workers.keep(self.place(index), next(loaders))
            has_room = loaded.room >= self.block_size and index * self.block_size < MOST_SHARDED
            if has_room and key not in loaded.kept:
                loaded.kept[key], loaded.room = block, loaded.room - self.block_size
            yield block

    def _loaders(self, blocks: Iterable[Sequence[Sample]]) -> Iterator[Callable[[], Block]]:
        """Where the workers cannot run the user's function, they get its results."""
        if self.workers.runs_users_code or not self._has_function:
            return (partial(Block.of, samples) for samples in blocks)
        return (partial(Block, *each) for each in in_parallel(Block.of, blocks, self.threads))

    def _in_block(self, index: int) -> Sequence[Sample]:
        return self.items[index * self.block_size : (index + 1) * self.block_size]

    def _key(self, index: int) -> object:
        samples = self._in_block(index)
        return self.place(index), *((each.position, each.augmentation) for each in samples)

    @property
    def threads(self) -> int:
        return self.workers.threads

    @property
    def _has_function(self) -> bool:
        return any(part.function for sample in self.items[:1] for part in sample.parts)

    def all_have(self, shapes: Mapping[str, object]) -> bool:
        """Whether every sample is known to have these shapes, without loading any."""
        return all(
            not any(part.function for part in sample.parts) and sample.shapes() == shapes
            for sample in self.items
        )

    @cached_property
    def digests(self) -> list[str]:
        """The digest of each sample's content."""
        digests = in_parallel(Sample.digest, self.items, self.threads)
        return list(progress(digests, "Hashing", len(self), "sample"))

    @cached_property
    def function_digests(self) -> list[str]:
        """The digest of each sample with its feed from --preprocess; empty without a function."""
        if not self._has_function:
            return [""] * len(self)
        pairs = zip(self.digests, self.map(digest, "Hashing"), strict=True)
        return [content + feed.hex()[:DIGEST_LENGTH] for content, feed in pairs]

    def in_sequence(self) -> Self:
        """Return a copy that processes the samples one at a time, on this machine."""
        return replace(self, workers=Workers(), loaded=None)

    def split(self, count: int) -> tuple[Self, Self]:
        """Return `count` samples picked by a seeded shuffle, and the rest, both in list order."""
        picked = set(shuffled_indices(len(self))[:count])
        return (
            replace(self, items=[item for i, item in enumerate(self.items) if i in picked]),
            replace(self, items=[item for i, item in enumerate(self.items) if i not in picked]),
        )

    def hold_out(self, count: int) -> tuple[Self, Self]:
        """Like `split`, but neighbours in a recording or a video stay on one side."""
        picked, others = held_apart(self.items, count)
        return replace(self, items=picked), replace(self, items=others)

    def shuffled(self) -> Self:
        """Shuffle the samples, so that the first few are representative even of a sorted list."""
        return replace(self, items=[self.items[i] for i in shuffled_indices(len(self))])

    def augmented(self, count: int) -> Self:
        """Return the samples, followed by `count` augmented copies of each image sample."""
        images = [item for item in self.items if any(part.is_image for part in item.parts)]
        copies = [replace(item, augmentation=n + 1) for n in range(count) for item in images]
        return replace(self, items=[*self.items, *copies])

    def first(self, count: int) -> Self:
        return replace(self, items=self.items[:count])

    def pixel_ranges(self) -> dict[str, tuple[float, float]]:
        """Return the possible range of values of each input that receives only images."""
        return {
            part.model_input.name: part.model_input.pixel_range()
            for index, part in enumerate(self.items[0].parts)
            if all(sample.parts[index].holds_pixels for sample in self.items)
        }


@dataclass(frozen=True)
class SampleBudget:
    """A sample limit that is lower for large samples, because each holds more information."""

    elements: int  # the total number of tensor elements, over all samples
    min_samples: int
    max_samples: int

    def of(self, samples: Samples, tensor_sizes: Iterable[int]) -> Samples:
        """Return the first samples, as many as the budget allows for tensors of these sizes."""
        affordable = self.elements // max(sum(tensor_sizes), 1)
        return samples.first(min(max(affordable, self.min_samples), self.max_samples))


def call(work: Callable[..., Result], *arguments: Any) -> Result:
    """Apply a function that was shared with the workers."""
    return work(*arguments)
