"""Create the task that the user named, or guess it from the model's outputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from quantkit.data.functions import load_function
from quantkit.errors import QuantkitError
from quantkit.recipe.registry import TASKS, resolve_entry
from quantkit.tasks.custom import Custom
from quantkit.tasks.task import Example, Task, UnsupportedOutputsError
from quantkit.utils.units import either, shape_text


def named_task(
    name: str | Callable[..., Any], example: Example, lower_is_better: bool = False
) -> Task:
    """Create the task for `--task`: a registered name, or the user's own function."""
    if callable(name) or ":" in name:
        return Custom(load_function(name), lower_is_better)
    if (name := name.strip().lower()) not in TASKS:
        raise QuantkitError(f"unknown --task {name!r}. Give {either([*TASKS, 'module:function'])}.")
    try:
        task: Task = resolve_entry(TASKS[name])(example)
    except UnsupportedOutputsError as error:
        shapes = ", ".join(shape_text(array.shape) for array in example.outputs.values())
        raise QuantkitError(
            f"--task {name} needs {error}, but the model outputs {shapes}. "
            "Give another task, or choose the outputs with --outputs."
        ) from None
    return task


def guessed_task(example: Example) -> Task | None:
    """Return the only task that may be guessed and fits the outputs, or else None."""
    candidates: list[Task] = []
    for task_class in map(resolve_entry, TASKS.values()):
        if task_class.may_be_guessed(example):
            with suppress(UnsupportedOutputsError):
                candidates.append(task_class(example))
    return candidates[0] if len(candidates) == 1 else None
