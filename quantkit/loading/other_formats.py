"""The formats that quantkit does not read, each with the lines that convert it.

Only the name is looked at. Some of these files are pickles, which can run code when opened.
"""

from pathlib import Path

from quantkit.errors import QuantkitError

SAVED_MODEL = "saved_model.pb"
WRITE_TFLITE = 'open("model.tflite", "wb").write(converter.convert())'


def refuse_other_formats(path: Path) -> None:
    suffix = path.suffix.lower()
    folder = path.parent if path.name == SAVED_MODEL else path
    if (folder / SAVED_MODEL).is_file():
        raise _refusal(
            f"{path}: is a TensorFlow SavedModel. Convert it, and give model.tflite:",
            "import tensorflow as tf",
            f"converter = tf.lite.TFLiteConverter.from_saved_model({str(folder)!r})",
            WRITE_TFLITE,
        )
    if suffix in (".keras", ".h5", ".hdf5") and path.exists():
        raise _refusal(
            f"{path}: is a Keras model. Convert it, and give model.tflite:",
            "import tensorflow as tf",
            f"model = tf.keras.models.load_model({str(path)!r}, compile=False)",
            "converter = tf.lite.TFLiteConverter.from_keras_model(model)",
            WRITE_TFLITE,
        )
    if suffix in (".pt", ".pth") and path.is_file():
        raise _refusal(
            f"{path}: is a PyTorch file, which quantkit does not open. From Python, "
            "`quantkit.calibrate(module, loader)` takes the module itself. For Ultralytics, run "
            "`yolo export format=onnx`. Or export it with your own class and shape:",
            "import torch",
            "module = YourModel()",
            f'module.load_state_dict(torch.load({str(path)!r}, "cpu", weights_only=True))',
            'torch.onnx.export(module.eval(), (torch.zeros(1, 3, 224, 224),), "model.onnx")',
        )


def _refusal(message: str, *program: str) -> QuantkitError:
    return QuantkitError("\n    ".join((message, *program)))
