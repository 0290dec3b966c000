"""`quantkit gate`: check a stored run against limits. It opens no model.

`gate` is public. It is here, and not in `api.py`, so that CI does not wait for onnx to be imported.
"""

import logging
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError, located
from quantkit.files.paths import FilePath, real_path
from quantkit.recipe import PER_MODEL, Limits, Recipe
from quantkit.recipe.files import as_recipe, read_folder_recipe, set_aside
from quantkit.report.baseline import about_baseline, check_baseline
from quantkit.report.decision import is_source, run_decision, with_decision
from quantkit.report.gate import (
    Verdict,
    about_drop,
    about_samples,
    check_limits,
    verdict_of,
    why_unjudged,
)
from quantkit.run.exports import StoredExport, export_at, exports_in
from quantkit.run.folder import HasFolder, folder_of
from quantkit.run.reading import model_folders, read_recipe_and_report
from quantkit.run.records.common import Check, Decided
from quantkit.run.records.report import Report

log = logging.getLogger(__name__)


def gate(
    run: HasFolder | FilePath,
    *,
    baseline: HasFolder | FilePath | None = None,
    recipe: FilePath | Recipe | None = None,
    export: FilePath | None = None,
    **limits: Any,
) -> Verdict:
    """Check a run as it is stored on disk. The verdict is true if the run meets every limit.

    `limits` override those of `recipe` (by default the current folder's), which override the run's
    own limits. `export` is the export's folder, if it is not in the run. A run that was not
    measured raises `QuantkitError`.
    """
    folder, recipe = folder_of(run), as_recipe(recipe)
    if unknown := sorted(limits.keys() - Limits.model_fields):
        raise QuantkitError(f"unknown limit {unknown[0]!r}. Give {', '.join(Limits.model_fields)}.")
    given = Recipe(**{key: value for key, value in limits.items() if value is not None})
    own, report = _read(folder)
    recipe = recipe or _current_folder_recipe(own, report, given)
    merged = Limits.merged(own, recipe, given)
    old = None if baseline is None else _read_baseline(folder_of(baseline), merged)
    of_models = _checks_of_models(folder, recipe, given, export)
    exports = [] if report.pipeline else _exports(folder, report, merged, export)
    with located(folder):
        if not (merged.has_limit or old or of_models):
            raise QuantkitError(
                "no limit was given. Give one, such as --min-sqnr 20, or a --baseline."
            )
        of_whole = merged.model_copy(update=dict.fromkeys(PER_MODEL if report.pipeline else ()))
        checks = [*check_limits(report, of_whole, exports), *of_models]
        if old:
            checks += check_baseline(report, old)
        verdict = verdict_of(run_decision(folder, own, report, [recipe.model]), checks, merged)
        if cause := why_unjudged(verdict):
            raise QuantkitError(cause)
    warnings = [*about_samples(report), *about_drop(report, merged)]
    if old:
        warnings += about_baseline(report, old)
    for warning in warnings:
        log.warning("%s", warning)
    return verdict.model_copy(update={"warnings": warnings})


def _read(folder: Path) -> tuple[Recipe, Report]:
    recipe, report = read_recipe_and_report(folder)
    if report is None:
        decided = run_decision(folder, recipe, None)
        missing = " ".join(f"{reason.text} {reason.fix}" for reason in decided.reasons)
        raise QuantkitError(f"{folder}: {decided.decision}. {missing}")
    return recipe, report


def _checks_of_models(
    folder: Path, recipe: Recipe, given: Limits, export: FilePath | None
) -> list[Check]:
    """Check each model of a pipeline against its own limits, and against those of a chip."""

    def of_chip(limits: Limits) -> Limits:
        return Limits(**{key: value for key, value in limits.given().items() if key in PER_MODEL})

    checks: list[Check] = []
    for name, path in model_folders(folder).items():
        stored, report = _read(path)
        table = Recipe(**recipe.models.get(name, {}))
        own = Limits.merged(stored, of_chip(recipe), table, of_chip(given))
        exports = _exports(path, report, own, export and Path(export, name))
        with located(path):
            checks += (each.of_model(name) for each in check_limits(report, own, exports))
    return checks


def _exports(
    folder: Path, report: Report, limits: Limits, given: FilePath | None
) -> list[StoredExport]:
    if given is not None:
        return [export_at(Path(given), report.model_sha256, report.target)]
    if limits.max_sram is None and limits.max_cpu_operators is None:
        return []
    return exports_in(folder, report.model_sha256, report.target)


def _read_baseline(folder: Path, limits: Limits) -> Report:
    """A baseline may be any run, such as one of an earlier float model, with honest figures."""
    _, report = _read(folder)
    reasons = with_decision(report).reasons
    leaks = [reason for reason in reasons if reason.kind == "calibration-samples"]
    if cause := why_unjudged(verdict_of(Decided(reasons=leaks), [], limits)):
        raise QuantkitError(f"{folder}: {cause}")
    return report


def _current_folder_recipe(own: Recipe, report: Report, given: Recipe) -> Recipe:
    """Return the current folder's recipe; an empty one if it is missing or for another model.

    The model is known by its file name or its content. Its path would change if the run is moved.
    """
    recipe = read_folder_recipe()
    if bool(recipe.model) if report.pipeline else bool(recipe.pipeline):
        return Recipe()
    if not recipe.model:
        return recipe
    own_names = {report.model, own.model and own.model.name}
    has_same_name = recipe.model.name in own_names or real_path(recipe.model).name in own_names
    if has_same_name or is_source(report, recipe.model):
        return recipe
    job = {"model": real_path(own.model or Path(report.model)), "dataset": own.dataset}
    return set_aside(recipe, given.model_copy(update=job), Limits.model_fields)
