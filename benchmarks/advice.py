"""Follow the first fix that a report prints, and compare its gain with the promised one.

Usage: python benchmarks/advice.py [MODEL ...]
"""

import sys
import tempfile
from pathlib import Path

from shared import MODELS, calibrate, referee, row

import quantkit

DEFAULT = ["mobilenet_v3_small", "vit_tiny", "ppocr_rec"]


def run(entry, out, *options):
    calibrate(entry, out, *(["--max-overhead", "0"] if entry.name != "ppocr_rec" else []), *options)
    found = referee.score(entry, out / "model.quant.onnx")
    return found["quantized"], found["sqnr_db"]


row("model", "before", "after", "promised dB", "multiply-adds in 8 bits", "names")
for name in sys.argv[1:] or DEFAULT:
    with tempfile.TemporaryDirectory() as folder:
        entry, out = MODELS[name], Path(folder, "run")
        before, report = run(entry, out), quantkit.load(out).report
        print(report, file=sys.stderr)
        if not report.fixes:
            row(name, before, "no fix")
            continue
        fix = report.fixes[0]
        after = run(entry, out, *fix.options, "--no-report", "--holdout", report.samples.report)
    row(name, before, after, f"{fix.gain_db:.1f}", f"{fix.share_in_8_bits:.0%}", len(fix.options))
