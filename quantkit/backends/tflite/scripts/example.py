"""Needs `pip install ai-edge-litert`. It runs model.tflite on the CPU, not the NPU's own file."""

from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    interpreter = Interpreter(str(Path(files[0]).with_name("model.tflite")))
    interpreter.allocate_tensors()
    indices = {port["name"]: port["index"] for port in interpreter.get_output_details()}
    results = []
    for feed in feeds:
        for port in interpreter.get_input_details():
            interpreter.set_tensor(port["index"], feed[port["name"]])
        interpreter.invoke()
        results.append([interpreter.get_tensor(indices[name]) for name in outputs])
    return results
