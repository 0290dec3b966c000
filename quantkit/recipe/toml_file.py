"""Read and write recipes as TOML. The paths in a file are relative to that file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from quantkit.errors import QuantkitError, located
from quantkit.recipe.options import Recipe
from quantkit.utils.text_files import module_file, read_toml

VERSION = 1
PATHS = ("model", "dataset", "eval_dataset", "labels", "out")
FUNCTIONS = ("preprocess", "task")
# In these tables, the empty name means all inputs or all outputs.
BY_NAME = ("input_shape", "min_sqnr", "min_cosine")
NAMED_TABLES = ("inputs", "tensors")


def find_recipe(folder: Path) -> Path | None:
    """Return the folder's quantkit.toml, or else its pyproject.toml if that has a recipe."""
    if (recipe_file := folder / "quantkit.toml").is_file():
        return recipe_file
    project = folder / "pyproject.toml"
    return (
        project if project.is_file() and "quantkit" in read_toml(project).get("tool", {}) else None
    )


def read_recipe(path: Path) -> Recipe:
    table = read_toml(path)
    with located(path):
        settings = _convert_keys(table.get("tool", {}).get("quantkit", table), _as_keyword)
        if (version := settings.pop("version", VERSION)) != VERSION:
            raise QuantkitError(
                f"this quantkit reads recipes of version {VERSION}, not {version!r}. Upgrade it."
            )
        given = Recipe(**settings).given()
    return Recipe(
        **_convert_paths(given, lambda file: path.parent / file.expanduser(), path.parent)
    )


def recipe_text(recipe: Recipe, folder: Path) -> str:
    """Return the TOML text of a recipe that will be stored in `folder`."""
    given = {key: value for key, value in recipe.given().items() if key not in ("out", "scheduler")}
    settings = _convert_paths(given, lambda file: os.path.relpath(file.resolve(), folder), Path())
    settings |= {key: settings[key][""] for key in BY_NAME if list(settings.get(key, ())) == [""]}
    table = _convert_keys(dict(sorted(settings.items())), lambda key: key.replace("_", "-"))
    return tomli_w.dumps({"version": VERSION} | table)


def _as_keyword(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _convert_keys(table: Mapping[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """Apply `convert` to the table's option names. Input and tensor names are left unchanged."""
    converted: dict[str, Any] = {}
    for key, value in table.items():
        if convert(key) in converted:
            raise QuantkitError(f"{key!r} is set twice, in two spellings. Remove one.")
        if convert(key) in NAMED_TABLES and isinstance(value, Mapping):
            value = {
                n: _convert_keys(t, convert) if isinstance(t, dict) else t for n, t in value.items()
            }
        converted[convert(key)] = value
    return converted


def _convert_paths(
    given: dict[str, Any], convert: Callable[[Path], object], base_folder: Path
) -> dict[str, Any]:
    """Apply `convert` to every path. A module whose file is in `base_folder` counts as a path."""
    converted = given | {
        key: Path(str(convert(given[key]))).as_posix() for key in PATHS if key in given
    }
    if "statistics" in given:
        converted["statistics"] = [
            Path(str(convert(file))).as_posix() for file in given["statistics"]
        ]
    if given.get("target", "").lower().endswith(".toml"):
        converted["target"] = str(convert(Path(given["target"])))
    converted |= {
        key: _convert_function(given[key], convert, base_folder)
        for key in FUNCTIONS
        if key in given
    }
    if "inputs" in given:
        converted["inputs"] = {
            n: _convert_paths(t, convert, base_folder) for n, t in given["inputs"].items()
        }
    return converted


def _convert_function(function: Any, convert: Callable[[Path], object], base_folder: Path) -> str:
    if callable(function):
        return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"
    module, _, name = function.rpartition(":")
    file = module_file(module)
    is_file = module.endswith(".py") or (module and (base_folder / file).is_file())
    return f"{convert(file)}:{name}" if is_file else str(function)
