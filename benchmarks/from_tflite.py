"""Quantize MLPerf Tiny's float .tflite files, and score ours beside the published int8 ones.

A figure is the SQNR of the output in LiteRT against the float file's, pooled over the evaluation
samples.
"""

import tempfile

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from shared import CORPUS, row

import quantkit

MODELS, LISTS = CORPUS / "models/mlperf_tiny", CORPUS / "lists"


def photos(listing, side, white):
    images = (Image.open(LISTS / line) for line in (LISTS / listing).read_text().split())
    pixels = (np.float32(image.convert("RGB").resize((side, side))) for image in images)
    return [each[None] * (white / 255) for each in pixels]


def outputs(file, samples):
    """Take and return real values, whatever the types of the ports are."""
    interpreter, results = Interpreter(str(file)), []
    interpreter.allocate_tensors()
    [port], [output] = interpreter.get_input_details(), interpreter.get_output_details()
    for values in samples:
        scale, zero = port["quantization"]
        values = (np.rint(values / scale) + zero).clip(-128, 127) if scale else values
        interpreter.set_tensor(port["index"], values.astype(port["dtype"]))
        interpreter.invoke()
        scale, zero = output["quantization"]
        results.append((np.float32(interpreter.get_tensor(output["index"])) - zero) * (scale or 1))
    return np.concatenate(results)


def score(file, expected, samples):
    if not file.exists():
        return "-"
    found = outputs(file, samples)
    sqnr = 10 * np.log10(np.square(expected).sum() / np.square(expected - found).sum())
    return f"{sqnr:.1f} dB, {np.mean(expected.argmax(1) == found.argmax(1)):.1%}"


def main():
    row("model", "samples", "quantkit", "published int8")
    for name, side, white in (("vww", 96, 1), ("resnet8", 32, 255)):
        calibration, tests = (photos(f"coco_{part}.txt", side, white) for part in ("calib", "eval"))
        model = MODELS / f"{name}_float.tflite"
        with tempfile.TemporaryDirectory() as scratch:
            options = {"target": "tflite-micro", "no_report": True, "out": f"{scratch}/run"}
            run = quantkit.calibrate(model, calibration, **options)
            assert quantkit.export(run, "tflite")
            files = run.folder / "tflite/model.tflite", MODELS / f"{name}_int8.tflite"
            scores = [score(file, outputs(model, tests), tests) for file in files]
        row(name, f"{len(calibration)}, {len(tests)}", *scores)


if __name__ == "__main__":
    main()
