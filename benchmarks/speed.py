"""Accuracy, time and peak memory of quantkit, compared with plain float inference and the peers.

Every figure is of a whole process, image decoding included. The runs alternate, and a ratio is the
median over the repeats. The peers are installed in their own environment: `make bench` sets it up.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import measure
from shared import CORPUS, MODELS, calibrate, referee, row

RUNNER = Path(__file__).with_name("peers.py")
PEERS = ("onnxruntime", "nncf", "aimet")
OURS = {
    "quantkit fast": ["--effort=fast", "--no-report"],
    "quantkit": ["--no-report"],
    "quantkit with report": [],
}
COPIES = 10


def table(jobs, repeats, accuracy):
    """Yield one row for each job. Its time ratio is relative to the first job."""
    costs = [{title: run() for title, run in jobs.items()} for _ in range(repeats)]
    for title in jobs:
        ratio = median(
            repeat[title].seconds / next(iter(repeat.values())).seconds for repeat in costs
        )
        seconds, peak = map(median, zip(*(repeat[title] for repeat in costs), strict=True))
        yield title, accuracy(title), f"{seconds:.1f}", f"{ratio:.2f}", f"{peak:.0f}"


def against_peers(entry, folder, python, repeats):
    # The peers' guides ask for a folded graph at opset 13 or more. Their time leaves that out.
    calibrate(
        entry,
        folder / "folded",
        *OURS["quantkit fast"],
        "--target=int8-symmetric",
        "--static-shapes",
    )

    def peer(tool):
        (folder / tool).mkdir()
        files = [folder / "folded/model.float.onnx", folder / tool / "model.quant.onnx"]
        return lambda: measure([python, RUNNER, tool, entry.name, *files])

    def accuracy(title):
        if title == "float":
            return f"{entry.spec['float_value']}"
        scores = referee.score(entry, folder / title / "model.quant.onnx")
        return f"{scores['quantized']:.1f}, {scores['sqnr_db']:.1f}"

    jobs = {
        "float": lambda: measure([sys.executable, RUNNER, "float", entry.name, entry.path, "-"])
    }
    jobs |= {title: lambda t=title: calibrate(entry, folder / t, *OURS[t]) for title in OURS}
    return table(jobs | {tool: peer(tool) for tool in (PEERS if python else ())}, repeats, accuracy)


def long_list(entry, folder, repeats):
    files = entry.files("calibration") * COPIES
    (listing := folder / "long.txt").write_text("\n".join(map(str, files)))
    plain = [sys.executable, RUNNER, "float", entry.name, entry.path, "-", COPIES]
    fast = [entry, folder / "long", *OURS["quantkit fast"], "--dataset", listing]
    jobs = {
        f"float, {len(files)} images": lambda: measure(plain),
        f"quantkit fast, {len(files)} images": lambda: calibrate(*fast),
    }
    return table(jobs, repeats, lambda title: "-")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["yolov5n_heads", "mobilenet_v1_025", "resnet18"]
    )
    parser.add_argument("--peers", metavar="PYTHON", help="the Python of the peers' environment")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["QUANTKIT_CORPUS"] = str(CORPUS.resolve())
    row("model", "run", "metric, SQNR", "seconds", "times float", "peak MB")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            for cells in against_peers(
                MODELS[name], Path(folder), arguments.peers, arguments.repeats
            ):
                row(name, *cells)
            if name == arguments.models[0]:
                for cells in long_list(MODELS[name], Path(folder), arguments.repeats):
                    row(name, *cells)


if __name__ == "__main__":
    main()
