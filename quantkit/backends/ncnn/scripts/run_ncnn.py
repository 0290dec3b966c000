"""Run a model in ncnn as example.py does, and write outputs.npz.

Usage: run_ncnn.py MODEL.param MODEL.bin inputs.npz INPUT... OUTPUT...
"""

import runpy
import sys
from pathlib import Path

import numpy as np

run = runpy.run_path(str(Path(__file__).with_name("example.py")))["run"]
param, weights, file, *blobs = sys.argv[1:]
stacks = list(np.load(file).values())
inputs, outputs = blobs[: len(stacks)], blobs[len(stacks) :]
feeds = [dict(zip(inputs, sample, strict=True)) for sample in zip(*stacks, strict=True)]
results = run([param, weights], feeds, outputs)
np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))
