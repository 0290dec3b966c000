"""Time, peak memory and accuracy of quantkit, beside plain float inference and the peers.

Every figure is of a whole process, image decoding included. The runs alternate, and a ratio is the
median over the repeats. A first run starts with an empty cache. The last table has the limits.
"""

import argparse
import compileall
import json
import shutil
import sys
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

import onnx
import workloads
from measure import QUANTKIT, measure, row
from speed_plot import accuracy_against_time

import quantkit

FIRST_RUNS = {
    "fast": ["--effort=fast", "--no-report"],
    "default": ["--no-report"],
    "report": [],
    "max": ["--effort=max", "--no-report"],
}
PEERS = ("onnxruntime", "nncf", "aimet", "adaround")
RUNS = (*FIRST_RUNS, "second", *PEERS, "start", "long")
SLOW_RUNS = ("max", "adaround")  # They run only on request.
PEER_SECONDS = 600  # A slower peer is stopped.
SECOND_RUNS = ("second: limits", "second: task and labels", "second: evaluation samples")
# A run, the run that it is compared with, the highest ratio, and the models (None: all).
LIMITS = [
    ("default", "nncf", 1, ["yolov5n_heads"]),
    ("default", "nncf", 1.5, ["resnet18"]),
    ("default", "nncf", 2, ["mobilenet_v3_small", "vit_tiny"]),
    ("report", "default", 1.25, workloads.CORPUS_MODELS[:4]),
    ("fast", "onnxruntime", 1, ["mobilenet_v1_025"]),
    *((run, "report", 1 / 3, None) for run in SECOND_RUNS),
    ("--help", "imports", 3, None),
    ("gate", "imports", 3, None),
]
TIMED_OUT = 124
COPIES = 10  # of the list, in the run `long`
START_REPEATS = 9  # These runs are short, and so their times vary more.


