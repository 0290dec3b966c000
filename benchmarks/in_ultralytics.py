"""Train four tiny YOLO11 models on drawn shapes, and compare quantkit's metrics with Ultralytics'.

Usage: python benchmarks/in_ultralytics.py --python ULTRALYTICS_PYTHON [--keep FOLDER] [TASK ...]
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from measure import QUANTKIT, measure
from shapes_dataset import write_dataset

import quantkit

WORKER = Path(__file__).with_name("ultralytics_worker.py")


def peer_scores(folder, task, python):
    """Train and export a model, unless `folder` has one, and return the peer's metrics."""
    if not (folder / "data.yaml").exists():
        write_dataset(folder, task)
    if not (folder / "scores.json").exists():
        offline = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
        with (folder / "log.txt").open("w") as log:
            subprocess.run([python, WORKER, folder, task], check=True, env=offline, stdout=log)
    return json.loads((folder / "scores.json").read_text())


def own_metric(folder, target):
    inputs = ["--model", folder / "model.onnx", "--dataset", folder / "data.yaml"]
    measure([*QUANTKIT, "calibrate", *inputs, "--target", target, "--out", folder / target])
    return quantkit.load(folder / target).report.task.metrics[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["detect", "segment", "pose", "obb"])
    parser.add_argument("--python", required=True, help="of an environment with ultralytics")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the trained models")
    parser.add_argument("--targets", nargs="*", default=["rk3588", "rv1106"])
    arguments = parser.parse_args()
    print("task", "Ultralytics' val", "pycocotools", "float", *arguments.targets, sep=" | ")
    with tempfile.TemporaryDirectory() as scratch:
        for task in arguments.tasks:
            folder = Path(arguments.keep or scratch, task)
            peer = peer_scores(folder, task, arguments.python)
            own = [own_metric(folder, target) for target in arguments.targets]
            values = [peer["val"][0], next(iter(peer["pycocotools"]), float("nan"))]
            values += [each.float_value for each in own[:1]]
            values += [each.quantized_value for each in own]
            print(task, *(f"{value:.2f}" for value in values), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
