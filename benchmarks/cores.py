"""How `calibrate --no-report` uses cores: measured on this machine, and projected for more.

`python benchmarks/cores.py [MODEL ...]` first times whole processes on one core and on all. The
serial share follows from Amdahl's law, in two ways. The first takes the run's own CPU time as the
time on one core, so it counts only idle cores. The second takes the run on one core, so it also
counts the work that every process repeats, and cores that slow each other down.

It then does each task of a run in turn, times it, and works out when it would end on 2 to 64 cores.
A task waits for its worker, and the caller waits for the results that it needs. Sending values, and
building a session in each worker, count too. Competition for memory and caches does not.
"""

import io
import pickle
import pkgutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from statistics import median

import cloudpickle
import numpy as np
from measure import measure
from shared import MODELS, calibrate, row
from workloads import CORPUS_MODELS

import quantkit.cli
from quantkit.engine.workers import launcher
from quantkit.engine.workers.threads import Kept, Workers, core_count
from quantkit.files.low_memory import reusing_freed_memory
from quantkit.graph.session import Session
from quantkit.methods.reconstruction import blocks, moments

CORES = np.array([2, 8, 16, 64])
REPEATS = 2
# Each function under the name by which its callers find it.
STAGES = {
    "observing": ["engine.collect:merged", "loading.statistics:observe_rest"],
    "sensitivity": ["methods.fitting:fisher_sensitivity"],
    "scoring candidates": ["methods.evaluation:Evaluator.score"],
    "ranges, equalization, pricing": [
        "methods.candidates:choose_encodings",
        "methods.first_candidate:choose_encodings",
        "methods.search:equalize",
        "methods.search:_priced",
    ],
    "reconstruction": ["methods.fitting:reconstruct"],
    "imports, preparing, writing": ["cli:main"],
}


