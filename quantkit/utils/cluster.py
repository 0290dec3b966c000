"""An executor on a Dask cluster. Dask runs a lost task again, and each result is taken once."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.utils.parallel import Executor, Item, Result, in_order

CONNECT_SECONDS, WORKER_SECONDS = 10, 60


@contextmanager
def cluster(scheduler: Any) -> Iterator[Executor | None]:
    """`scheduler` is an address, a Dask client, which stays open, or None."""
    if scheduler is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise QuantkitError("--scheduler needs Dask: pip install 'dask[distributed]'.") from None
    is_own = isinstance(scheduler, str)
    connect: Any = distributed.Client
    try:
        client = (
            connect(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
            if is_own
            else scheduler
        )
    except (OSError, ValueError) as error:
        raise QuantkitError(f"--scheduler {scheduler}: {error}. Check the address.") from error
    try:
        client.wait_for_workers(1, timeout=WORKER_SECONDS)
        yield partial(_spread, client)
    except (distributed.KilledWorker, TimeoutError) as error:
        raise QuantkitError(f"the cluster failed: {error}. Check its workers.") from error
    finally:
        if is_own:
            client.close()


def _spread(client: Any, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    import cloudpickle

    # A task, not scattered data, so that it outlives any worker. Each builds its sessions once.
    loaded = client.submit(pickle.loads, cloudpickle.dumps(work), pure=False)
    futures = (client.submit(_call, loaded, partial(_same, item), pure=False) for item in items)
    return in_order(futures, ahead=2 * sum(client.nthreads().values()) + 2)


def _call(work: Callable[[Item], Result], item: Callable[[], Item]) -> Result:
    return work(item())


def _same(item: Item) -> Item:
    """Wrapped in this, an item is not searched by Dask for tasks and keys."""
    return item
