"""Run the exported model on the golden inputs, and show how far it is from the expected outputs.

    python example.py [DUMPS]

With a folder DUMPS, the outputs are also saved there, for `quantkit compare RUN DUMPS`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    """Each backend's own example replaces this function."""
    raise NotImplementedError


def read_golden(port: dict[str, Any], sample: str) -> NDArray[Any]:
    file = Path(__file__).parent / "golden" / sample / Path(port["golden_file"]).name
    return np.fromfile(file, port["type"]).reshape(port["shape"])


def dequantize(array: NDArray[Any], port: dict[str, Any]) -> NDArray[Any]:
    values = array.reshape(port["shape"]).astype(np.float32)
    if port["scale"] is not None and array.dtype.kind != "f":
        values = (values - port["zero_point"]) * port["scale"]
    return values


def main() -> None:
    here = Path(__file__).resolve().parent
    contract = json.loads((here / "deploy.json").read_bytes())
    # The first sample is in golden/ itself, and the others are in golden/1/, golden/2/ and so on.
    samples = ["", *map(str, range(1, contract["golden_count"]))]
    results = run(
        [str(here / name) for name in contract["files"]],
        [
            {port["name"]: read_golden(port, each) for port in contract["inputs"]}
            for each in samples
        ],
        [port["name"] for port in contract["outputs"]],
    )
    for index, port in enumerate(contract["outputs"]):
        expected = np.stack([dequantize(read_golden(port, each), port) for each in samples])
        actual = np.stack([dequantize(outputs[index], port) for outputs in results])
        largest, error = np.abs(expected).max(initial=0), np.abs(actual - expected).max(initial=0)
        print(f"{port['name']!a}: values up to {largest:.4g}, largest difference {error:.4g}")
    if len(sys.argv) > 1:
        for index, outputs in enumerate(results):
            folder = Path(sys.argv[1], samples[index])
            folder.mkdir(parents=True, exist_ok=True)
            for number, array in enumerate(outputs):
                array.tofile(folder / f"output_{number}.bin")


if __name__ == "__main__":
    main()
