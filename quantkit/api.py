"""The public functions. Each raises `QuantkitError` on bad input."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from quantkit.analysis.inspection import Inspection
from quantkit.errors import QuantkitError
from quantkit.pipeline import calibration, inspecting
from quantkit.recipe import Recipe
from quantkit.recipe.resolve import resolve
from quantkit.run import Run

FilePath = str | os.PathLike[str]


def calibrate(
    model: FilePath | None = None,
    dataset: FilePath | Iterable[Any] | None = None,
    *,
    eval_dataset: FilePath | Iterable[Any] | None = None,
    recipe: FilePath | Recipe | None = None,
    **options: Any,
) -> Run:
    """Quantize a float model, write the run folder, and return it.

    A dataset is a list file or a folder, or any iterable of arrays, feeds or paths. `options` are
    the fields of `Recipe`, and beat those of `recipe`, which defaults to the `quantkit.toml` or
    `[tool.quantkit]` of the current folder.
    """
    given = {"dataset": dataset, "eval_dataset": eval_dataset}
    in_memory: dict[str, Any] = {
        key: data for key, data in given.items() if not isinstance(data, str | os.PathLike | None)
    }
    on_disk = {key: data for key, data in given.items() if key not in in_memory}
    source = recipe if isinstance(recipe, Recipe | None) else Path(recipe)
    settings = resolve({"model": model, **on_disk, **options}, source)
    settings = settings.model_copy(update=dict.fromkeys(in_memory))
    if (samples := in_memory.get("dataset", settings.dataset)) is None:
        raise QuantkitError("no samples were given. Give a list or a folder with --dataset.")
    others = in_memory.get("eval_dataset", settings.eval_dataset)
    # Samples run in parallel; threads inside BLAS would fight them, and change the rounding.
    with tempfile.TemporaryDirectory(prefix="quantkit-") as scratch, threadpool_limits(1):
        calibration.calibrate(settings, samples, others, Path(scratch))
    return load(settings.out)


def load(folder: FilePath) -> Run:
    """Open a run folder."""
    return Run._read(Path(folder))


def inspect(
    model: FilePath,
    *,
    input_shape: Any = None,
    outputs: str | Sequence[str] | None = None,
    target: str | None = None,
    max_memory: str | int | None = None,
) -> Inspection:
    """Describe a float or a quantized model, and check its shapes without running it."""
    options = {"input_shape": input_shape, "outputs": outputs, "max_memory": max_memory}
    return inspecting.inspect(resolve({"model": model, "target": target, **options}, Recipe()))