class Runs:
    """The runs of one workload. Each writes to the folder that has its name."""

    def __init__(self, workload, folder, peers_python):
        self.workload, self.folder, self.peers_python = workload, folder, peers_python
        count = min(max(len(workload.calibration) // 8, 1), len(workload.others) // 2)
        self.evaluation = workload.others[:count], workload.others[count : 2 * count]
        # The peers' guides ask for a folded graph at opset 13 or more. Their time leaves that out.
        options = ["--target=int8-symmetric", "--static-shapes", "--effort=fast"]
        self.calibrate("folded", options, images=workload.calibration[:2])

    def listing(self, name, lines):
        (path := self.folder / f"{name}.txt").write_text("\n".join(map(str, lines)), "utf-8")
        return path

    def calibrate(self, name, options, images=None, cache=None):
        shutil.rmtree(empty := self.folder / f"{name} cache", ignore_errors=True)
        flags = self.workload.flags | {
            "--dataset": self.listing("calibration", images or self.workload.calibration),
            "--eval-dataset": self.listing("evaluation", self.evaluation[0]),
            "--out": self.folder / name,
        }
        return measure([*QUANTKIT, "calibrate", *chain(*flags.items()), *options], cache or empty)

    def second(self, options):
        """Run with a copy of the cache as the run `report` left it."""
        shutil.rmtree(cache := self.folder / "copy", ignore_errors=True)
        shutil.copytree(self.folder / "report cache", cache)
        return self.calibrate("second", options, cache=cache)

    def peer(self, tool, images=None):
        flags, folded = self.workload.flags, self.folder / "folded/model.float.onnx"
        files = list(map(str, images or self.workload.calibration))
        job = {"images": files, "flags": flags, "input": onnx.load(folded).graph.input[0].name}
        (job_file := self.folder / "job.json").write_text(json.dumps(job))
        (self.folder / tool).mkdir(exist_ok=True)
        python = sys.executable if tool == "float" else self.peers_python
        models = flags["--model"] if tool == "float" else folded, self.quantized(tool)
        command = [python, Path(__file__).with_name("peers.py"), tool, job_file, *models]
        return measure(["timeout", PEER_SECONDS, *command], statuses=(0, TIMED_OUT))

    def quantized(self, name):
        return self.folder / name / "model.quant.onnx"

    def main(self, chosen):
        jobs = {"float": partial(self.peer, "float")}
        jobs |= {n: partial(self.calibrate, n, FIRST_RUNS[n]) for n in FIRST_RUNS if n in chosen}
        if "second" in chosen:
            # Only the time counts here, so every image has the same label.
            labels = self.listing("labels", (f"{file}\t0" for file in self.evaluation[0]))
            changes = (
                ["--min-sqnr=-100"],
                self.workload.is_classifier and ["--task=classification", "--labels", labels],
                ["--eval-dataset", self.listing("others", self.evaluation[1])],
            )
            pairs = zip(SECOND_RUNS, changes, strict=True)
            jobs |= {name: partial(self.second, options) for name, options in pairs if options}
        return jobs | {tool: partial(self.peer, tool) for tool in PEERS if tool in chosen}

    def start(self):
        gate = ["gate", self.folder / "folded", "--min-sqnr=-100", "--allow-calibration-samples"]
        return {
            "imports": partial(measure, [sys.executable, "-c", "import numpy, pydantic, typer"]),
            "--help": partial(measure, [*QUANTKIT, "--help"]),
            "gate": partial(measure, [*QUANTKIT, *gate], statuses=(0, 1)),  # It may be ruined.
        }

    def long(self):
        images = self.workload.calibration * COPIES
        fast = partial(self.calibrate, "long", FIRST_RUNS["fast"], images)
        return {
            f"float, {len(images)} images": partial(self.peer, "float", images),
            f"fast, {len(images)} images": fast,
        }


def ratio(costs, run, baseline):
    return median(repeat[run].seconds / repeat[baseline].seconds for repeat in costs)


def compare(model, jobs, repeats, accuracy=lambda run: "-", points=None):
    """Print a row for each job, with its time relative to the first. Return the limits' rows."""
    costs = [{run: job() for run, job in jobs.items()} for _ in range(repeats)]
    for run in jobs:
        seconds, peak, _ = map(median, zip(*(repeat[run] for repeat in costs), strict=True))
        times = ratio(costs, run, next(iter(jobs)))
        row(model, run, scores := accuracy(run), f"{seconds:.2f}", f"{times:.2f}", f"{peak:.0f}")
        if points is not None and "," in scores and run != "report":
            points[model, run] = seconds, float(scores.split(",")[1])
    return [
        (model, run, other, ratio(costs, run, other), limit)
        for run, other, limit, models in LIMITS
        if {run, other} <= jobs.keys() and (models is None or model in models)
    ]


def time_workload(runs, arguments, is_first, points):
    def accuracy(run):
        if arguments.no_accuracy or run in SECOND_RUNS:
            return "-"
        if run in PEERS and not runs.quantized(run).exists():
            return "stopped"
        return runs.workload.accuracy(None if run == "float" else runs.quantized(run))

    name, chosen = runs.workload.name, arguments.runs
    limits = compare(name, runs.main(chosen), arguments.repeats, accuracy, points)
    if is_first and "long" in chosen:
        compare(name, runs.long(), arguments.repeats)
    if is_first and "start" in chosen:
        limits += compare(name, runs.start(), START_REPEATS)
    return limits


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"default: {', '.join(workloads.CORPUS_MODELS)}")
    add("--images", type=Path, metavar="FOLDER", help="use these, and models from the hub")
    add("--peers", metavar="PYTHON", help="the Python of the peers' environment")
    add(
        "--runs",
        metavar="A,B",
        help=f"some of {', '.join(RUNS)}; default: all but {' and '.join(SLOW_RUNS)}",
    )
    add("--repeats", type=int, default=3, help="default: 3")
    add("--samples", type=int, default=128, help="the most images to calibrate on; default: 128")
    add("--no-accuracy", action="store_true", help="skip the corpus's slow evaluation")
    add("--plot", type=Path, metavar="FILE", help="draw the SQNR against the time")
    arguments = parser.parse_args()
    usable = [run for run in RUNS if arguments.peers or run not in PEERS[1:]]
    arguments.runs = set(arguments.runs.split(",")) if arguments.runs else {*usable} - {*SLOW_RUNS}
    for run in arguments.runs.difference(usable):
        parser.error(f"{run} needs --peers" if run in PEERS else f"there is no run {run!r}")
    if min(arguments.repeats, arguments.samples) < 1:
        parser.error("--repeats and --samples must be 1 or more")
    if "second" in arguments.runs:
        arguments.runs.add("report")
    return arguments


def main():
    arguments, limits, points = parse_arguments(), [], {}
    compileall.compile_dir(Path(quantkit.__file__).parent, quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as name:
        scratch, wanted = Path(name), (arguments.models, arguments.samples)
        if arguments.images:
            chosen = list(workloads.from_hub(*wanted, arguments.images, scratch))
        else:
            chosen = list(workloads.from_corpus(*wanted))
        row("model", "run", "metric, SQNR", "seconds", "times float or imports", "peak MB")
        for workload in chosen:
            with tempfile.TemporaryDirectory() as folder:
                runs = Runs(workload, Path(folder), arguments.peers or sys.executable)
                limits += time_workload(runs, arguments, workload is chosen[0], points)
    if arguments.plot:
        accuracy_against_time(points, arguments.plot)
    print()
    row("model", "run", "compared with", "ratio", "at most", "holds")
    for *names, times, limit in limits:
        row(*names, f"{times:.2f}", f"{limit:.2f}", "yes" if times <= limit else "NO")


if __name__ == "__main__":
    main()
