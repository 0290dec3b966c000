"""The file names of a run folder."""

from pathlib import Path

from quantkit.utils.hashing import files_digest
from quantkit.utils.paths import file_errors

QUANTIZED_MODEL = "model.quant.onnx"
FLOAT_MODEL = "model.float.onnx"
DECODE = "decode.onnx"
ENCODINGS = "encodings.json"
REPORT = "report.json"
REPORT_PAGE = "report.html"
RECIPE = "recipe.toml"
FIX = "fix.toml"  # the recipe, with the best measured fix
SAMPLES = "samples.json"
INPUTS = "inputs.npz"
DIGESTS = "digests.json"
EXPORT = "export.json"
RKNN_MODEL = "model.rknn"  # an export's build.py may write this later
QUANTIZED_WEIGHTS, FLOAT_WEIGHTS = "model.quant.onnx.data", "model.float.onnx.data"
DECODE_WEIGHTS = "decode.onnx.data"
FLOAT_PARAM, FLOAT_BIN = "model.float.param", "model.float.bin"
# A reader takes a file of one of these names for the run's own, so it must be in digests.json.
RUN_FILES = {QUANTIZED_MODEL, FLOAT_MODEL, ENCODINGS, REPORT, REPORT_PAGE, RECIPE, SAMPLES}
RUN_FILES |= {QUANTIZED_WEIGHTS, FLOAT_WEIGHTS, FLOAT_PARAM, FLOAT_BIN}
# These are there to be edited, and given to a next run.
RECIPES = (RECIPE, FIX)


def files_in(folder: Path) -> list[str]:
    """Return the relative path of each file in the folder and below it."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


@file_errors()
def is_run(folder: Path) -> bool:
    marker = folder / ENCODINGS
    return marker.is_file() and b'"quantkit.encodings"' in marker.read_bytes()


@file_errors()
def model_digest(folder: Path) -> str:
    """Return the SHA-256 of the quantized model's file, followed by its external data, if any."""
    return files_digest(filter(Path.exists, (folder / QUANTIZED_MODEL, folder / QUANTIZED_WEIGHTS)))
