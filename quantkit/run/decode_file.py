"""decode.onnx: the float model that turns the chip's outputs into those of the user's model."""

from pathlib import Path

from quantkit.analysis.records.decode import Decode
from quantkit.errors import QuantkitError
from quantkit.run.folder import DECODE, DECODE_WEIGHTS
from quantkit.utils.hashing import files_digest
from quantkit.utils.paths import file_errors


@file_errors()
def verified_decode(folder: Path, decode: Decode) -> list[Path]:
    """Return the files of a run's decode. Raise an error if they are not those that it wrote."""
    files = [file for file in (folder / DECODE, folder / DECODE_WEIGHTS) if file.is_file()]
    if files_digest(files) != decode.sha256:
        fault = "was changed after the run" if files else "is missing"
        raise QuantkitError(
            f"{folder / DECODE} {fault}, and the model's outputs depend on it. Restore it, or "
            "calibrate again."
        )
    return files
