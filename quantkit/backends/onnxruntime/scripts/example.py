"""Needs `pip install onnxruntime`. Runs on the CPU."""

import os
from typing import Any

from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at the import.
    import onnxruntime

    session = onnxruntime.InferenceSession(files[0], providers=["CPUExecutionProvider"])
    return [session.run(outputs, feed) for feed in feeds]
