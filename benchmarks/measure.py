"""Time and peak memory of a whole process."""

import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple

QUANTKIT = [sys.executable, "-m", "quantkit"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(command: list[object], cache: object = None, statuses: tuple = (0,)) -> Cost:
    """Run the command. quantkit's cache is off, unless `cache` names a folder for it."""
    settings = {"QUANTKIT_NO_CACHE": "" if cache else "1", "QUANTKIT_CACHE_DIR": str(cache or "")}
    # A process inherits its parent's peak, so this file is run as a small parent in between.
    launcher = [sys.executable, __file__, *map(str, command)]
    done = subprocess.run(
        launcher, capture_output=True, text=True, check=False, env=os.environ | settings
    )
    if done.returncode not in statuses:
        sys.exit(done.stderr)
    return Cost(*map(float, done.stdout.split()))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    start = time.perf_counter()
    status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(time.perf_counter() - start, peak)
    sys.exit(status)
