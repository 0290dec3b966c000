"""Read and write recipes as TOML, and merge them with the options that are given directly."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from quantkit.errors import QuantkitError, located
from quantkit.files.paths import (
    FilePath,
    escaped,
    files_digest,
    in_home,
    module_file,
    real_path,
    unescaped,
)
from quantkit.files.structured import read_toml
from quantkit.formatting import hyphenated, listed
from quantkit.recipe import LIMIT_NAMES, Limits, Recipe
from quantkit.recipe.values import check_no_booleans, spelling

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)


VERSION = 1
PATHS = ("model", "dataset", "eval_dataset", "labels", "names", "out")
FUNCTIONS = ("preprocess", "task", "metric", "pipeline")
# In these tables, the empty name means all inputs or all outputs.
BY_NAME = ("input_shape", "min_sqnr", "min_cosine")
NOT_STORED = ("out", "scheduler", "no_cache", "cache_size")  # They change nothing in the run.
NAMED_TABLES = ("inputs", "tensors", "models")

# Python keeps each byte of a file name that is not UTF-8 as a lone surrogate. No file can hold one.
SURROGATE = re.compile("[\ud800-\udfff]")

PRESET_OPTIONS = (
    "mean", "std", "color", "resize", "pad_value", "resize_short", "interpolation", "audio",
)  # fmt: skip
READING_OPTIONS = ("preset", "white_level", *PRESET_OPTIONS)
# Each option on the left, if it is given directly, switches off the recipe's on the right.
OVERRIDES = {
    ("labels",): ("no_labels",),
    ("no_labels",): ("labels",),
    ("no_report",): LIMIT_NAMES,
    (*LIMIT_NAMES, "labels", "eval_dataset", "max_eval_samples"): ("no_report",),
    ("preset",): PRESET_OPTIONS,
    ("preprocess",): READING_OPTIONS,
    READING_OPTIONS: ("preprocess",),
    ("task",): ("metric",),
    ("metric",): ("task",),
    ("cache_size",): ("no_cache",),
    ("feedback",): ("max_samples", "max_eval_samples"),
    # These tensors were chosen for other limits.
    ("mixed_precision", "min_sqnr", "min_cosine", "max_drop"): ("promoted",),
}


def find_recipe(folder: Path) -> Path | None:
    """Return the folder's quantkit.toml, or else its pyproject.toml if that has a recipe."""
    recipe_file, project = folder / "quantkit.toml", folder / "pyproject.toml"
    if recipe_file.is_file():
        return recipe_file
    return project if project.is_file() and _tool_table(read_toml(project)) is not None else None


def read_recipe(path: Path) -> Recipe:
    table = read_toml(path)
    with located(path):
        table = _tool_table(table, default=table)
        if not isinstance(table, dict):
            raise QuantkitError("tool.quantkit is not a table. Write it as [tool.quantkit].")
        settings = as_keywords(table)
        version = settings.pop("version", VERSION)
        if version != VERSION:
            raise QuantkitError(
                f"this quantkit reads recipes of version {VERSION}, not {version!r}. Upgrade it."
            )
        check_no_booleans(settings, Recipe)
        given = Recipe(**settings).given()
        out = str(given.get("out"))
        if re.search(r"[\0-\x1f]", out):  # "runs\test" holds a tab.
            raise QuantkitError(f"option 'out' cannot be {out!r}. Write / instead of \\.")
        return Recipe(**_convert_paths(given, partial(_from_file, path.parent), path.parent))


def recipe_text(recipe: Recipe, folder: Path) -> str:
    """Return the TOML text of a recipe that will be stored in `folder`."""
    given = {key: value for key, value in recipe.given().items() if key not in NOT_STORED}
    settings = _convert_paths(given, partial(_for_file, folder), Path())
    settings |= {key: settings[key][""] for key in BY_NAME if list(settings.get(key, ())) == [""]}
    table = _convert_keys(dict(sorted(settings.items())), hyphenated)
    text = tomli_w.dumps({"version": VERSION} | table)
    # A TOML string needs a second backslash in front of the one that `escaped` writes.
    return SURROGATE.sub(lambda byte: "\\" + escaped(byte[0]), text)


