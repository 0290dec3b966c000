"""Compare each layer's share of the error with what a real run gains without its quantization.

Usage: python benchmarks/blame.py [MODEL ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from shared import MODELS, calibrate, referee, row

import quantkit

DEFAULT = ["mobilenet_v1_025", "ppocr_cls", "squeezenet", "mobilenet_v3_small"]
COMMON = ["--max-overhead", "0", "--holdout", "16"]


def sqnr(entry, out, *options):
    calibrate(entry, out, *COMMON, *options)
    return referee.score(entry, out / "model.quant.onnx")["sqnr_db"]


row("model", "shares of the top five, %", "noise that a real run removes, %")
for name in sys.argv[1:] or DEFAULT:
    with tempfile.TemporaryDirectory() as folder:
        entry, out = MODELS[name], Path(folder, "run")
        before, top = sqnr(entry, out), quantkit.load(out).report.ranking()[:5]
        gains = []
        for layer in top:
            names = [layer.name, *([layer.histogram.tensor] if layer.histogram else [])]
            flags = [f"--keep-float={each}" for each in names]
            gains.append(sqnr(entry, out, "--no-report", *flags) - before)
    removed = 100 * (1 - 10 ** (-np.array(gains) / 10))
    shares = [100 * layer.share for layer in top]
    row(name, *(", ".join(f"{value:.0f}" for value in values) for values in (shares, removed)))
