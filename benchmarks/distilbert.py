"""A DistilBERT classifier from the hub, on the corpus's captions: distilbert.py PEERS_PYTHON"""

import sys
import tempfile
from pathlib import Path

from measure import QUANTKIT, measure
from shared import CORPUS, row

import quantkit

with tempfile.TemporaryDirectory() as name:
    folder, parts = Path(name), ("minilm_calib", "minilm_eval")
    texts = [CORPUS / f"lists/{part}.sentences" for part in parts]
    measure([sys.argv[1], Path(__file__).with_name("distilbert_export.py"), folder, *texts])
    files = ["--model", folder / "model.onnx", "--out", folder / "run", "--task=classification"]
    files += ["--dataset", folder / parts[0], "--eval-dataset", folder / parts[1]]
    row("agreement with float, %", "SQNR", "multiply-adds in 8 bits", "seconds", "peak MB")
    cost = measure([*QUANTKIT, "calibrate", *files])
    report = quantkit.load(folder / "run").report
    figures = report.task.metrics[0].quantized_value, report.outputs[0].sqnr_db
    row(*(f"{x:.1f}" for x in figures), f"{report.share_in_8_bits:.0%}", *map(round, cost[:2]))
