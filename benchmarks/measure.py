"""Time and peak memory of a whole process."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

QUANTKIT = [sys.executable, "-m", "quantkit"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(command: list[object]) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(log.read())
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)
