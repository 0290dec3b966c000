"""Runs under rknn-toolkit2's Python: rknn_worker.py MODEL.onnx CONFIG_JSON [DATASET]

Simulates inputs.npy into outputs.npz. With a dataset, RKNN's own quantizer makes the scales.
"""

import json
import sys

import numpy as np
from rknn.api import RKNN

model, config, *dataset = sys.argv[1:]
inputs, rknn = np.load("inputs.npy", mmap_mode="r"), RKNN()
rknn.config(**json.loads(config))
assert rknn.load_onnx(model) == 0
assert rknn.build(do_quantization=bool(dataset), dataset=(dataset or [None])[0]) == 0
assert rknn.init_runtime() == 0
results = [rknn.inference([np.array(sample)], data_format=["nchw"]) for sample in inputs]
np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))
