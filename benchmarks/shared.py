"""The test corpus and its referee, which are not part of this repository.

QUANTKIT_CORPUS names the corpus's folder. No figure that is scored here rests on quantkit's report.
"""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
from measure import QUANTKIT, measure

CORPUS = Path(os.environ.get("QUANTKIT_CORPUS", Path(__file__).parents[2] / "shared/corpus"))
if not (CORPUS.parent / "referee").is_dir():
    sys.exit(f"The corpus is not at {CORPUS}. Set QUANTKIT_CORPUS.")
sys.dont_write_bytecode = True
sys.path.append(str(CORPUS.parent / "referee"))
corpus, metrics, referee = map(importlib.import_module, ("corpus", "metrics", "score"))
MODELS = corpus.entries()


def calibrate(entry, out, *options):
    """A later option beats the entry's own."""
    return measure([*QUANTKIT, "calibrate", *entry.flags(), "--out", out, *options])


def score(entry, results, exact=None):
    """The task metric and the mean SQNR of a list of outputs for each evaluation sample."""
    reference, digests, signal, noise = referee.session(entry.path, fuse=True), [], 0, 0
    for index, (file, found) in enumerate(zip(entry.files("evaluation"), results, strict=True)):
        feed, placement = entry.load(file)
        wanted = reference.run(None, feed)
        found = [b.reshape(a.shape) for a, b in zip(wanted, found, strict=True)]
        wanted = (
            [b.reshape(a.shape) for a, b in zip(wanted, exact[index], strict=True)]
            if exact
            else wanted
        )
        signal += np.array([np.square(a).sum() for a in wanted])
        noise += np.array([np.square(a - b).sum() for a, b in zip(wanted, found, strict=True)])
        digests.append(metrics.digest(entry, found, file, feed, placement))
    sqnr = np.mean(10 * np.log10(signal / np.maximum(noise, 1e-30)))
    return f"{metrics.total(entry, digests):.1f}, {sqnr:.1f}"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
