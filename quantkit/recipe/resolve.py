"""Merge directly given options with a recipe file, and find the model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.recipe.options import Limits, Recipe
from quantkit.recipe.toml_file import find_recipe, read_recipe
from quantkit.utils.paths import real_path

log = logging.getLogger(__name__)


def resolve(options: Mapping[str, Any], source: Recipe | None) -> Recipe:
    """Apply `options` on top of `source`, which defaults to the current folder's recipe."""
    direct = Recipe(**{key: value for key, value in options.items() if value is not None})
    source = source or _current_folder_recipe(direct.model)
    base, given = source.given(), direct.given()
    for table in base.get("inputs", {}).values():
        for key in given.keys() & table.keys():
            del table[key]
    if given.keys() & {"mixed_precision", "min_sqnr", "min_cosine", "max_drop"}:
        base.pop("promoted", None)  # These tensors were chosen for other limits.
    settings = base | given | Limits.merged(source, direct).given()
    return Recipe(**settings | {"model": settings.get("model") or _only_model()})


def _current_folder_recipe(model: Path | None) -> Recipe:
    """Return the current folder's recipe; an empty one if it is missing or for another model."""
    if (path := find_recipe(Path())) is None:
        return Recipe()
    recipe = read_recipe(path)
    if model and recipe.model and real_path(model) != real_path(recipe.model):
        log.warning("%s is ignored: it is for %s, not %s.", path, recipe.model, model)
        return Recipe()
    return recipe


def _only_model() -> Path:
    models = sorted(path for path in Path().iterdir() if path.suffix.lower() == ".onnx")
    if len(models) != 1:
        listing = ", ".join(map(str, models)) or "no .onnx file"
        raise QuantkitError(f"which model? This folder holds {listing}. Name one with --model.")
    return models[0]
