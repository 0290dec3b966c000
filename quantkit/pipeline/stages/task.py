"""Choose the task of a job, give it the names of the classes, and read its labels."""

from collections.abc import Mapping
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.pipeline.stages.job import CalibrationJob
from quantkit.tasks.choose import guessed_task, named_task
from quantkit.tasks.class_names import read_class_names
from quantkit.tasks.task import Example, Task


def choose_task(job: CalibrationJob) -> Task | None:
    """Return the task that the recipe names, or else the one that the outputs identify."""
    recipe = job.recipe
    example = _example(job)
    task = (
        named_task(recipe.task, example, recipe.lower_is_better)
        if recipe.task
        else guessed_task(example)
    )
    if task is None and (recipe.labels or recipe.max_drop is not None):
        option = "--labels" if recipe.labels else "--max-drop"
        raise QuantkitError(
            f"{option} needs a task, which the outputs do not identify. Give --task."
        )
    if recipe.names:
        if not (task and task.class_count):
            raise QuantkitError("--names needs a task that has classes. Give --task.")
        task.class_names = read_class_names(recipe.names, task.class_count)
    elif task and task.class_count == len(job.metadata.names):
        task.class_names = job.metadata.names
    return task


def read_labels(job: CalibrationJob, task: Task) -> Mapping[str, Any] | None:
    """Return the ground truth of the report's samples by name, or None if there is none."""
    return task.read_labels(job.recipe.labels, job.samples.listed)


def _example(job: CalibrationJob) -> Example:
    feed, results = job.equivalence.feeds[0], job.equivalence.expected[0]
    image = next((model_input for model_input in job.inputs if model_input.layout), None)
    layout = (image.layout or "") if image else ""
    sizes = dict(zip(layout, feed[image.name].shape, strict=True)) if image else {}
    return Example(
        outputs={name: array for name, array in results.items() if name in job.original.outputs},
        layout=layout,
        image_size=(sizes["w"], sizes["h"]) if sizes else None,
        anchors=job.recipe.anchors,
        has_labels=bool(job.recipe.labels) or any(s.label is not None for s in job.samples.listed),
        ends_in_softmax=any(node.op == "Softmax" for node in job.original.nodes[-3:]),
        metadata=job.metadata,
    )
