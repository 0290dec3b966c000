"""Start the workers of one command, and stop them when it ends, however it ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.engine.workers.threads import Threads, Workers
from quantkit.files.low_memory import reusing_freed_memory


@dataclass(frozen=True)
class Staffing:
    """The workers that a job gets on this machine."""

    count: int
    as_processes: bool = False
    has_spare_memory: bool = False


@dataclass(frozen=True)
class Launcher:
    """Only the command knows how many workers its model can use, once it has read that."""

    client: Any  # of Dask, or None
    scratch: Path
    running: ExitStack

    def start(self, staffing: Staffing) -> Workers:
        """Return workers on this machine, or else all workers of the cluster."""
        if staffing.has_spare_memory:
            self.running.enter_context(reusing_freed_memory())
        workers, count = Workers(), staffing.count
        if self.client:
            from quantkit.engine.workers.cluster import Cluster

            workers = Cluster(self.client, count)
        elif count > 1 and staffing.as_processes:
            from quantkit.engine.workers.processes import Processes

            workers = Processes(count, self.scratch)
        elif count > 1:
            workers = Threads(count)
        self.running.callback(workers.close)
        return workers


@contextmanager
def launching(scheduler: Any, scratch: Path) -> Iterator[Launcher]:
    """`scheduler` is the address of a Dask scheduler, a Dask client, or None."""
    with ExitStack() as running:
        client = None
        if scheduler is not None:
            from quantkit.engine.workers.cluster import connected

            client = running.enter_context(connected(scheduler))
        yield Launcher(client, scratch, running)