class Timeline(Workers):
    """Does all work at once, and keeps a clock for each number of cores."""

    count = threads = int(CORES[-1])

    def __init__(self, now, start_seconds):
        self.now, self._read_at = np.full(len(CORES), now), time.perf_counter()
        self._start_seconds, self._idle_threads = start_seconds, CORES
        self._building = 0  # seconds of the present task that went into sessions

    def start(self):
        self._free_at = [np.full(n, self.tick()[0] + self._start_seconds) for n in CORES]
        return self

    def tick(self):
        """Move all clocks on by the real time that has passed."""
        before, self._read_at = self._read_at, time.perf_counter()
        self.now = self.now + self._read_at - before
        return self.now

    def share(self, value):
        sent = cloudpickle.dumps(value)
        began = self.tick()
        shared = Shared(pickle.loads(sent))
        shared.seconds, self.now = (self.tick() - began)[0], began
        return Kept(shared)

    def keep(self, place, work, *inputs):
        return Kept(Outcome(self._done(place, work, inputs, lambda value: value)[0]))

    def submit(self, place, work, *inputs):
        return Reply(self, *self._done(place, work, inputs, pickle.dumps))

    def _done(self, place, work, inputs, pack):
        cloudpickle.dumps(work)
        began, self._building = self.tick(), 0
        threads, self._idle_threads = self._idle_threads, 1
        value = pack(work(*(each.handle.value for each in inputs)))
        seconds, self.now, self._idle_threads = self.tick() - began, began, threads
        for shared in [each.handle for each in inputs if isinstance(each.handle, Shared)]:
            shared.seconds += self._building
            seconds += shared.first_use(place) - self._building
        for free_at, start, more in zip(self._free_at, began, seconds, strict=True):
            free_at[place % len(free_at)] = max(free_at[place % len(free_at)], start) + more
        return value, np.array([free_at[place % len(free_at)] for free_at in self._free_at])

    def in_parallel(self, work, items, threads):
        """Threads share the items evenly, and any that are left help within the items."""
        items, began, idle = list(items), self.tick(), self._idle_threads
        self._idle_threads, results, times = (
            np.maximum(idle // max(len(items), 1), 1),
            [],
            [0 * began],
        )
        for item in items:
            results.append(work(item))
            times.append(self.tick() - began)
            self.now = began
        self.now = began + np.maximum(
            np.max(times, 0), np.sum(times, 0) / np.minimum(idle, threads)
        )
        self._idle_threads = idle
        return results


@dataclass
class Outcome:
    value: object


@dataclass
class Shared:
    value: object
    seconds: float = 0  # to unpack it and to build its sessions, in each worker that uses it
    holders: set = field(default_factory=set)

    def first_use(self, place):
        workers = [(cores, place % cores) for cores in CORES]
        seconds = np.array([self.seconds * (worker not in self.holders) for worker in workers])
        self.holders.update(workers)
        return seconds


@dataclass
class Reply:
    timeline: Timeline
    message: bytes
    ready_at: np.ndarray

    def result(self):
        self.timeline.now = np.maximum(self.timeline.tick(), self.ready_at)
        return pickle.loads(self.message)


def project(model):
    """Print each stage's seconds on each number of cores. This changes quantkit's modules."""
    imports = (
        measure([sys.executable, "-c", f"import quantkit.{name}"]).seconds
        for name in ("cli, quantkit.api, quantkit.commands.calibrate", "engine.collect")
    )
    owners = {
        place: pkgutil.resolve_name("quantkit." + place.replace(":", ".").rpartition(".")[0])
        for places in STAGES.values()
        for place in places
    }
    timeline, seconds, running = Timeline(*imports), Counter(), []
    seconds[[*STAGES][-1]] = timeline.now

    def timed(stage, function):
        def call(*arguments, **options):
            running.append(stage)
            began = timeline.tick()
            try:
                return function(*arguments, **options)
            finally:
                spent = timeline.tick() - began
                seconds[stage] = seconds[running.pop()] + spent
                for outer in running[-1:]:
                    seconds[outer] = seconds[outer] - spent

        return call

    def build(*arguments, build=Session.__init__, **options):
        began = time.perf_counter()
        build(*arguments, **options)
        timeline._building += time.perf_counter() - began

    for stage, places in STAGES.items():
        for place in places:
            name = place.replace(":", ".").rpartition(".")[2]
            setattr(owners[place], name, timed(stage, getattr(owners[place], name)))
    Session.__init__, launcher.Launcher.start = build, lambda *_: timeline.start()
    blocks.in_parallel = moments.in_parallel = timeline.in_parallel
    with tempfile.TemporaryDirectory() as out, suppress(SystemExit), reusing_freed_memory():
        sys.argv[1:] = ["calibrate", *MODELS[model].flags(), "--out", f"{out}/run"]
        sys.argv += ["--no-report", "--no-cache"]
        with redirect_stdout(io.StringIO()):
            quantkit.cli.main()
    for stage, times in (*((stage, seconds[stage]) for stage in STAGES), ("all", timeline.now)):
        row(model, stage, *(f"{each:.1f}" for each in times + 0 * CORES))


def measure_speed_up(model):
    cores = core_count()

    def serial_share(on_one, on_all):
        return (cores * on_all / on_one - 1) / max(cores - 1, 1)

    def run(threads):
        with tempfile.TemporaryDirectory() as out:
            return calibrate(MODELS[model], f"{out}/run", "--no-report", f"--threads={threads}")

    pairs = [(run(1), run(cores)) for _ in range(REPEATS)]
    seconds = (median(cost.seconds for cost in costs) for costs in zip(*pairs, strict=True))
    by_idle_time = median(serial_share(many.cpu_seconds, many.seconds) for _, many in pairs)
    by_speed_up = median(serial_share(one.seconds, many.seconds) for one, many in pairs)
    row(model, *(f"{each:.1f}" for each in seconds), f"{by_idle_time:.0%}", f"{by_speed_up:.0%}")


def main():
    models = sys.argv[1:] or CORPUS_MODELS[:4]
    row("model", "seconds on 1 core", f"on {core_count()}", "serial: idle time", "speed-up")
    for model in models:
        measure_speed_up(model)
    print()
    row("model", "stage", *(f"projected for {cores}" for cores in CORES))
    for model in models:
        with ProcessPoolExecutor(1) as fresh:
            fresh.submit(project, model).result()


if __name__ == "__main__":
    main()
