"""A stream of samples that can be run through any number of times."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
from typing_extensions import Self

from quantkit.data.sample import Sample
from quantkit.errors import located
from quantkit.utils.arrays import Feed
from quantkit.utils.parallel import Executor, in_parallel, progress

Result = TypeVar("Result")
Sum = TypeVar("Sum")
LARGEST_BATCH = 8


@dataclass(frozen=True)
class Samples:
    items: Sequence[Sample]
    threads: int = 1
    cluster: Executor | None = None
    provider: str = "cpu"  # of the passes that run the float model

    def __len__(self) -> int:
        return len(self.items)

    def map(self, work: Callable[[Feed], Result], title: str) -> Iterator[Result]:
        """Load each sample and work on it, on this machine. An error names the sample."""
        results = in_parallel(partial(_work_on, work), self.items, self.threads)
        yield from progress(results, title, len(self), "sample")

    def spread(self, work: Callable[[Feed], Result], title: str) -> Iterator[Result]:
        """The same, but on the cluster if there is one."""
        results = self._executor(partial(_work_on, work), self.items)
        yield from progress(results, title, len(self), "sample")

    def in_batches(
        self, work: Callable[[Feed], Result], combine: Callable[[list[Result]], Sum], title: str
    ) -> Iterator[tuple[Sequence[Sample], Sum]]:
        """Spread in batches, whose results are combined where they are made."""
        size = min(max(len(self) // (2 * self.threads), 1), LARGEST_BATCH)
        batches = [self.items[start : start + size] for start in range(0, len(self), size)]
        results = self._executor(lambda own: combine([_work_on(work, s) for s in own]), batches)
        yield from zip(batches, progress(results, title, len(batches), "batch"), strict=True)

    @property
    def _executor(self) -> Executor:
        return self.cluster or partial(in_parallel, threads=self.threads)

    def digests(self) -> list[str]:
        found = in_parallel(Sample.digest, self.items, self.threads)
        return list(progress(found, "Hashing", len(self), "sample"))

    def in_sequence(self) -> Self:
        """To be run one after another, here."""
        return replace(self, threads=1, cluster=None)

    def split(self, count: int) -> tuple[Self, Self]:
        """`count` samples picked by a seeded shuffle, and the others; both in their old order."""
        picked = set(self._shuffle()[:count])
        return (
            replace(self, items=[item for i, item in enumerate(self.items) if i in picked]),
            replace(self, items=[item for i, item in enumerate(self.items) if i not in picked]),
        )

    def shuffled(self) -> Self:
        """So that the first few stand for all, even in a list that is sorted by class."""
        return replace(self, items=[self.items[i] for i in self._shuffle()])

    def augmented(self, count: int) -> Self:
        """The samples, and after them `count` varied copies of each that is an image."""
        images = [item for item in self.items if any(part.is_image for part in item.parts)]
        copies = [replace(item, augmentation=n + 1) for n in range(count) for item in images]
        return replace(self, items=[*self.items, *copies])

    def first(self, count: int) -> Self:
        return replace(self, items=self.items[:count])

    def _shuffle(self) -> list[int]:
        # RandomState's stream, unlike Generator's, is the same in every numpy release.
        return [int(i) for i in np.random.RandomState(0).permutation(len(self))]

    def pixel_ranges(self) -> dict[str, tuple[float, float]]:
        """For each input that takes images throughout, the values that any image can give."""
        return {
            part.target.name: part.target.pixel_range()
            for index, part in enumerate(self.items[0].parts)
            if all(sample.parts[index].holds_pixels for sample in self.items)
        }


def _work_on(work: Callable[[Feed], Result], sample: Sample) -> Result:
    feed = sample.load()
    with located(sample.name):
        return work(feed)
