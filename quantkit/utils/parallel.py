"""Work over samples, in order, on this machine's threads or on others."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


class Executor(Protocol):
    def __call__(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`: one result for each item, in order."""


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    pool = ThreadPoolExecutor(threads)
    try:
        yield from in_order((pool.submit(work, item) for item in items), threads + 1)
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(futures: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Only a few futures are made ahead of their turn, so memory does not grow with the items."""
    waiting: deque[Any] = deque()
    for future in futures:
        waiting.append(future)
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def progress(items: Iterable[Item], title: str, total: int | None, unit: str) -> Iterable[Item]:
    """A bar that shows only on a terminal, and only once the work has proved to be long."""
    return tqdm(items, title, total, leave=False, unit=unit, delay=0.5, disable=None)
