"""Build model.rknn from the model.onnx and build.json beside this file. Needs rknn-toolkit2.

With `--check inputs.npz`, it also runs the simulator, and writes what quantkit compares.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from rknn.api import RKNN

HERE = Path(__file__).resolve().parent


def must(step: str, status: int | None) -> None:
    """Many of the toolkit's failures are only a return value."""
    if status not in (0, None):
        sys.exit(f"rknn.{step} returned {status}")


def check(rknn: Any, file: str) -> None:
    table = rknn.rknn_base.quantizer.quant_tab
    scales = {
        name: list(map(float, row["scale"])) for name, row in table.items() if len(row["scale"])
    }
    Path("scales.json").write_text(json.dumps(scales))
    must("init_runtime", rknn.init_runtime())
    samples = zip(*np.load(file).values(), strict=True)
    results = [rknn.inference(list(s), data_format=["nchw"] * len(s)) for s in samples]
    np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))


def main() -> None:
    checks = sys.argv[1:2] == ["--check"]
    rknn = RKNN(verbose=checks)
    must("config", rknn.config(**json.loads((HERE / "build.json").read_text())))
    must("load_onnx", rknn.load_onnx(str(HERE / "model.onnx")))
    must("build", rknn.build(do_quantization=False))  # The scales are in the file already.
    must("export_rknn", rknn.export_rknn(str(HERE / "model.rknn")))
    if checks:
        check(rknn, sys.argv[2])


if __name__ == "__main__":
    main()
