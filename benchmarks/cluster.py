"""Calibrate alone and on two local Dask workers, one of which is killed while layers are fitted.

`python benchmarks/cluster.py [MODEL]` also prints the bytes that passed between the workers.
"""

import os
import sys
import tempfile
from pathlib import Path

import distributed
from shared import MODELS, calibrate, row

from quantkit.methods.reconstruction import moments

CHUNKS_BEFORE_DEATH = 100


def die_while_summing(mark: Path) -> None:
    """Run on each worker. Only the first one to get that far dies."""
    is_outlier, chunks = moments._is_outlier, iter(range(CHUNKS_BEFORE_DEATH))

    def dying(*arguments: object) -> object:
        if next(chunks, None) is None and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        return is_outlier(*arguments)

    moments._is_outlier = dying


def megabytes_sent(dask_worker) -> float:
    return dask_worker.transfer_outgoing_bytes_total / 1e6


def main() -> None:
    entry, models = MODELS[sys.argv[1] if sys.argv[1:] else "squeezenet"], []
    with tempfile.TemporaryDirectory() as name:
        out, mark = Path(name, "run"), Path(name, "killed")

        def run(title: str, *options: str) -> None:
            seconds = calibrate(entry, out, "--no-report", *options).seconds
            models.append((out / "model.quant.onnx").read_bytes())
            row(title, f"{seconds:.1f}", models[-1] == models[0])

        row("run", "seconds", "the same bytes")
        run("alone")
        local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with (
            distributed.LocalCluster(n_workers=2, **local) as cluster,
            distributed.Client(cluster) as client,
        ):
            run("two workers", "--scheduler", cluster.scheduler_address)
            sent = sum(client.run(megabytes_sent).values())
            client.run(die_while_summing, mark)
            run("two workers, one killed", "--scheduler", cluster.scheduler_address)
        print(f"\n{sent:.0f} MB passed between the workers in the first of their runs.")
        assert mark.exists(), "no worker was killed"
        assert len(set(models)) == 1, "the models differ"


if __name__ == "__main__":
    main()
