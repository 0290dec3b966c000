"""Accuracy and time on the corpus, with each step of the method switched off in turn.

python benchmarks/ablation.py [MODEL ...] [--columns default,fast]
"""

import argparse
import tempfile
from pathlib import Path

import shared

MODELS = [
    "yolov5n_heads",
    "nanodet_m",
    "mobilenet_v1_025",
    "efficientnet_lite0",
    "resnet18",
    "squeezenet",
    "ppocr_cls",
    "ppocr_det",
]
COLUMNS = {
    "default": [],
    "no equalize": ["--skip-steps", "equalize"],
    "no ranges": ["--skip-steps", "ranges"],
    "no refit": ["--skip-steps", "refit"],
    "fast": ["--effort", "fast"],
    "max": ["--effort", "max"],
}


def cell(entry, options) -> str:
    with tempfile.TemporaryDirectory() as out:
        # The usual eighth is held out, as in a run with a report.
        count = len(entry.files("calibration"))
        holdout = count // 8 if count >= 40 else 0
        cost = shared.calibrate(entry, out, "--no-report", "--holdout", holdout, *options)
        scores = shared.referee.score(entry, Path(out, "model.quant.onnx"))
    return f"{scores['quantized']:.1f}, {scores['sqnr_db']:.1f}, {cost.seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--columns", default=",".join(COLUMNS), help="any of: %(default)s")
    arguments = parser.parse_args()
    columns = arguments.columns.split(",")
    print("Each cell: the task metric, SQNR in dB, and the seconds without a report.\n")
    shared.row("model", "float", *columns)
    for entry in (shared.MODELS[name] for name in arguments.models):
        shared.row(
            entry.name, entry.spec["float_value"], *(cell(entry, COLUMNS[c]) for c in columns)
        )


if __name__ == "__main__":
    main()
