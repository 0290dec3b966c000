"""Read the labels that the user gave, or else those that belong to the dataset."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.data.data_yaml import DataYaml, is_yaml
from quantkit.errors import QuantkitError
from quantkit.pipeline.stages.job import CalibrationJob
from quantkit.tasks.classification import Classification
from quantkit.tasks.detection.detection import Detection
from quantkit.tasks.detection.labels.files import common_folder, find_beside
from quantkit.tasks.folder_labels import folder_names
from quantkit.tasks.retrieval import Retrieval
from quantkit.tasks.task import Task

NO_LABELS = "Or give --no-labels, to compare with the float model."

log = logging.getLogger(__name__)


def read_labels(job: CalibrationJob, task: Task) -> Mapping[str, Any] | None:
    """Return the ground truth of the report's samples by name, or None if there is none."""
    recipe, samples = job.recipe, job.samples.listed
    if recipe.no_labels:
        return None
    if recipe.labels and isinstance(task, Detection):
        _warn_if_numbered_otherwise(recipe.labels, job.data_yaml, task)
    if recipe.labels or not (found := _find_labels(job, task)):
        return task.read_labels(recipe.labels, samples)
    try:
        labels = task.read_labels(found, samples)
    except QuantkitError as error:
        if is_yaml(found):
            raise QuantkitError(f"{error} {NO_LABELS}") from error
        # Files that merely lie near the samples may not be meant for this model.
        log.warning("The task compares with float, not with the labels in %s: %s", found, error)
        return None
    if not is_yaml(found):
        log.info("labels are taken from %s; --no-labels compares with the float model", found)
    return labels


def _warn_if_numbered_otherwise(labels: Path, data: DataYaml | None, task: Task) -> None:
    names = task.class_names
    differ = data and names and data.names not in ((), tuple(names))
    if data and differ and os.path.isdir(labels) and any(labels.rglob("*.txt")):  # noqa: PTH112
        log.warning(
            "The class numbers in %s are taken as the model's, though %s has other `names`. "
            "Give --labels that file to match the classes by name.",
            *(labels, data.file),
        )


def _find_labels(job: CalibrationJob, task: Task) -> Path | None:
    samples, source = job.samples.listed, job.samples.report_path
    if isinstance(task, Classification | Retrieval):
        return source if source and len(folder_names(source)) > 1 else None
    if not isinstance(task, Detection):
        return None
    files = [file for file in find_beside(samples) if file]
    if not (data := job.data_yaml):
        return common_folder(files) if 2 * len(files) > len(samples) else None
    if not files:
        log.warning(
            "%s: no image has a label file, so the task compares with float. The labels of "
            "images/val/1.jpg belong in labels/val/1.txt; give --labels if they are elsewhere.",
            data.file,
        )
    return data.file if files else None
