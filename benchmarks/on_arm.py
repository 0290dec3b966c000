"""Judge right answers from ARM and other runtimes, and wrong ones from faults.

    make arm ARGS="[--keep FOLDER] [MODEL:TARGET ...]"

A margin is the dB by which an answer is inside the limit of `compare`. It is negative for an answer
that fails. The exit status is 1 if a right answer fails.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from arm import A7, A53, A76, HOST
from faults import faulty_graphs
from measure import QUANTKIT, measure
from shared import CORPUS, MODELS, calibrate, row

import quantkit
from quantkit.backends.checks import Reference, outputs_of
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.deploy.judging import judged_parts
from quantkit.backends.deploy.postprocessing import stored_task
from quantkit.backends.tflite.platforms import RV1126_CORE
from quantkit.backends.tflite.verisilicon.program import Program
from quantkit.backends.tflite.verisilicon.simulator import Simulator, installed_sdk
from quantkit.backends.tflite.writer import to_graph
from quantkit.loading.inputs import describe_inputs
from quantkit.run.export_file import read_contract, sample_folder, to_device, to_model
from quantkit.run.stored import read_run
from quantkit.run.stored_model import stored_float_model

HERE = Path(__file__).parent
ON_CPU = ("tflite", "tflite-uint8", "ncnn")
ON_NPU = ("rk3588", "qnn")
# The limits were set on these runs, and not on the others.
SET_ON = [
    *(f"{model}:{t}" for model in ("mobilenet_v1_025", "bundled") for t in ON_CPU + ON_NPU),
    *("nanodet_m:tflite", "nanodet_m:ncnn", "yolov5n_heads:tflite", "ultraface:tflite-uint8"),
]
OTHERS = [
    *(f"{model}:{t}" for model in ("squeezenet", "ppocr_cls") for t in ON_CPU),
    "efficientnet_lite0:tflite-uint8",
    *(f"squeezenet:{target}" for target in ON_NPU),
]
KERNELS = {"tflite": ("XNNPACK", "built-in"), "ncnn": ("fp32", "fp16")}
CPUS = {"tflite": (HOST, A53, A76), "ncnn": (HOST, A7, A53, A76)}  # LiteRT has no wheel for ARMv7.


@dataclass(frozen=True)
class Margins:
    together: float
    first_alone: float


class Exported:
    """A run's export, and what judges an answer to it."""

    def __init__(self, folder):
        run = read_run(folder)
        self.run, self.format = folder, run.encodings.target.export
        self.folder = folder / self.format
        self.passed = bool(quantkit.export(folder, self.format, allow_unfit=True))
        self.contract = read_contract(self.folder)
        network = stored_float_model(run)
        inputs = describe_inputs(network, run.recipe)
        feeds = self.read(self.contract.inputs, self.folder / "golden")
        self.model = ChipModel.of(run, network, inputs, feeds[0])
        described = self.contract.postprocessing
        is_detector = described and described.box_format
        task = stored_task(run, network, inputs, feeds[0]).task if is_detector else None
        self.golden = Reference.of(self.model, feeds, task)
        self.first = Reference.of(self.model, feeds[:1], task)
        self.expected = self.read(self.contract.outputs, self.folder / "golden")

    def read(self, ports, folder):
        """Return the model's tensors for each sample, from golden files or from dumps."""
        folders = [sample_folder(folder, i) for i in range(self.contract.golden_count)]
        names = [Path(port.golden_file).name for port in ports]
        return [
            to_model(ports, [np.fromfile(f / n, p.type) for n, p in zip(names, ports, strict=True)])
            for f in folders
        ]

    def margins(self, answer, expected=None):
        expected = expected or self.expected
        together = judged_parts(self.golden, expected, answer)
        alone = judged_parts(self.first, expected[:1], answer[:1])
        return Margins(*(min(part.margin_db for part in parts) for parts in (together, alone)))


