"""The test corpus and its independent scoring code, which are not part of this repository.

QUANTKIT_CORPUS names the corpus's folder. No figure here depends on quantkit's own report.
"""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
from measure import QUANTKIT, measure
from measure import row as row

CORPUS = Path(os.environ.get("QUANTKIT_CORPUS", Path(__file__).parents[2] / "shared/corpus"))
if not (CORPUS.parent / "referee").is_dir():
    sys.exit(f"The corpus is not at {CORPUS}. Set QUANTKIT_CORPUS, or give speed.py --images.")
sys.dont_write_bytecode = True
sys.path.append(str(CORPUS.parent / "referee"))
if sys.version_info < (3, 11):  # The scoring code imports tomllib, which is tomli's newer name.
    sys.modules["tomllib"] = importlib.import_module("tomli")
corpus, metrics, referee = map(importlib.import_module, ("corpus", "metrics", "score"))
MODELS = corpus.entries()


def calibrate(entry, out, *options):
    """Calibrate a corpus model, and return the time and memory. `options` override its flags."""
    return measure([*QUANTKIT, "calibrate", *entry.flags(), "--out", out, *options])


def score(entry, results, exact=None):
    """Return the task metric and the mean SQNR. `results` has each evaluation sample's outputs."""
    reference, digests, signal, noise = referee.session(entry.path, fuse=True), [], 0, 0
    for index, (file, actual) in enumerate(zip(entry.files("evaluation"), results, strict=True)):
        feed, placement = entry.load(file)
        expected = reference.run(None, feed)
        actual = [b.reshape(a.shape) for a, b in zip(expected, actual, strict=True)]
        expected = (
            [b.reshape(a.shape) for a, b in zip(expected, exact[index], strict=True)]
            if exact
            else expected
        )
        signal += np.array([np.square(a).sum() for a in expected])
        noise += np.array([np.square(a - b).sum() for a, b in zip(expected, actual, strict=True)])
        digests.append(metrics.digest(entry, actual, file, feed, placement))
    sqnr = np.mean(10 * np.log10(signal / np.maximum(noise, 1e-30)))
    return f"{metrics.total(entry, digests):.1f}, {sqnr:.1f}"
