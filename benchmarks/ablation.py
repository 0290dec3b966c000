"""Accuracy and time on the corpus, with each step of the method switched off in turn.

    python benchmarks/ablation.py [MODEL ...] [--columns default,fast]

The corpus's own referee runs `quantkit calibrate` and scores the file, so no figure here rests on
quantkit's report. QUANTKIT_CORPUS names the corpus's folder.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

CORPUS = Path(os.environ.get("QUANTKIT_CORPUS", Path(__file__).parents[2] / "shared/corpus"))
REFEREE = CORPUS.parent / "referee/score.py"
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


def score(model: str, options: list[str]) -> dict[str, float]:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-B", str(REFEREE), model, "--", *options]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--columns", default=",".join(COLUMNS), help="any of: %(default)s")
    arguments = parser.parse_args()
    if not REFEREE.is_file():
        sys.exit(f"The corpus is not at {CORPUS}. Set QUANTKIT_CORPUS.")
    columns = arguments.columns.split(",")
    print("Each cell: the task metric, SQNR in dB, and the seconds of the whole command.\n")
    print("| model | float |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 2) + "|")
    for model in arguments.models:
        found = [score(model, COLUMNS[column]) for column in columns]
        cells = (f"{s['quantized']:.1f}, {s['sqnr_db']:.1f}, {s['seconds']:.0f} s" for s in found)
        print(f"| {model} | {found[0]['float']:.1f} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
