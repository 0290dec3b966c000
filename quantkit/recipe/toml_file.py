"""Recipes as TOML. The paths in a file are relative to that file."""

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
# Tables in which the empty name stands for all inputs or outputs.
BY_NAME = ("input_shape", "min_sqnr", "min_cosine")
NAMED_TABLES = ("inputs", "tensors")


def find_recipe(folder: Path) -> Path | None:
    if (own := folder / "quantkit.toml").is_file():
        return own
    project = folder / "pyproject.toml"
    return (
        project if project.is_file() and "quantkit" in read_toml(project).get("tool", {}) else None
    )


def read_recipe(path: Path) -> Recipe:
    table = read_toml(path)
    with located(path):
        settings = _respell(table.get("tool", {}).get("quantkit", table), _as_keyword)
        if (version := settings.pop("version", VERSION)) != VERSION:
            raise QuantkitError(
                f"this quantkit reads recipes of version {VERSION}, not {version!r}. Upgrade it."
            )
        given = Recipe(**settings).given()
    return Recipe(**_move_paths(given, lambda file: path.parent / file.expanduser(), path.parent))


def recipe_text(recipe: Recipe, folder: Path) -> str:
    """The TOML of a recipe that is to lie in `folder`."""
    given = {key: value for key, value in recipe.given().items() if key not in ("out", "scheduler")}
    settings = _move_paths(given, lambda file: os.path.relpath(file.resolve(), folder), Path())
    settings |= {key: settings[key][""] for key in BY_NAME if list(settings.get(key, ())) == [""]}
    table = _respell(dict(sorted(settings.items())), lambda key: key.replace("_", "-"))
    return tomli_w.dumps({"version": VERSION} | table)


def _as_keyword(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _respell(table: Mapping[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    """The table with its option names respelt. Inputs and tensors keep their own names."""
    respelt: dict[str, Any] = {}
    for key, value in table.items():
        if spell(key) in respelt:
            raise QuantkitError(f"{key!r} is set twice, in two spellings. Remove one.")
        if spell(key) in NAMED_TABLES and isinstance(value, Mapping):
            value = {n: _respell(t, spell) if isinstance(t, dict) else t for n, t in value.items()}
        respelt[spell(key)] = value
    return respelt


def _move_paths(
    given: dict[str, Any], move: Callable[[Path], object], home: Path
) -> dict[str, Any]:
    """Apply `move` to every path. A module that lies in `home` counts as the path to it."""
    moved = given | {key: Path(str(move(given[key]))).as_posix() for key in PATHS if key in given}
    if "statistics" in given:
        moved["statistics"] = [Path(str(move(file))).as_posix() for file in given["statistics"]]
    if given.get("target", "").lower().endswith(".toml"):
        moved["target"] = str(move(Path(given["target"])))
    moved |= {key: _move_function(given[key], move, home) for key in FUNCTIONS if key in given}
    if "inputs" in given:
        moved["inputs"] = {n: _move_paths(t, move, home) for n, t in given["inputs"].items()}
    return moved


def _move_function(function: Any, move: Callable[[Path], object], home: Path) -> str:
    if callable(function):
        return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"
    module, _, name = function.rpartition(":")
    file = module_file(module)
    is_file = module.endswith(".py") or (module and (home / file).is_file())
    return f"{move(file)}:{name}" if is_file else str(function)
