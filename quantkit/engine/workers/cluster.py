"""The workers of a Dask cluster.

Dask knows how each kept value was made. So if a worker dies, it builds that worker's shards again
on the others.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import cloudpickle

from quantkit.engine.workers.threads import Item, Kept, Pending, Result, Workers
from quantkit.errors import QuantkitError

CONNECT_SECONDS, WORKER_SECONDS = 10, 60


class Cluster(Workers):
    """Each thread of a Dask worker is one worker."""

    is_cluster = True

    def __init__(self, client: Any, threads: int) -> None:
        self._client, self.threads = client, threads
        threads_by_address = client.nthreads()
        self._addresses = [a for a, count in threads_by_address.items() for _ in range(count)]
        self._threads_of_each = min(threads_by_address.values())
        self.count = len(self._addresses)

    def share(self, value: Item) -> Kept[Item]:
        # As a task, and not as scattered data, it survives the loss of any worker.
        return Kept(self._client.submit(_Shared, cloudpickle.dumps(value), pure=False))

    def submit(
        self, place: int, work: Callable[..., Result], *inputs: Kept[Any]
    ) -> Pending[Result]:
        future: Pending[Result] = self._client.submit(
            _call,
            cloudpickle.dumps(work),  # Dask would search any other argument for tasks and keys.
            *(each.handle for each in inputs),
            pure=False,
            workers=[self._addresses[place % self.count]],
            allow_other_workers=True,
        )
        return future

    def run(self, work: Callable[[int], Result]) -> Result:
        return self.submit(0, partial(work, self._threads_of_each)).result()


class _Shared:
    """Only its first pickle travels. Dask may send it on while a task fills the value's caches."""

    def __init__(self, message: bytes) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, (self._message,)

    @cached_property
    def value(self) -> Any:
        return pickle.loads(self._message)


@contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """Yield a client for `scheduler`, which is an address or a client. The latter stays open."""
    try:
        import distributed
    except ImportError:
        raise QuantkitError("--scheduler needs Dask: pip install 'dask[distributed]'.") from None
    owns_client = isinstance(scheduler, str)
    connect: Any = distributed.Client
    try:
        client = (
            connect(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
            if owns_client
            else scheduler
        )
    except (OSError, ValueError) as error:
        raise QuantkitError(f"--scheduler {scheduler}: {error}. Check the address.") from error
    try:
        client.wait_for_workers(1, timeout=WORKER_SECONDS)
        yield client
    except (distributed.KilledWorker, TimeoutError) as error:
        raise QuantkitError(f"the cluster failed: {error}. Check its workers.") from error
    finally:
        if owns_client:
            client.close()


def _call(work: bytes, *inputs: Any) -> Any:
    values = (each.value if isinstance(each, _Shared) else each for each in inputs)
    return pickle.loads(work)(*values)
