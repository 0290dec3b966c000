"""On a board, this needs `pip install rknn-toolkit-lite2`. On a PC, it needs rknn-toolkit2, whose
simulator cannot load a .rknn file, so it builds the same model again with build.py.
"""

import json
import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    folder = Path(files[0]).parent
    if find_spec("rknnlite"):
        from rknnlite.api import RKNNLite

        rknn = RKNNLite()
        if rknn.load_rknn(files[0]):
            raise RuntimeError(f"cannot load {files[0]}")
    else:
        build = runpy.run_path(str(folder / "build.py"))["build"]
        rknn = build(json.loads((folder / "build.json").read_bytes()))
    if rknn.init_runtime():
        raise RuntimeError("cannot start RKNN's runtime")
    contract, answers = json.loads((folder / "deploy.json").read_bytes()), []
    for feed in feeds:
        values = [from_buffer(feed[port["name"]], port) for port in contract["inputs"]]
        results = zip(rknn.inference(values), contract["outputs"], strict=True)
        answers.append([in_device_layout(*result) for result in results])
    return answers


def from_buffer(array: NDArray[Any], port: dict[str, Any]) -> NDArray[Any]:
    """Unlike the C API, the Python API takes values, not quantized integers, and no padding."""
    shape = [port["model_shape"][axis] for axis in port["permutation"]]
    if port["channel_block"]:
        array = np.moveaxis(array, 1, 3).reshape(*shape[:3], -1)
    array = np.ascontiguousarray(array[tuple(map(slice, shape))])
    if port["scale"]:
        array = (array.astype(np.float32) - port["zero_point"]) * np.float32(port["scale"])
    return array


def in_device_layout(values: NDArray[Any], port: dict[str, Any]) -> NDArray[Any]:
    """The Python API returns each output with the model's order of axes."""
    return np.reshape(values, port["model_shape"]).transpose(port["permutation"]).copy()
