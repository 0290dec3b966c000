"""This needs `pip install ncnn`. In C++, `ncnn::Net` has the same options and calls."""

import os
from typing import Any

import ncnn
import numpy as np
from numpy.typing import NDArray

# The expected outputs are from float32 between the int8 layers. fp16 is faster on ARM.
USE_FP16 = False


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    net = ncnn.Net()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = USE_FP16
    net.opt.use_bf16_storage = net.opt.use_vulkan_compute = False
    param, weights = map(os.fsencode, files)
    if net.load_param(param) or net.load_model(weights):
        raise SystemExit("ncnn cannot load the model.")
    results = []
    for feed in feeds:
        with net.create_extractor() as extractor:
            for name, array in feed.items():
                values = np.array(array, np.float32, order="C")  # A Mat does not own this memory.
                extractor.input(name, ncnn.Mat(values).clone())
            extracted = [extractor.extract(name) for name in outputs]
            if any(status for status, _ in extracted):
                raise SystemExit("ncnn cannot run the model.")
            results.append([np.array(blob) for _, blob in extracted])
    return results
