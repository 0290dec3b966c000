"""Derive the recipe of each model from that of its pipeline."""

from quantkit.errors import QuantkitError, located
from quantkit.formatting import hyphenated
from quantkit.recipe import LIMIT_NAMES, PER_MODEL, Preprocessing, Recipe

# The program feeds its models itself.
OF_FEEDING = (*Preprocessing.model_fields, "inputs", "feedback", "skip_bad_samples", "statistics")
OF_ONE_MODEL = (
    "input_shape", "outputs", "keep_float", "tensors", "promoted", "names", "anchors",
    "output_range",
)  # fmt: skip
OF_THE_PROGRAM = (
    "pipeline", "models", "dataset", "eval_dataset", "holdout", "max_eval_samples", "out", "task",
    "metric", "lower_is_better", "labels", "no_labels", "max_drop",
)  # fmt: skip
# These hold for all models, and none can have its own.
OF_ALL_MODELS = ("target", "no_report", "scheduler")
# A table's own counts calls. Other limits are checked on all models together.
NOT_INHERITED = ("max_samples", *(name for name in LIMIT_NAMES if name not in PER_MODEL))


def model_recipes(recipe: Recipe) -> dict[str, Recipe]:
    """Each model has the pipeline's options, and over them those of its table `[models.NAME]`."""
    if not (recipe.pipeline and recipe.models) or recipe.model:
        raise QuantkitError(
            "a pipeline needs --pipeline module:function, and --model NAME=FILE for each model."
        )
    _refuse(recipe, OF_FEEDING, "does nothing in a pipeline, whose program feeds the models.")
    _refuse(recipe, OF_ONE_MODEL, "is for one model. Put it in a recipe, under [models.NAME].")
    if recipe.mixed_precision and recipe.max_drop is None:
        raise QuantkitError("--mixed-precision needs --max-drop in a pipeline.")
    shared = {k: v for k, v in recipe.given().items() if k not in (*OF_THE_PROGRAM, *NOT_INHERITED)}
    if recipe.mixed_precision:
        shared["promoted"] = ()  # The program's metric chooses them, after each model's search.
    recipes = {}
    for name, table in recipe.models.items():
        with located(f"[models.{name}]"):
            own = Recipe(**table)
            _refuse(own, OF_FEEDING, "does nothing in a pipeline, whose program feeds the models.")
            _refuse(own, (*OF_THE_PROGRAM, *OF_ALL_MODELS), "is for the whole pipeline.")
            if recipe.mixed_precision:
                _refuse(own, ("mixed_precision", "promoted"), "is set for the whole pipeline.")
            if not own.model:
                raise QuantkitError(f"has no file. Give --model {name}=FILE.")
        recipes[name] = Recipe(**shared | table | {"out": recipe.out / name})
    return recipes


def _refuse(recipe: Recipe, options: tuple[str, ...], cause: str) -> None:
    for option in options:
        if recipe.given().get(option) not in (None, False, (), {}):
            raise QuantkitError(f"--{hyphenated(option)} {cause}")
