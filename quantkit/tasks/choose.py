"""Create the task that the user named, or guess it from the model's metadata and outputs."""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from quantkit.data.inputs import load_function
from quantkit.errors import QuantkitError
from quantkit.formatting import count_text, either, shape_text
from quantkit.recipe.registry import PROGRAM_TASKS, TASKS, resolve_entry
from quantkit.tasks.detection.task import Detection
from quantkit.tasks.own_metric import OwnMetric
from quantkit.tasks.task import Example, Task, UnsupportedOutputsError

ULTRALYTICS_TASKS = {
    "detect": "yolov8",
    "segment": "yolov8-seg",
    "semantic": "segmentation",
    "pose": "yolov8-pose",
    "obb": "yolov8-obb",
    "classify": "classification",
}


log = logging.getLogger(__name__)


def named_task(
    name: str | Callable[..., Any], example: Example, lower_is_better: bool = False
) -> Task:
    """Create the task for `--task`: a registered name, or the user's own function."""
    if callable(name) or ":" in name:
        return OwnMetric(load_function(name), lower_is_better)
    name = name.strip().lower()
    if name in PROGRAM_TASKS:
        raise QuantkitError(
            f"--task {name} scores the answers of a program. Give it with --pipeline, or give "
            "--task ctc for one model that reads text."
        )
    if name not in TASKS:
        fix = either([*TASKS, "module:function"])
        if name in ULTRALYTICS_TASKS:
            fix = f"--task {ULTRALYTICS_TASKS[name]} for that task of Ultralytics, or else {fix}"
        raise QuantkitError(f"unknown --task {name!r}. Give {fix}.")
    try:
        task: Task = resolve_entry(TASKS[name])(example)
    except UnsupportedOutputsError as error:
        other = _from_metadata(example) or _from_outputs(example)
        fix = f"--task {other.name}" if other else "another task"
        raise QuantkitError(
            f"--task {name} needs {error}, but the model outputs {_shapes(example)}. "
            f"Give {fix}, or choose the outputs with --outputs."
        ) from None
    if not task.has_evidence:
        # Many heads fit each other's shapes, and the wrong decoder would give a wrong mAP.
        other = _from_metadata(example) or _from_outputs(example)
        if isinstance(other, Detection) and other.decoder != task.decoder:
            raise QuantkitError(
                f"--task {name} does not fit the outputs {_shapes(example)}, which are those of "
                f"another head. Give --task {other.name}."
            )
    _warn_of_odd_values(task)
    return task


def guessed_task(example: Example) -> Task | None:
    """Return the task that the metadata or the outputs identify, or else None."""
    task = _from_metadata(example)
    if not task and example.metadata.task in ULTRALYTICS_TASKS:
        log.warning(
            "Ultralytics' metadata has the task %s and %s, but the outputs %s do not fit that.",
            example.metadata.task,
            count_text(len(example.metadata.names), "class name"),
            _shapes(example),
        )
    _warn_of_odd_values(task)
    return task or _from_outputs(example)


def _from_metadata(example: Example) -> Task | None:
    """Return the metadata's task, unless the model was changed since its export."""
    if name := ULTRALYTICS_TASKS.get(example.metadata.task or ""):
        with suppress(UnsupportedOutputsError):
            task: Task = resolve_entry(TASKS[name])(example)
            if len(example.metadata.names) in (0, task.class_count):
                return task
    return None


def _from_outputs(example: Example) -> Task | None:
    """Return the task for which the outputs give evidence, if there is only one."""
    by_decoder: dict[Hashable, Task] = {}
    for task_class in map(resolve_entry, TASKS.values()):
        if task_class.may_be_guessed(example):
            with suppress(UnsupportedOutputsError):
                task = task_class(example)
                if task.has_evidence:
                    by_decoder.setdefault(task.decoder, task)
    return by_decoder.popitem()[1] if len(by_decoder) == 1 else None


def _warn_of_odd_values(task: Task | None) -> None:
    if task and task.fits_only_shapes:
        log.warning(
            "The outputs have the shapes of a %s head, but not its values, so the mAP may mean "
            "nothing. Check --task and --outputs.",
            task.name,
        )


def _shapes(example: Example) -> str:
    return ", ".join(shape_text(array.shape) for array in example.outputs.values())
