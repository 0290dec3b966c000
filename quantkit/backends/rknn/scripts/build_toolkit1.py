"""Build model.rknn from the model.tflite and build.json beside this file.

It needs rknn-toolkit 1.7.5, and runs in that toolkit's Python 3.6 too.
"""

import json
import sys
from pathlib import Path

from rknn.api import RKNN

HERE = Path(__file__).resolve().parent


def must(step: str, status: object) -> None:
    """The toolkit's failures are only a return value."""
    if status not in (0, None):
        sys.exit(f"rknn.{step} returned {status}")


rknn = RKNN()
must("config", rknn.config(**json.loads((HERE / "build.json").read_text())))
must("load_tflite", rknn.load_tflite(model=str(HERE / "model.tflite")))
must("build", rknn.build(do_quantization=False))  # The scales are in the file already.
must("export_rknn", rknn.export_rknn(str(HERE / "model.rknn")))
rknn.release()
