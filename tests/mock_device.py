"""A backend whose device has int8 NHWC ports in reverse order, and takes pixels."""

from pathlib import Path

from quantkit.backends.backend import Backend, DeviceModel, Exported, save_model
from quantkit.quant.encoding import Encoding

EXAMPLE = '''"""This needs onnxruntime."""

import numpy as np
import onnxruntime


def run(files, feeds, outputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(files[0], options)
    images = [feed["pixels"].transpose(0, 3, 1, 2).astype(np.float32) / 255 for feed in feeds]
    return [[y.transpose(0, 2, 3, 1) for y in session.run(outputs, {"x": x})] for x in images]
'''


def export(model, reference, workspace):
    save_model(model.quantized, workspace.folder / "model.onnx")
    Path("mock_example.py").write_text(EXAMPLE)
    nhwc, outputs = {"permutation": (0, 2, 3, 1)}, []
    for name in reversed(model.network.outputs):
        own = model.encodings.tensors[name]
        signed = Encoding(own.scale, own.zero_point - 128 * (own.dtype == "uint8"), "int8")
        outputs.append(model.port(name, encoding=signed, **nhwc))
    inputs = [model.port("x", "pixels", dtype="uint8", takes_pixels=True, **nhwc)]
    estimates = {"estimates": {"npu_cycles": 2**33}, "estimated_by": "the mock"}
    return Exported(
        DeviceModel(["model.onnx"], inputs, outputs, Path("mock_example.py"), **estimates)
    )


def use(monkeypatch):
    """Make this the backend of the format `rknn`."""
    monkeypatch.setattr("quantkit.backends.rknn.BACKEND", Backend(export))
