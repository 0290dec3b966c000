"""The files of a run folder, which never replaces anything but an earlier run."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.graph.external_data import SUFFIX
from quantkit.utils.atomic_folder import Pieces, clear_leftovers_in, replacing, write_files
from quantkit.utils.hashing import files_digest

QUANTIZED_MODEL = "model.quant.onnx"
FLOAT_MODEL = "model.float.onnx"
ENCODINGS = "encodings.json"
REPORT = "report.json"
REPORT_PAGE = "report.html"
RECIPE = "recipe.toml"
SAMPLES = "samples.json"
EXPORT = "export.json"
BUILT_LATER = "model.rknn"  # by the script of an export
QUANTIZED_WEIGHTS, FLOAT_WEIGHTS = QUANTIZED_MODEL + SUFFIX, FLOAT_MODEL + SUFFIX
RUN_FILES = {QUANTIZED_MODEL, FLOAT_MODEL, ENCODINGS, REPORT, REPORT_PAGE, RECIPE, SAMPLES}
FLOAT_PARAM, FLOAT_BIN = "model.float.param", "model.float.bin"
RUN_FILES |= {QUANTIZED_WEIGHTS, FLOAT_WEIGHTS, FLOAT_PARAM, FLOAT_BIN}
DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}


def check_destination(folder: Path, sources: Iterable[Path] = ()) -> None:
    """`sources` are the user's files, which must not go down with an earlier run."""
    fix = "Give --out a new folder, an empty one, or an earlier run."
    home = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not home.is_dir():
        raise QuantkitError(f"--out {folder}: {home} is a file. {fix}")
    if not folder.exists():
        return
    clear_leftovers_in(folder)
    names = {path.name for path in folder.iterdir()} - DESKTOP_LITTER
    if is_run(folder):
        names = {name for name in names - RUN_FILES if not _is_export(folder / name)}
    if others := sorted(names):
        listed = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
        raise QuantkitError(f"--out {folder} holds other files ({listed}). {fix}")
    for source in (*sources, Path.cwd()):
        if source.resolve().is_relative_to(folder.resolve()):
            raise QuantkitError(f"--out {folder} would be replaced, with {source} in it. {fix}")


def check_export_destination(folder: Path) -> None:
    if folder.exists() and not (
        folder.is_dir() and (_is_export(folder) or not any(folder.iterdir()))
    ):
        raise QuantkitError(
            f"{folder} holds other files. Give --out a new or empty folder, or an earlier export."
        )
    if Path.cwd().is_relative_to(folder.resolve()):
        raise QuantkitError(
            f"{folder} is the current folder, and would be replaced. Leave it first."
        )


def _is_export(folder: Path) -> bool:
    """Whether it holds an export, and nothing else."""
    try:
        own = {EXPORT, BUILT_LATER, *json.loads((folder / EXPORT).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return {path.name for path in folder.iterdir()} <= own | DESKTOP_LITTER


def is_run(folder: Path) -> bool:
    marker = folder / ENCODINGS
    return marker.is_file() and b'"quantkit.encodings"' in marker.read_bytes()


def write_folder(folder: Path, files: Mapping[str, Pieces]) -> None:
    with replacing(folder) as new:
        write_files(new, files)
        check_destination(folder)  # Calibration took a while.


def model_digest(folder: Path) -> str:
    """The SHA-256 of the quantized model's file, followed by its side file if it has one."""
    return files_digest(filter(Path.exists, (folder / QUANTIZED_MODEL, folder / QUANTIZED_WEIGHTS)))
