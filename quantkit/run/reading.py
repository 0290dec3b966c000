"""Read a run's recipe and report, and refuse a run whose files have changed.

That is all the gate needs, so this module imports no model code.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeVar

from quantkit.errors import QuantkitError
from quantkit.files.paths import check_path
from quantkit.files.structured import Record
from quantkit.recipe import MODEL_NAME, Recipe
from quantkit.recipe.files import read_recipe
from quantkit.run import folder as names
from quantkit.run.folder import (
    DIGESTS,
    ENCODINGS,
    QUANTIZED_MODEL,
    RECIPE,
    REPORT,
    DigestsFile,
    changed_files,
    is_pipeline,
    model_digest,
    settings_digest,
    verified_decode,
)
from quantkit.run.records.common import Decode, NodeState, RunFile
from quantkit.run.records.pipeline import PipelineFile
from quantkit.run.records.report import Report
from quantkit.run.upgrade import upgraded

StoredRecord = TypeVar("StoredRecord", bound=Record)
# A user may delete these, to save space or to share no samples. No result changes without them.
DISPENSABLE = {names.REPORT_PAGE, names.INPUTS, names.FLOAT_MODEL, names.FLOAT_WEIGHTS}
DISPENSABLE |= {names.FIX}


class EncodingsHeader(RunFile):
    """The start of encodings.json, which marks a folder as a run."""

    format: Literal["quantkit.encodings"]
    model_sha256: str  # the digest of model.quant.onnx
    has_digests: bool  # so that a deleted digests.json is noticed
    decode: Decode | None
    floats_on_chip: list[NodeState]  # outside the decode, if the chip cannot run float


def read_recipe_and_report(folder: Path) -> tuple[Recipe, Report | None]:
    """Every reader of a run starts here."""
    if models := model_folders(folder):
        return _read_pipeline(folder, models.values())
    for name in (ENCODINGS, QUANTIZED_MODEL, RECIPE):
        check_path(folder / name)
        if not (folder / name).is_file():
            raise QuantkitError(
                f"{folder} is not a run folder: it has no {name}. Give the --out of a run."
            )
    recipe = read_recipe(folder / RECIPE)
    header = read_record(folder / ENCODINGS, EncodingsHeader)
    report = read_record(folder / REPORT, Report) if (folder / REPORT).exists() else None
    if header.has_digests or (folder / DIGESTS).exists():
        _check_files(folder)
    else:
        _check_models(folder, header, report)
    return recipe, report


def model_folders(folder: Path) -> dict[str, Path]:
    """Return the run of each of a pipeline's models. The run of one model has none."""
    check_path(folder / names.PIPELINE)
    if not is_pipeline(folder):
        return {}
    models = read_record(folder / names.PIPELINE, PipelineFile).models
    if not (models and all(map(MODEL_NAME.fullmatch, models))):
        raise changed_run(folder / names.PIPELINE)
    return {name: folder / name for name in models}


def check_one_model(folder: Path) -> None:
    if models := model_folders(folder):
        first = next(iter(models.values()))
        raise QuantkitError(f"{folder} is a pipeline. Give one of its models, such as {first}.")


def _read_pipeline(folder: Path, models: Iterable[Path]) -> tuple[Recipe, Report | None]:
    """Its digests cover those of its models."""
    _check_files(folder)
    for model in models:
        _check_files(model)
    report = read_record(folder / REPORT, Report) if (folder / REPORT).exists() else None
    return read_recipe(folder / RECIPE), report


def check_own_files(folder: Path, files: Iterable[str]) -> None:
    """Refuse any of these files that the folder has, but its run did not write."""
    if not (folder / DIGESTS).exists():
        return
    listed = read_record(folder / DIGESTS, DigestsFile).files
    for name in files:
        if name not in listed and (folder / name).exists():
            raise QuantkitError(f"{folder / name} is not of this run. Move it out of the folder.")


def changed_run(file: Path, fault: str = "was changed after the run") -> QuantkitError:
    return QuantkitError(
        f"{file} {fault}, so the run cannot be trusted. Restore the file, or calibrate again."
    )


def read_record(
    path: Path, record_type: type[StoredRecord], fix: str = "Calibrate again."
) -> StoredRecord:
    """Read a JSON file of the record's version, or of an older one."""
    newest = record_type.model_fields["version"].default
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > newest:
            raise QuantkitError(f"{path} was written by a newer quantkit. Upgrade to read it.")
        if 1 <= document["version"] < newest:
            document = upgraded(document, path)
        return record_type.model_validate(document)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise QuantkitError(f"{path} is damaged. {fix}") from error


def _check_files(folder: Path) -> None:
    if not (folder / DIGESTS).is_file():
        raise changed_run(folder / DIGESTS, "is missing")
    digests = read_record(folder / DIGESTS, DigestsFile)
    if not (folder / RECIPE).is_file():
        raise changed_run(folder / RECIPE, "is missing")
    for name in changed_files(folder, digests.files):
        if name not in names.RECIPES:
            raise changed_run(folder / name)
    if settings_digest(folder / RECIPE) != digests.settings:
        raise changed_run(folder / RECIPE)
    for name in sorted(digests.files.keys() - DISPENSABLE):
        if not (folder / name).is_file():
            raise changed_run(folder / name, "is missing")
    check_own_files(folder, sorted(names.RUN_FILES))


def _check_models(folder: Path, header: EncodingsHeader, report: Report | None) -> None:
    """Without digests.json, only the digests of the quantized model and the decode are known."""
    if model_digest(folder) != header.model_sha256:
        raise changed_run(folder / QUANTIZED_MODEL)
    if report and report.model_sha256 != header.model_sha256:
        raise changed_run(folder / REPORT, "is of another model")
    if header.decode:
        verified_decode(folder, header.decode)
