"""Read a run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quantkit.analysis.records.report import Report
from quantkit.errors import QuantkitError
from quantkit.recipe import Recipe
from quantkit.recipe.toml_file import read_recipe
from quantkit.run.encodings_file import EncodingsFile
from quantkit.run.folder import DECODE, ENCODINGS, QUANTIZED_MODEL, RECIPE, REPORT, SAMPLES
from quantkit.run.samples_file import SamplesFile
from quantkit.utils.paths import check_path
from quantkit.utils.records import STORED, Record

StoredRecord = TypeVar("StoredRecord", bound=Record)


@dataclass(frozen=True, repr=False)
class StoredRun:
    """The contents of a run folder, without its models."""

    folder: Path
    recipe: Recipe
    encodings: EncodingsFile
    report: Report | None

    @property
    def model_path(self) -> Path:
        """The path of the quantized model."""
        return self.folder / QUANTIZED_MODEL

    @property
    def decode_path(self) -> Path | None:
        """The path of the float model that runs after the quantized one, if the run has one."""
        return self.folder / DECODE if self.encodings.decode else None


def read_run(folder: Path) -> StoredRun:
    for name in (ENCODINGS, QUANTIZED_MODEL, RECIPE):
        check_path(folder / name)
        if not (folder / name).is_file():
            raise QuantkitError(
                f"{folder} is not a run folder: it has no {name}. Give the --out of a run."
            )
    return StoredRun(
        folder,
        read_recipe(folder / RECIPE),
        _read_record(folder / ENCODINGS, EncodingsFile),
        _read_record(folder / REPORT, Report) if (folder / REPORT).exists() else None,
    )


def read_samples_file(folder: Path) -> SamplesFile | None:
    """Read samples.json. Return None for a run of version 0.1.0, which does not have it."""
    return _read_record(folder / SAMPLES, SamplesFile) if (folder / SAMPLES).exists() else None


def _read_record(path: Path, record_type: type[StoredRecord]) -> StoredRecord:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > record_type.model_fields["version"].default:
            raise QuantkitError(f"{path} was written by a newer quantkit. Upgrade to read it.")
        return record_type.model_validate(content, context=STORED)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise QuantkitError(f"{path} is damaged. Calibrate again.") from error
