"""Read single rows of PyTorch's datasets and loaders, which may hold a whole training set."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from quantkit.errors import QuantkitError


@dataclass(frozen=True)
class Rows:
    """A dataset of which any row can be read without the others."""

    keys: Sequence[Any]
    read: Callable[[Any], Any]

    def item(self, position: int) -> Any:
        try:
            return self.read(self.keys[position])
        except Exception as error:  # The user's dataset may raise anything.
            raise _failure(position, error) from error


def is_loader(dataset: object) -> bool:
    """Return whether it is PyTorch's Dataset or DataLoader, or a wrapper of one."""
    data = sys.modules.get("torch.utils.data")  # Whoever has such an object has imported it.
    if data is None:
        return False
    parts = dataset, getattr(dataset, "dataset", None)
    return any(isinstance(part, data.DataLoader | data.Dataset) for part in parts)


def rows_of(dataset: Any) -> Rows | None:
    """Return the rows of a loader, or None if it can only be read from its start."""
    if not is_loader(dataset):
        return None
    data = sys.modules["torch.utils.data"]
    source = dataset if isinstance(dataset, data.Dataset) else dataset.dataset
    if isinstance(source, data.IterableDataset) or not hasattr(source, "__len__"):
        return None
    if source is dataset:
        return Rows(range(len(dataset)), dataset.__getitem__)
    # A subclass may change the batches while it iterates.
    is_plain = type(dataset).__iter__ is data.DataLoader.__iter__
    if not (is_plain and hasattr(dataset.batch_sampler, "__len__")):
        return None
    # The sampler also has the rows that `drop_last` leaves out.
    is_whole = type(dataset.batch_sampler) is data.BatchSampler
    sampler: Any = dataset.batch_sampler.sampler if is_whole else None
    # `labels=` follows the order in which the user listed a subset.
    order = sampler.indices if type(sampler) is data.SubsetRandomSampler else sampler
    keys, again = (
        list(order if is_whole else chain.from_iterable(dataset.batch_sampler)) for _ in range(2)
    )
    if keys != again:  # Without the shuffle, the same call gives the same model.
        keys = sorted(set(keys))
    return Rows(keys, lambda key: dataset.collate_fn([dataset.dataset[key]]))


def items_of(dataset: Iterable[Any]) -> Iterator[Any]:
    """Yield the items. What the user's code raises meanwhile is bad input."""
    position = 0
    try:
        for item in dataset:
            yield item
            position += 1
    except Exception as error:  # The user's dataset may raise anything.
        raise _failure(position, error) from error


def _failure(position: int, error: Exception) -> QuantkitError:
    return QuantkitError(
        f"item {position}: the dataset raised {type(error).__name__}: {error}. Give a path, or "
        "an iterable of arrays, batches or paths."
    )