def calibrated(name, folder):
    model, target = name.split(":")
    out = folder / f"{model}-{target}"
    options = ["--target", target, "--max-samples", 32, "--max-overhead", 0, "--no-report"]
    if out.is_dir():
        return out
    if model == "bundled":
        samples = HERE.parent / "datasets.txt"
        measure([*QUANTKIT, "calibrate", "--dataset", samples, "--out", out, *options])
    else:
        entry = MODELS[model]
        calibrate(entry, out, "--eval-dataset", CORPUS / entry.spec["evaluation"], *options)
    return out


def on_npu(exported):
    model, contract = exported.model, exported.contract
    images = {each.name: each.layout for each in model.inputs}
    graph = to_graph(model.network, model.encodings, model.target, images, model.fused_ops)
    samples = [list(to_device(contract.inputs, feed).values()) for feed in exported.golden.feeds]
    with tempfile.TemporaryDirectory() as scratch:
        simulator = Simulator.build(installed_sdk(), Path(scratch))
        simulation = simulator.run(Program.of(graph), RV1126_CORE, samples)
    return [to_model(contract.outputs, arrays) for arrays in simulation.outputs]


def right_answers(exported):
    """Yield where each answer was computed, and its margins."""
    runtime, ours = exported.contract.golden_runtime, exported.golden.simulated_outputs
    if runtime:  # An export on a machine that lacks it expects our simulator's outputs.
        yield f"{runtime}, against ours", exported.margins(exported.expected, ours)
        yield f"ours, against {runtime}", exported.margins(ours)
    # With an end in float, the NPU's own answer may be wrong, as the checks of export then say.
    is_uint8 = exported.model.target.name == "tflite-uint8" and not exported.model.float_nodes
    if is_uint8 and installed_sdk():
        yield "VeriSilicon's simulator", exported.margins(on_npu(exported))
    for cpu in CPUS.get(exported.format, ()):
        for kernels in KERNELS.get(exported.format, ()):
            with tempfile.TemporaryDirectory() as dumps:
                command = [
                    *cpu.python(),
                    HERE / "example_worker.py",
                    dumps,
                    exported.folder,
                    kernels,
                ]
                subprocess.run(command, check=True, capture_output=True)
                margins = exported.margins(exported.read(exported.contract.outputs, Path(dumps)))
                is_right = bool(quantkit.compare(exported.run, dumps))
            assert is_right == (margins.together >= 0)
            yield f"{cpu.name}, {kernels}", margins


def wrong_answers(exported):
    """Yield each fault that changes an output, and its margins."""
    right = exported.golden.simulated_outputs
    for kind, graph in faulty_graphs(exported.model):
        answer = outputs_of(graph, exported.golden.feeds)
        pairs = zip(answer, right, strict=True)
        if not all(np.array_equal(a[name], b[name]) for a, b in pairs for name in a):
            yield kind, exported.margins(answer)


def summary(margins):
    """Return how many answers pass, and the lowest and the highest margin."""
    cells = []
    for figures in ([m.together for m in margins], [m.first_alone for m in margins]):
        passing = sum(figure >= 0 for figure in figures)
        cells.append(f"{passing} of {len(figures)} pass, {min(figures):.1f} to {max(figures):.1f}")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=SET_ON + OTHERS)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for the next time")
    arguments = parser.parse_args()
    groups, holds = defaultdict(list), True
    row("run", "answer", "margin, all samples", "the first alone")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.runs:
            exported = Exported(calibrated(name, arguments.keep or Path(scratch)))
            row(name, "the checks of export", "pass" if exported.passed else "FAIL", "")
            runs = "runs that set the limit" if name in SET_ON else "other runs"
            for truth, answers in (("right", right_answers), ("wrong", wrong_answers)):
                for kind, found in answers(exported):
                    row(name, f"{truth}: {kind}", *(f"{x:.1f}" for x in vars(found).values()))
                    groups[f"{truth}: {kind}"].append(found)
                    groups[f"all {truth}, {runs}"].append(found)
                    holds &= truth == "wrong" or found.together >= 0
    print()
    row("answers", "all samples", "the first alone")
    for title, margins in sorted(groups.items()):
        row(title, *summary(margins))
    sys.exit(not holds)


if __name__ == "__main__":
    main()
