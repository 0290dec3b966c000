"""`quantkit gate`: check a stored run against limits. It opens no model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.gating.verdict import Verdict, decide
from quantkit.recipe import Limits, Recipe
from quantkit.recipe.resolve import current_folder_recipe
from quantkit.run.stored import read_run


def gate(
    folder: Path,
    baseline: Path | None,
    recipe: Recipe | None,
    limits: Mapping[str, Any],
    allow_calibration_samples: bool,
) -> Verdict:
    """Check a run. `limits` override those of `recipe`, which override the run's own."""
    if unknown := sorted(limits.keys() - Limits.model_fields):
        raise QuantkitError(f"unknown limit {unknown[0]!r}. Give {', '.join(Limits.model_fields)}.")
    run, baseline_run = read_run(folder), read_run(baseline) if baseline else None
    given = Recipe(**{key: value for key, value in limits.items() if value is not None})
    merged = Limits.merged(run.recipe, recipe or current_folder_recipe(run.recipe.model), given)
    return decide(run, merged, baseline_run, allow_calibration_samples)
