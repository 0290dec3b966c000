"""A run folder as one object."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quantkit.analysis.records import Record
from quantkit.errors import QuantkitError
from quantkit.exports import folder as names
from quantkit.exports.encodings import EncodingsFile
from quantkit.recipe import Recipe
from quantkit.recipe.files import read_recipe
from quantkit.report.notebook import Report
from quantkit.report.terminal import as_text, run_view

Stored = TypeVar("Stored", bound=Record)


@dataclass(frozen=True, repr=False)
class Run:
    """What `calibrate` made. `report` is None after `no_report`."""

    folder: Path
    recipe: Recipe
    encodings: EncodingsFile
    report: Report | None

    @property
    def model_path(self) -> Path:
        """The quantized model."""
        return self.folder / names.QUANTIZED_MODEL

    def __repr__(self) -> str:
        return as_text(run_view(self.report, self.folder))

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_() if self.report else None


def read_run(folder: Path) -> Run:
    for name in (names.ENCODINGS, names.QUANTIZED_MODEL, names.RECIPE):
        if not (folder / name).is_file():
            raise QuantkitError(
                f"{folder} is not a run folder: it has no {name}. Give the --out of a run."
            )
    report = folder / names.REPORT
    return Run(
        folder,
        read_recipe(folder / names.RECIPE),
        _read_record(folder / names.ENCODINGS, EncodingsFile),
        _read_record(report, Report) if report.exists() else None,
    )


def _read_record(path: Path, kind: type[Stored]) -> Stored:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > kind.model_fields["version"].default:
            raise QuantkitError(f"{path} was written by a newer quantkit. Upgrade to read it.")
        return kind.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise QuantkitError(f"{path} is damaged. Calibrate again.") from error
