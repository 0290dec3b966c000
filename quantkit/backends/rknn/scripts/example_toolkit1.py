"""This runs the ONNX file on a PC, and needs `pip install onnxruntime`. For the board, convert that
file with the first RKNN toolkit.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    for port in json.loads(Path(files[0]).with_name("deploy.json").read_bytes())["inputs"]:
        if port["scale"]:  # The ONNX file takes values, and quantizes them itself.
            for feed in feeds:
                integers = feed[port["name"]].astype(np.float32)
                feed[port["name"]] = (integers - port["zero_point"]) * np.float32(port["scale"])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(files[0], options)
    return [session.run(outputs, feed) for feed in feeds]
