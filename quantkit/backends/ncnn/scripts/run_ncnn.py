"""Run a model in ncnn, and write outputs.npz.

Usage: run_ncnn.py MODEL.param MODEL.bin inputs.npz INPUT... OUTPUT...
"""

import sys

import ncnn
import numpy as np

param, weights, file, *blobs = sys.argv[1:]
stacks = list(np.load(file).values())
inputs, outputs = blobs[: len(stacks)], blobs[len(stacks) :]

net = ncnn.Net()
for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
    setattr(net.opt, f"use_{option}", False)
if net.load_param(param) or net.load_model(weights):
    sys.exit("ncnn cannot load the model.")

results = []
for sample in zip(*stacks, strict=True):
    extractor, arrays = net.create_extractor(), [np.array(a, np.float32, order="C") for a in sample]
    for name, array in zip(inputs, arrays, strict=True):
        extractor.input(name, ncnn.Mat(array).clone())
    extracted = [extractor.extract(name) for name in outputs]
    if any(status for status, _ in extracted):
        sys.exit("ncnn cannot run the model.")
    results.append([np.array(blob) for _, blob in extracted])
np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))
