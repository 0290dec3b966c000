"""Needs `pip install --no-deps openvino numpy`. Runs on the CPU."""

import sys
from typing import Any

from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    # Importing openvino sends a report to Intel if this package can be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    model = openvino.Core().compile_model(files[0], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [list(model(list(feed.values())).to_tuple()) for feed in feeds]
