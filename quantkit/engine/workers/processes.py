"""Worker processes on this machine. Each does the work that it reads from a pipe, in order.

`multiprocessing` would run the user's script again in each process, or else fork a process that has
threads. These processes import only quantkit, and end when their pipe is closed.
"""

import gc
import os
import pickle
import subprocess
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from threadpoolctl import threadpool_limits

from quantkit.engine.workers.threads import Done, Item, Kept, Pending, Result, Workers
from quantkit.errors import QuantkitError
from quantkit.files.low_memory import reusing_freed_memory

PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _Order(NamedTuple):
    """What a worker reads before each piece of work. The numbers are those of kept values."""

    unused: Sequence[int]
    inputs: Sequence[int]
    keep_as: int | None  # None sends the result back.


@dataclass(frozen=True)
class _Failure:
    error: Exception
    trace: str

    def result(self) -> Any:
        raise self.error from RuntimeError(f"in a worker process:\n{self.trace}")


@dataclass(frozen=True)
class _Handle:
    number: int
    recipe: bytes = b""  # the work that makes a shared value
    holders: set["_Process"] = field(default_factory=set)


class Processes(Workers):
    """Each process has its own copy of the weights, and runs Python beside the others."""

    runs_users_code = False  # It may use open files, sessions or counters of the user's process.

    def __init__(self, processes: int, scratch: Path) -> None:
        self.count = self.threads = processes
        self._numbers, self._helper = count(), ThreadPoolExecutor(1)
        self._processes = [_Process(scratch) for _ in range(processes)]

    def share(self, value: Item) -> Kept[Item]:
        return self._new(cloudpickle.dumps(partial(Done.result, Done(value))))

    def keep(self, place: int, work: Callable[..., Result], *inputs: Kept[Any]) -> Kept[Result]:
        process, kept = self._holding(place, inputs), self._new()
        process.keep(kept.handle, cloudpickle.dumps(work), inputs)
        return kept

    def submit(
        self, place: int, work: Callable[..., Result], *inputs: Kept[Any]
    ) -> Pending[Result]:
        return self._holding(place, inputs).submit(cloudpickle.dumps(work), inputs)

    def beside(self, work: Callable[[], Result]) -> Pending[Result]:
        return self._helper.submit(work)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._helper.shutdown(cancel_futures=True)
        for process in self._processes:
            process.close()

    def _new(self, recipe: bytes = b"") -> Kept[Any]:
        handle = _Handle(next(self._numbers), recipe)
        weakref.finalize(handle, _release, handle.number, handle.holders)
        return Kept(handle)

    def _holding(self, place: int, inputs: Sequence[Kept[Any]]) -> "_Process":
        """Return the process of this place, after sending it the shared inputs that it lacks."""
        process = self._processes[place % self.count]
        for handle in (each.handle for each in inputs):
            if process not in handle.holders:
                process.keep(handle, handle.recipe, ())
        return process


class _Process:
    """One worker. A thread serves each of its pipes, so that the caller never waits for them."""

    def __init__(self, scratch: Path) -> None:
        self.unused: deque[int] = deque()
        self._writer, self._reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._child: Any = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(scratch)},
            start_new_session=True,  # Ctrl-C reaches only the caller, which stops its workers.
        )

    def keep(self, handle: _Handle, work: bytes, inputs: Sequence[Kept[Any]]) -> None:
        handle.holders.add(self)
        self._send(work, inputs, handle.number)

    def submit(self, work: bytes, inputs: Sequence[Kept[Any]]) -> Pending[Any]:
        self._send(work, inputs, None)
        return self._reader.submit(self._read)

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.wait()
        for thread in (self._writer, self._reader):
            thread.shutdown(cancel_futures=True)
        for pipe in (self._child.stdin, self._child.stdout):
            with suppress(OSError):  # It tries to write what is left in its buffer.
                pipe.close()

    def _send(self, work: bytes, inputs: Sequence[Kept[Any]], keep_as: int | None) -> None:
        unused = [self.unused.popleft() for _ in range(len(self.unused))]
        order = _Order(unused, [each.handle.number for each in inputs], keep_as)
        # If the process has ended, the next result that is read says so.
        self._writer.submit(self._write, pickle.dumps(order), work)

    def _write(self, *messages: bytes) -> None:
        self._child.stdin.writelines(messages)
        self._child.stdin.flush()

    def _read(self) -> Any:
        try:
            reply = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.kill()
            raise QuantkitError(
                f"a worker process ended with status {self._child.wait()}. If the system ran out "
                "of memory, lower --max-memory. With --threads 1, no process is started."
            ) from None
        return reply.result()


def _release(number: int, holders: set[_Process]) -> None:
    for process in holders:
        process.unused.append(number)


def serve() -> None:
    """The program of a worker process."""
    orders, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the replies.
    gc.set_threshold(200_000)
    import quantkit.engine.collect  # noqa: F401 (The caller is still busy, so this time is free.)

    kept: dict[int, Pending[Any]] = {}
    caller_ended = EOFError, pickle.UnpicklingError, BrokenPipeError
    with threadpool_limits(1), reusing_freed_memory(), suppress(*caller_ended):
        while True:
            order = pickle.load(orders)
            for number in order.unused:
                del kept[number]
            outcome = _outcome(pickle.load(orders), [kept[number] for number in order.inputs])
            if order.keep_as is None:
                pickle.dump(outcome, replies, pickle.HIGHEST_PROTOCOL)
                replies.flush()
            else:
                kept[order.keep_as] = outcome
            del outcome


def _outcome(work: Callable[..., Any], inputs: Sequence[Pending[Any]]) -> Pending[Any]:
    for each in inputs:
        if isinstance(each, _Failure):
            return each
    try:
        return Done(work(*(each.result() for each in inputs)))
    except Exception as error:  # The caller raises it again.
        return _Failure(error, traceback.format_exc())
