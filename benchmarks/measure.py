"""Time and peak memory of a whole process, with all that it starts."""

import os
import re
import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

QUANTKIT = [sys.executable, "-m", "quantkit"]
WATCH_SECONDS = 0.1


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float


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


def note_peaks(process: int, peaks: dict[int, int]) -> None:
    """Note the peak kB of each process under this one. Only Linux tells."""
    with suppress(OSError, TypeError):  # It may just have ended.
        for file in Path(f"/proc/{process}/task").glob("*/children"):
            for child in map(int, file.read_text().split()):
                status = Path(f"/proc/{child}/status").read_text()
                peaks[child] = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
                note_peaks(child, peaks)


def watch(peaks: dict[int, int]) -> None:
    while True:
        time.sleep(WATCH_SECONDS)
        note_peaks(os.getpid(), peaks)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    start, peaks = time.perf_counter(), {}
    threading.Thread(target=watch, args=[peaks], daemon=True).start()
    status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    megabytes = max(usage.ru_maxrss, sum(peaks.values())) * 1024 / 1e6
    print(seconds, megabytes, usage.ru_utime + usage.ru_stime)
    sys.exit(status)
