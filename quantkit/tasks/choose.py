"""Make the task that the user named, or guess it from the model's outputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from quantkit.data.functions import load_function
from quantkit.errors import QuantkitError
from quantkit.recipe.registry import TASKS, resolve_entry
from quantkit.tasks.custom import Custom
from quantkit.tasks.task import Example, MisfitError, Task
from quantkit.utils.units import either, shape_text


def named_task(name: str | Callable[..., Any], example: Example) -> Task:
    if callable(name) or ":" in name:
        return Custom(load_function(name))
    if (name := name.strip().lower()) not in TASKS:
        raise QuantkitError(f"unknown --task {name!r}. Give {either([*TASKS, 'module:function'])}.")
    try:
        task: Task = resolve_entry(TASKS[name])(example)
    except MisfitError as error:
        shapes = ", ".join(shape_text(array.shape) for array in example.outputs.values())
        raise QuantkitError(
            f"--task {name} needs {error}, but the model gives {shapes}. "
            "Give another task, or choose the outputs with --outputs."
        ) from None
    return task


def guessed_task(example: Example) -> Task | None:
    """None unless exactly one task may be guessed and fits the outputs."""
    fitting: list[Task] = []
    for task_class in map(resolve_entry, TASKS.values()):
        if task_class.may_be_guessed(example):
            with suppress(MisfitError):
                fitting.append(task_class(example))
    return fitting[0] if len(fitting) == 1 else None
