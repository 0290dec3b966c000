"""Needs `pip install onnxruntime-qnn`. Runs on a Snapdragon's NPU, or on an x86-64 Linux host."""

import json
import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at the import.
    import onnxruntime
    import onnxruntime_qnn as qnn

    model, provider_options = files
    onnxruntime.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == qnn.get_ep_name()]
    settings = json.loads(Path(provider_options).read_bytes())
    options = onnxruntime.SessionOptions()
    # It would quantize the weights of each layer that the run left in float.
    disabled = "WeightBiasQuantization"
    options.add_session_config_entry("optimization.disable_specified_optimizers", disabled)
    options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), **settings})
    session = onnxruntime.InferenceSession(model, options)
    return [session.run(outputs, feed) for feed in feeds]
