"""Run a model file as its user will: in a default onnxruntime session, with every optimization."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from quantkit.errors import QuantkitError
from quantkit.utils.arrays import Feed, numeric


def run_with_defaults(path: Path, feeds: Sequence[Feed]) -> list[Feed]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        results = [session.run(None, feed) for feed in feeds]
    except Exception as error:  # onnxruntime's errors share no other base class.
        raise QuantkitError(" ".join(str(error).split()).rstrip(".")) from error
    names = [value.name for value in session.get_outputs()]
    return [numeric(dict(zip(names, arrays, strict=True))) for arrays in results]
