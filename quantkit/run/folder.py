"""The files of a run folder: their names, and the digests by which a later edit is noticed."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from quantkit.errors import QuantkitError
from quantkit.files.paths import FilePath, file_errors, files_digest
from quantkit.files.structured import read_toml
from quantkit.run.records.common import Decode, RunFile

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
PIPELINE = "pipeline.json"
QUANTIZED_WEIGHTS, FLOAT_WEIGHTS = "model.quant.onnx.data", "model.float.onnx.data"
DECODE_WEIGHTS = "decode.onnx.data"
SOURCE_COPY = "model.float."  # how the name of a copy of the user's own model begins
# A reader takes a file of one of these names for the run's own, so it must be in digests.json.
RUN_FILES = {QUANTIZED_MODEL, FLOAT_MODEL, ENCODINGS, REPORT, REPORT_PAGE, RECIPE, SAMPLES}
RUN_FILES |= {QUANTIZED_WEIGHTS, FLOAT_WEIGHTS}
# These are there to be edited, and given to a next run.
RECIPES = (RECIPE, FIX)
# Git may change the line ends of these files.
TEXT_SUFFIXES = {".json", ".toml", ".html", ".param", ".table", ".xml", ".encodings"}
TEXT_SUFFIXES |= {".py", ".h", ".c", ".cc", ".log", ".txt", ".csv"}


class DigestsFile(RunFile):
    """The contents of digests.json."""

    files: dict[str, str]
    settings: str  # of recipe.toml, without what a user may edit in it


def files_in(folder: Path) -> list[str]:
    """Return the relative path of each file in the folder and below it."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


@file_errors()
def is_run(folder: Path) -> bool:
    marker = folder / ENCODINGS
    return marker.is_file() and b'"quantkit.encodings"' in marker.read_bytes()


@file_errors()
def is_pipeline(folder: Path) -> bool:
    marker = folder / PIPELINE
    return marker.is_file() and b'"quantkit.pipeline"' in marker.read_bytes()


@file_errors()
def model_digest(folder: Path) -> str:
    """Return the SHA-256 of the quantized model's file, followed by its external data, if any."""
    return files_digest(filter(Path.exists, (folder / QUANTIZED_MODEL, folder / QUANTIZED_WEIGHTS)))


@file_errors()
def file_digest(path: Path) -> str:
    """Return the file's SHA-256. That of a text is the same with Windows' line ends."""
    if path.suffix in TEXT_SUFFIXES:
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return files_digest([path])


def joint_digest(digests: Iterable[str]) -> str:
    """Return the digest that stands for all models of a pipeline."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def file_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in sorted(names)}


def changed_files(folder: Path, digests: Mapping[str, str]) -> list[str]:
    """Return the listed files that are in the folder, and have other content."""
    present = (name for name in digests if (folder / name).is_file())
    return [name for name in present if file_digest(folder / name) != digests[name]]


def settings_digest(recipe: Path) -> str:
    """Return the digest of a recipe's settings. `promoted` is there to be edited for a next run."""
    settings = {key: value for key, value in read_toml(recipe).items() if key != "promoted"}
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()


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


@runtime_checkable
class HasFolder(Protocol):
    """A `Run`, whose own module is slow to import."""

    @property
    def folder(self) -> Path: ...


def folder_of(run: HasFolder | FilePath) -> Path:
    return run.folder if isinstance(run, HasFolder) else Path(run)
