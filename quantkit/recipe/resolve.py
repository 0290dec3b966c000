"""Merge directly given options with a recipe file, and find the model."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantkit.errors import QuantkitError
from quantkit.recipe.folder_recipe import is_for_model, read_folder_recipe, set_aside
from quantkit.recipe.options import LIMIT_NAMES, Limits, Recipe
from quantkit.recipe.toml_file import PATHS
from quantkit.recipe.values import spelling
from quantkit.utils.paths import expand_home, real_path

if TYPE_CHECKING:
    from onnx import ModelProto

PRESET_OPTIONS = ("mean", "std", "color", "resize", "pad_value", "resize_short", "interpolation")
IMAGE_OPTIONS = ("preset", "white_level", *PRESET_OPTIONS)
# Each option on the left, if it is given directly, switches off the recipe's on the right.
OVERRIDES = {
    ("labels",): ("no_labels",),
    ("no_labels",): ("labels",),
    ("no_report",): LIMIT_NAMES,
    (*LIMIT_NAMES, "labels", "eval_dataset", "max_eval_samples"): ("no_report",),
    ("preset",): PRESET_OPTIONS,
    ("preprocess",): IMAGE_OPTIONS,
    IMAGE_OPTIONS: ("preprocess",),
    ("cache_size",): ("no_cache",),
    ("feedback",): ("max_samples", "max_eval_samples"),
    # These tensors were chosen for other limits.
    ("mixed_precision", "min_sqnr", "min_cosine", "max_drop"): ("promoted",),
}

log = logging.getLogger(__name__)


def resolve(
    options: Mapping[str, Any], source: Recipe | None, in_memory: "ModelProto | None" = None
) -> Recipe:
    """Apply `options` on top of `source`, which defaults to the current folder's recipe.

    `in_memory` is the model, if it is not a file.
    """
    direct = Recipe(**{key: value for key, value in options.items() if value is not None})
    paths = {key: expand_home(path) for key, path in direct.given().items() if key in PATHS}
    direct = direct.model_copy(update=paths)
    if source is None:
        source = read_folder_recipe()
        if not is_for_model(source, direct.model, in_memory):
            source = set_aside(source, direct, Recipe.model_fields, in_memory)
    base, given = source.given(), direct.given()
    contradicted = set(_contradicted(source, direct))
    for table in base.get("inputs", {}).values():
        # A function for one input is no contradiction: the flags may be for the other inputs.
        for key in ((contradicted - {"preprocess"}) | given.keys()) & table.keys():
            del table[key]
    if names := sorted(key.replace("_", "-") for key in contradicted & base.keys() - given.keys()):
        log.info("the given options switch off the recipe's %s", ", ".join(names))
    base = {key: value for key, value in base.items() if key not in contradicted}
    settings = base | given | Limits.merged(Recipe(**base), direct).given()
    return Recipe(**settings | {"model": settings.get("model") or _only_model()})


def _contradicted(source: Recipe, direct: Recipe) -> Iterator[str]:
    """Yield the options of `source` that would defeat or refuse an option of `direct`."""
    given = direct.given()
    switched_on = {key for key, value in given.items() if value is not False and value != {}}
    for flags, overridden in OVERRIDES.items():
        if switched_on.intersection(flags):
            yield from overridden
    if direct.task:
        if not (callable(direct.task) or ":" in direct.task):
            yield "lower_is_better"
        if spelling(direct.task) != "restoration":
            yield "output_range"
    if direct.holdout:
        yield "eval_dataset"
    if direct.resize != "center-crop" and "resize" in given:
        yield "resize_short"
    if direct.dataset and source.dataset and real_path(direct.dataset) != real_path(source.dataset):
        yield "statistics"  # They would take the place of the new samples.


def _only_model() -> Path:
    models = sorted(path for path in Path().iterdir() if path.suffix.lower() == ".onnx")
    if len(models) != 1:
        listing = ", ".join(map(str, models)) or "no .onnx file"
        raise QuantkitError(f"which model? This folder holds {listing}. Name one with --model.")
    return models[0]
