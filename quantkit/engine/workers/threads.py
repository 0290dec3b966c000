"""The interface of all workers, and those that run inside this process."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Value_co = TypeVar("Value_co", covariant=True)


class Pending(Protocol[Value_co]):
    """A result on its way back, such as a `Future`."""

    def result(self) -> Value_co: ...


@dataclass(frozen=True, eq=False)
class Kept(Generic[Value_co]):
    """A value that stays with the workers, for as long as this object lives."""

    handle: Any


@dataclass(frozen=True)
class Done(Generic[Value_co]):
    value: Value_co

    def result(self) -> Value_co:
        return self.value


class Workers:
    """Does all work at once, in the caller's thread. The subclasses do it in parallel.

    A `place` is any number. The same place always means the same worker, and work may read only
    what was kept at its own place, or was shared. It gets those values as its arguments.
    """

    count = 1
    threads = 1  # the cores of this machine that the caller may use itself
    runs_users_code = True  # such as a function that was given as --preprocess
    is_cluster = False

    def share(self, value: Item) -> Kept[Item]:
        """Let the work at any place read this value. It is sent to a worker only once."""
        return Kept(Done(value))

    def keep(self, place: int, work: Callable[..., Result], *inputs: Kept[Any]) -> Kept[Result]:
        """Start work whose result stays at its place."""
        return Kept(self.submit(place, work, *inputs))

    def submit(
        self, place: int, work: Callable[..., Result], *inputs: Kept[Any]
    ) -> Pending[Result]:
        """Start work whose result comes back."""
        return Done(_applied(work, inputs))

    def run(self, work: Callable[[int], Result]) -> Result:
        """Do work that spreads itself over threads. It is told how many it may use."""
        return work(self.threads)

    def beside(self, work: Callable[[], Result]) -> Pending[Result]:
        """Start work for the time in which the caller waits. It must not use the workers."""
        return Done(work())

    def close(self) -> None:
        """Drop all work that is left, and stop the workers."""


class Threads(Workers):
    """Threads share the weights and start at once, but only one of them runs Python at a time."""

    def __init__(self, count: int) -> None:
        self.count = self.threads = count
        self._queues = [ThreadPoolExecutor(1) for _ in range(count)]

    def submit(
        self, place: int, work: Callable[..., Result], *inputs: Kept[Any]
    ) -> Pending[Result]:
        return self._queues[place % self.count].submit(_applied, work, inputs)

    def close(self) -> None:
        for queue in self._queues:
            queue.shutdown(wait=False, cancel_futures=True)
        for queue in self._queues:
            queue.shutdown()


def core_count() -> int:
    """Return the number of cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Apply `work` to the items on threads of this process, and yield the results in order."""
    if threads == 1 or (isinstance(items, Sized) and len(items) == 1):
        yield from map(work, items)  # Waking another thread would take longer than small work.
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from in_order((pool.submit(work, item) for item in items), threads + 1)
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(results: Iterable[Pending[Result]], ahead: int) -> Iterator[Result]:
    """Wait for each result in turn.

    Only `ahead` are started in advance, so memory does not grow with their number.
    """
    waiting: deque[Pending[Result]] = deque()
    for result in results:
        waiting.append(result)
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _applied(work: Callable[..., Result], inputs: Iterable[Kept[Any]]) -> Result:
    return work(*(each.handle.result() for each in inputs))
