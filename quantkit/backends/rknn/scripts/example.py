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
    # Unlike the C API, the Python API takes and returns values, not quantized integers.
    for port in json.loads((folder / "deploy.json").read_bytes())["inputs"]:
        if port["scale"]:
            for feed in feeds:
                integers = feed[port["name"]].astype(np.float32)
                feed[port["name"]] = (integers - port["zero_point"]) * np.float32(port["scale"])
    return [[np.array(each) for each in rknn.inference(list(feed.values()))] for feed in feeds]
