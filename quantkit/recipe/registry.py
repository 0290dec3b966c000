"""Every observer, algorithm, task and backend, under the name that users type.

To add one, write its file or folder, and add one line here. Flags, help texts and error messages
take their choices from these tables. Like a package's entry points, an entry is the path of an
object, which is imported only when it is used.
"""

from pkgutil import resolve_name
from typing import Any

# Each observer maps a `Distribution` and a `QuantSpec` to a range. The default observer,
# `auto`, is not listed, because it also needs the graph. See `observers/choose.py`.
OBSERVERS = {
    "minmax": "observers.methods.minmax:minmax",
    "percentile": "observers.methods.percentile:percentile",
    "mse": "observers.methods.mse:mse",
    "entropy": "observers.methods.entropy:entropy",
}

# Each step is a function that proposes candidates to a `Selection`. They run in this order.
# `refit` is the released name of layer reconstruction.
STEPS = {
    "equalize": "algorithms.equalization.step:try_equalization",
    "ranges": "algorithms.fisher_ranges:try_fisher_ranges",
    "refit": "algorithms.reconstruction.step:try_reconstruction",
}

# Each task is a subclass of `Task`.
TASKS = {
    "classification": "tasks.classification:Classification",
    "yolov5": "tasks.detection.yolov5:YoloV5",
    "yolov8": "tasks.detection.yolov8:YoloV8",
    "nanodet": "tasks.detection.nanodet:NanoDet",
    "segmentation": "tasks.segmentation:Segmentation",
    "embedding": "tasks.embedding:Embedding",
}

# Each entry is a `Backend`. Its name is the `--format` of `quantkit export`.
BACKENDS = {
    "rknn": "backends.rknn:BACKEND",
    "ncnn": "backends.ncnn:BACKEND",
    "paddle-lite": "backends.paddle:BACKEND",
}


def resolve_entry(entry: str) -> Any:
    """Import and return the object that a registry entry names."""
    return resolve_name(f"quantkit.{entry}")
