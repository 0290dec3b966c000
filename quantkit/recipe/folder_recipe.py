"""Decide whether the current folder's recipe is meant for the model of a command."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.errors import QuantkitError
from quantkit.recipe.options import Recipe
from quantkit.recipe.toml_file import NOT_STORED, find_recipe, read_recipe
from quantkit.utils.hashing import files_digest
from quantkit.utils.paths import real_path
from quantkit.utils.units import listed

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)


def read_folder_recipe() -> Recipe:
    """Return the current folder's recipe; an empty one if there is none."""
    path = find_recipe(Path())
    return read_recipe(path) if path else Recipe()


def is_for_model(recipe: Recipe, model: Path | None, in_memory: "ModelProto | None") -> bool:
    """Return whether the recipe names no other model than this one, or a copy of it."""
    if not (model and recipe.model):
        return True
    if in_memory is not None:
        return in_memory == _read_onnx(recipe.model)
    if real_path(model) == real_path(recipe.model):
        return True
    are_files = os.path.isfile(model) and os.path.isfile(recipe.model)  # noqa: PTH113
    return are_files and files_digest([model]) == files_digest([recipe.model])


def set_aside(
    recipe: Recipe, given: Recipe, options: Collection[str], in_memory: "ModelProto | None" = None
) -> Recipe:
    """Return an empty recipe in place of the folder's, which names another model than `given`.

    The user may still count on it for a retrained model. So it is an error if such a model would
    lose one of the `options`, which are those that the command uses.
    """
    path = find_recipe(Path())
    lost = (recipe.given().keys() & options) - {*given.given(), "model", *NOT_STORED}
    if lost and _may_be_related(recipe, given, in_memory):
        names = listed(name.replace("_", "-") for name in sorted(lost))
        raise QuantkitError(
            f"{path} is for {recipe.model}, and it is unclear whether its {names} should hold for "
            f"{given.model} too. Give --recipe {path} if so, or else --recipe with another file, "
            "which may be empty."
        )
    log.warning("%s is ignored: it is for %s, not %s.", path, recipe.model, given.model)
    return Recipe()


def _may_be_related(recipe: Recipe, given: Recipe, in_memory: "ModelProto | None") -> bool:
    """Two versions of a model share their name, their samples or their inputs."""
    if not (recipe.model and given.model and os.path.exists(recipe.model)):  # noqa: PTH110
        return True  # The model may have been renamed.
    if in_memory is None and recipe.model.stem == given.model.stem:
        return True
    if recipe.dataset and given.dataset and real_path(recipe.dataset) == real_path(given.dataset):
        return True
    first, second = _read_onnx(recipe.model), in_memory or _read_onnx(given.model)
    if first is None or second is None:  # Other formats are not opened here.
        return recipe.model.suffix == given.model.suffix
    return first.graph.input[:1] == second.graph.input[:1]


def _read_onnx(path: Path) -> "ModelProto | None":
    import onnx  # It is slow to import.
    from google.protobuf.message import DecodeError

    try:
        is_onnx = path.suffix.lower() == ".onnx"
        return onnx.load(path, load_external_data=False) if is_onnx else None
    except (OSError, DecodeError):
        return None
