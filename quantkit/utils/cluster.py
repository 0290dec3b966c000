"""An executor on a Dask cluster. Dask reruns a lost task, and each result is used only once."""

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
    """Yield an executor for `scheduler`, which is an address, a Dask client, or None.

    A client that the caller passes stays open. For None, the result is None.
    """
    if scheduler is None:
        yield None
        return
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
        yield partial(_map_on_cluster, client)
    except (distributed.KilledWorker, TimeoutError) as error:
        raise QuantkitError(f"the cluster failed: {error}. Check its workers.") from error
    finally:
        if owns_client:
            client.close()


def _map_on_cluster(
    client: Any, work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    import cloudpickle

    # `work` is sent as a task, not as scattered data, so that it survives the loss of any worker.
    # Each worker loads it, and builds its sessions, only once.
    loaded = client.submit(pickle.loads, cloudpickle.dumps(work), pure=False)
    futures = (client.submit(_call, loaded, partial(_identity, item), pure=False) for item in items)
    return in_order(futures, ahead=2 * sum(client.nthreads().values()) + 2)


def _call(work: Callable[[Item], Result], item: Callable[[], Item]) -> Result:
    return work(item())


def _identity(item: Item) -> Item:
    """Return the item. Dask does not search for tasks and keys in an item wrapped in this call."""
    return item
