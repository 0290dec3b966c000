"""Take other tools' QDQ models to a chip: trained.py --peers PYTHON [MODEL...]

Each cell is the task's metric and the SQNR against the float model, on the evaluation list. Then
come the scales that were kept, changed and added.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import onnx
from shared import MODELS, calibrate, referee, row

import quantkit

TOOLS = ("onnxruntime-per-channel", "nncf-per-channel", "aimet-per-channel")
TARGETS = ("tflite", "uint8")


def quantized_by(tool, entry, folder, python):
    """The peers get the graph with its BatchNormalizations folded, as their guides advise."""
    folded, flags = folder / "folded/model.float.onnx", entry.flags()
    if not folded.exists():
        calibrate(entry, folded.parent, "--effort", "fast", "--no-report", "--opset", "17")
    job = {
        "images": list(map(str, entry.files("calibration"))),
        "flags": dict(zip(flags[::2], flags[1::2], strict=True)),
        "input": onnx.load(folded).graph.input[0].name,
    }
    (folder / "job.json").write_text(json.dumps(job))
    out = folder / f"{tool}.onnx"
    command = [python, Path(__file__).with_name("peers.py"), tool, folder / "job.json", folded, out]
    subprocess.run(command, check=True, capture_output=True)
    return out


def scored(entry, file):
    result = referee.score(entry, file)
    return f"{result['quantized']:.1f}, {result['sqnr_db']:.1f}"


def taken_to(target, entry, given, out):
    calibrate(entry, out, "--model", given, "--target", target)
    run = quantkit.load(out)
    scales = run.report.trained_scales
    counts = f"{scales.kept}, {len(scales.changed)}, {scales.calibrated}"
    cell = f"{scored(entry, run.model_path)}; {counts}"
    if target == "tflite":
        cell += "" if quantkit.export(run, target, allow_unfit=True) else "; the export fails"
    return cell


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has the other tools")
    parser.add_argument("models", nargs="*", default=["resnet18", "efficientnet_lite0"])
    arguments = parser.parse_args()
    row("model", "quantized by", "given", *TARGETS)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as path:
            entry, folder = MODELS[name], Path(path)
            for tool in TOOLS:
                given = quantized_by(tool, entry, folder, arguments.peers)
                cells = [taken_to(target, entry, given, folder / target) for target in TARGETS]
                row(name, tool.partition("-")[0], scored(entry, given), *cells)


if __name__ == "__main__":
    main()
