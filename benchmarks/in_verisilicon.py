"""Score exports for the RV1126 in VeriSilicon's NPU simulator. Needs `make verisilicon`.

Each row has the task metric and the SQNR on the same images: of the model that the report
measures, of its file on the simulated NPU, and of plain min/max quantization there.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from shared import MODELS, calibrate, corpus, referee, row, score

import quantkit
from quantkit.backends.tflite.platforms import RV1126_CORE
from quantkit.backends.tflite.values import inverse
from quantkit.backends.tflite.verisilicon.program import Program
from quantkit.backends.tflite.verisilicon.simulator import Simulator, installed_sdk
from quantkit.backends.tflite.writer import to_graph
from quantkit.graph.shapes import trace
from quantkit.run.stored_model import stored_encodings, stored_float_model, stored_fused_ops

# The simulator takes from 1 to 80 seconds for one image.
IMAGES = {"mobilenet_v1_025": 200, "mobilenet_v3_small": 64, "nanodet_m": 24, "yolov5n_heads": 8}
MIN_MAX = ("--effort", "fast", "--observer", "minmax", "--no-report")


def calibrated(entry, folder, *options):
    if not folder.exists():
        calibrate(entry, folder, "--target", "rv1126", *options)
    return quantkit.load(folder)


def on_npu(simulator, run, feeds):
    """Return the outputs for each feed, and the cycles."""
    [name] = feeds[0]
    network = trace(stored_float_model(run), {name: feeds[0][name].shape})
    fused_ops, images = stored_fused_ops(run, network), {name: "nchw"}
    graph = to_graph(network, stored_encodings(run), run.encodings.target, images, fused_ops)
    image, outputs = graph.inputs[name], graph.outputs.values()
    samples = [[image.tensor.encoding.quantize(f[name].transpose(image.layout))] for f in feeds]
    simulation = simulator.run(Program.of(graph), RV1126_CORE, samples)
    results = [
        [
            np.float32(value.tensor.encoding.dequantize(array.transpose(inverse(value.layout))))
            for value, array in zip(outputs, arrays, strict=True)
        ]
        for arrays in simulation.outputs
    ]
    return results, sum(cycles.total() for cycles in simulation.cycles.values())


def with_fewer_images(entry, count, folder):
    """Return the entry with evenly spread evaluation images, and only their labels."""
    files, labels = entry.files("evaluation"), corpus.ROOT / entry.spec["labels"]
    chosen = np.unique(np.linspace(0, len(files) - 1, count).astype(int))
    if labels.suffix == ".json":
        coco, names = json.loads(labels.read_text()), {files[index].name for index in chosen}
        coco["images"] = [each for each in coco["images"] if Path(each["file_name"]).name in names]
        text = json.dumps(coco)
    else:
        text = "\n".join(np.array(labels.read_text().splitlines())[chosen])
    (folder / "labels").write_text(text)
    (folder / "list").write_text("\n".join(str(files[index]) for index in chosen))
    lists = {"labels": folder / "labels", "evaluation": folder / "list"}
    return replace(entry, spec=entry.spec | lists)


def cells(simulator, entry, runs):
    feeds = list(entry.feeds("evaluation"))
    run = calibrated(entry, runs / entry.name)
    sessions = referee.session(entry.path, fuse=True), referee.session(run.model_path)
    floats, reported = ([session.run(None, feed) for feed in feeds] for session in sessions)
    ours, cycles = on_npu(simulator, run, feeds)
    plain, plain_cycles = on_npu(
        simulator, calibrated(entry, runs / f"{entry.name}-plain", *MIN_MAX), feeds
    )
    scores = [score(entry, each) for each in (floats, reported, ours, plain)]
    estimate = sum(rewrite.overhead for rewrite in run.report.priced_rewrites)
    added = f"{estimate:.0f}%, {cycles / plain_cycles - 1:.0%}"
    return len(feeds), scores[0].partition(",")[0], *scores[1:], f"{cycles / 1e6:.2f}", added


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, help="keep the runs here, and use those that exist")
    parser.add_argument("--images", type=int, help="score this many for each model")
    parser.add_argument("models", nargs="*", default=IMAGES)
    options = parser.parse_args()
    columns = ("float", "the report's model", "on the NPU", "min/max on the NPU")
    row("model", "images", *columns, "million cycles", "rewrites: estimate, cycles")
    with tempfile.TemporaryDirectory() as name:
        simulator = Simulator.build(installed_sdk(), Path(name))
        for model in options.models:
            count = options.images or IMAGES.get(model, 50)
            entry = with_fewer_images(MODELS[model], count, Path(name))
            row(model, *cells(simulator, entry, options.runs or Path(name)))


if __name__ == "__main__":
    main()