def as_keywords(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table with its option names spelled as Python keywords."""
    return _convert_keys(table, _as_keyword)


def expand_home(path: Path) -> Path:
    """Replace a leading ~ in the path of an option."""
    expanded = in_home(path)
    if expanded is None:
        raise QuantkitError(f"{path}: this user has no home folder. Give the full path.")
    return expanded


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
        if (direct.pipeline and source.model) or (direct.model and source.pipeline):
            log.warning("%s is ignored: it is for another job.", find_recipe(Path()))
            source = Recipe()
        elif not _is_for_model(source, direct.model, in_memory):
            source = set_aside(source, direct, Recipe.model_fields, in_memory)
    base, given = source.given(), direct.given()
    contradicted = set(_contradicted(source, direct))
    for table in base.get("inputs", {}).values():
        # A function for one input is no contradiction: the flags may be for the other inputs.
        for key in ((contradicted - {"preprocess"}) | given.keys()) & table.keys():
            del table[key]
    switched_off = (contradicted & base.keys()) - given.keys()
    if switched_off:
        names = sorted(map(hyphenated, switched_off))
        log.info("the given options switch off the recipe's %s", ", ".join(names))
    base = {key: value for key, value in base.items() if key not in contradicted}
    settings = base | given | Limits.merged(Recipe(**base), direct).given()
    if "audio" in base and "audio" in given:
        settings["audio"] = base["audio"] | given["audio"]
    if direct.models:  # The recipe's tables still hold for the models of those names.
        tables = {name: source.models.get(name, {}) | own for name, own in direct.models.items()}
        settings["models"] = source.models | tables
    if settings.keys() & {"pipeline", "models"}:
        return Recipe(**settings)
    return Recipe(**settings | {"model": settings.get("model") or _only_model()})


def read_folder_recipe() -> Recipe:
    """Return the current folder's recipe; an empty one if there is none."""
    path = find_recipe(Path())
    return read_recipe(path) if path else Recipe()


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
        names = listed(hyphenated(name) for name in sorted(lost))
        raise QuantkitError(
            f"{path} is for {recipe.model}, and it is unclear whether its {names} should hold for "
            f"{given.model} too. Give --recipe {path} if so, or else --recipe with another file, "
            "which may be empty."
        )
    log.warning("%s is ignored: it is for %s, not %s.", path, recipe.model, given.model)
    return Recipe()


def _as_keyword(key: str) -> str:
    keyword = key.strip().lower().replace("-", "_")
    if keyword in ("", "self"):
        raise QuantkitError(f"unknown option {key!r}. Remove it.")  # No keyword can have this name.
    return keyword


def _tool_table(table: Mapping[str, Any], default: Any = None) -> Any:
    """Return the [tool.quantkit] of a pyproject.toml."""
    tools = table.get("tool")
    return tools.get("quantkit", default) if isinstance(tools, dict) else default


def _from_file(folder: Path, written: Path) -> Path:
    """Return the path that a recipe in `folder` means by `written`."""
    if "\0" in str(written):
        raise QuantkitError(f"{str(written)!r} cannot be a file's name. Check the path.")
    return folder / expand_home(unescaped(written))


def _for_file(folder: Path, path: Path) -> Path:
    """Return how a recipe in `folder` writes `path`."""
    return Path(os.path.relpath(real_path(path), folder))


def _convert_keys(table: Mapping[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """Apply `convert` to the table's option names. Input and tensor names are left unchanged."""
    converted: dict[str, Any] = {}
    for key, value in table.items():
        if convert(key) in converted:
            raise QuantkitError(f"{key!r} is set twice, in two spellings. Remove one.")
        if convert(key) in NAMED_TABLES and isinstance(value, Mapping):
            value = {
                name: _convert_keys(own, convert) if isinstance(own, dict) else own
                for name, own in value.items()
            }
        elif convert(key) == "audio" and isinstance(value, Mapping):
            value = _convert_keys(value, convert)
        converted[convert(key)] = value
    return converted


def _convert_paths(
    given: dict[str, Any], convert: Callable[[Path], Path], base_folder: Path
) -> dict[str, Any]:
    """Apply `convert` to every path. A module whose file is in `base_folder` counts as a path."""
    converted = dict(given)
    for key, value in given.items():
        if key in PATHS:
            converted[key] = convert(value).as_posix()
        elif key in FUNCTIONS:
            converted[key] = _convert_function(value, convert, base_folder)
        elif key == "statistics":
            converted[key] = [convert(file).as_posix() for file in value]
        elif key == "target" and value.lower().endswith(".toml"):
            converted[key] = str(convert(Path(value)))
        elif key in ("inputs", "models"):
            converted[key] = {
                name: _convert_paths(own, convert, base_folder) for name, own in value.items()
            }
    return converted


def _convert_function(function: Any, convert: Callable[[Path], Path], base_folder: Path) -> str:
    if callable(function):
        return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"
    module, _, name = function.rpartition(":")
    file = module_file(module)
    is_file = module.endswith(".py") or (module and os.path.isfile(base_folder / file))
    return f"{convert(file)}:{name}" if is_file else str(function)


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
    """A .tflite file beside an ONNX file is most likely its export."""
    files = sorted(Path().iterdir())
    onnx, tflite = ([f for f in files if f.suffix.lower() == each] for each in (".onnx", ".tflite"))
    models = onnx or tflite
    if len(models) != 1:
        listing = ", ".join(map(str, models)) or "no .onnx or .tflite file"
        raise QuantkitError(f"which model? This folder holds {listing}. Name one with --model.")
    return models[0]


def _is_for_model(recipe: Recipe, model: Path | None, in_memory: "ModelProto | None") -> bool:
    """Return whether the recipe names no other model than this one, or a copy of it."""
    if not (model and recipe.model):
        return True
    if in_memory is not None:
        return in_memory == _read_onnx(recipe.model)
    if real_path(model) == real_path(recipe.model):
        return True
    are_files = os.path.isfile(model) and os.path.isfile(recipe.model)
    return are_files and files_digest([model]) == files_digest([recipe.model])


def _may_be_related(recipe: Recipe, given: Recipe, in_memory: "ModelProto | None") -> bool:
    """Two versions of a model share their name, their samples or their inputs."""
    if not (recipe.model and given.model and os.path.exists(recipe.model)):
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


def as_recipe(recipe: FilePath | Recipe | None) -> Recipe | None:
    return recipe if isinstance(recipe, Recipe | None) else read_recipe(Path(recipe))
