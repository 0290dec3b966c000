"""Describe a stored run's outputs for a firmware, by making its task again."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.backends.checks import Reference
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.loading.task import data_yaml, make_example
from quantkit.recipe.registry import TASKS, resolve_entry
from quantkit.run.folder import FLOAT_MODEL
from quantkit.run.stored import StoredRun
from quantkit.tasks.choose import guessed_task
from quantkit.tasks.classes import read_class_names
from quantkit.tasks.detection.boxes import Detections
from quantkit.tasks.detection.heads.yolov5 import anchors_behind
from quantkit.tasks.detection.task import Detection
from quantkit.tasks.metadata import read_metadata
from quantkit.tasks.postprocessing import Postprocessing
from quantkit.tasks.task import Example, Task, UnsupportedOutputsError

COMPARED_DETECTIONS = 50


@dataclass(frozen=True)
class StoredTask:
    """A run's task, made again from its whole float network and one feed."""

    name: str  # empty if the run names none
    example: Example
    task: Task | None  # None if it is the user's own function, or the outputs do not fit it


def stored_task(
    run: StoredRun, network: Network, inputs: Sequence[Input], feed: Feed
) -> StoredTask:
    metadata = read_metadata(network, run.folder / FLOAT_MODEL)
    if reported := _reported(run):  # These may have come from other files than the model.
        known = {"names": tuple(reported.class_names), "keypoint_shape": reported.keypoint_shape}
        metadata = metadata.model_copy(update=known)
    outputs = Session(network, optimize=False).run(feed)
    traced = trace(network, {name: array.shape for name, array in feed.items()})
    example = make_example(traced, inputs, feed, outputs, run.recipe, metadata)
    name, task = _task_name(run), None
    with suppress(UnsupportedOutputsError, QuantkitError):  # The file of --names may be gone.
        if name in TASKS:
            task = resolve_entry(TASKS[name])(example)
        elif not (run.report or run.recipe.task):
            task = guessed_task(example)
    return StoredTask(name, example, task)


def describe_outputs(
    run: StoredRun, stored: StoredTask, head: Detection | None, is_noise: bool
) -> Postprocessing | None:
    """Describe the chip's own outputs if they are a known `head`, and else the model's."""
    if head:
        return _with_names(head.postprocessing(), run, stored)
    reported = _reported(run)
    if reported and not stored.example.anchors:  # Then those of the report are a guess.
        reported = reported.without_anchors()
    shapes = {name: array.shape for name, array in stored.example.outputs.items()}
    if reported and reported.output_shapes.items() <= shapes.items():
        return _completed(reported, stored.task)
    if stored.task and not is_noise:  # A head is recognized by values that noise does not give.
        return _with_names(stored.task.postprocessing(), run, stored)
    if reported:
        return reported.updated(tables=(), output_shapes={})
    return _with_names(Postprocessing(task=stored.name), run, stored) if stored.name else None


def _completed(reported: Postprocessing, task: Task | None) -> Postprocessing:
    """Add what the report of an earlier release lacks about a head that lists its objects."""
    if not (task and task.lists_objects and reported.needs_nms is False):
        return reported
    known = task.postprocessing()
    tables = [*reported.tables, *(table for table in known.tables if table.holds == "count")]
    return reported.updated(
        best_class_only=known.best_class_only,
        tables=tables if tables == list(known.tables) else reported.tables,
    )


def _reported(run: StoredRun) -> Postprocessing | None:
    return run.report.task.postprocessing if run.report and run.report.task else None


def _task_name(run: StoredRun) -> str:
    if run.report and run.report.task:
        return run.report.task.name
    given = str(run.recipe.task).strip().lower()
    return given if given in TASKS else ""


def chip_head(stored: StoredTask, network: Network, reference: Reference) -> Detection | None:
    """Return the task on the chip's outputs, if it finds the objects that decode.onnx finds."""
    task, raw_outputs = stored.task, reference.float_outputs
    if not (reference.decode and isinstance(task, Detection)):
        return None
    anchors = stored.example.anchors or anchors_behind(network, list(raw_outputs[0]))
    try:
        head = type(task)(replace(stored.example, outputs=raw_outputs[0], anchors=anchors))
    except UnsupportedOutputsError:
        return None
    if head.postprocessing().lacks_anchors:
        return None
    matches = [
        _are_among(task.predict(decoded)[0], head.predict(raw)[0])
        for raw, decoded in zip(raw_outputs, reference.decoded(raw_outputs), strict=True)
    ]
    every = np.concatenate(matches)
    return head if every.size and every.all() else None


def _with_names(described: Postprocessing, run: StoredRun, stored: StoredTask) -> Postprocessing:
    names = described.class_names or _class_names(run, stored)
    if not names or described.class_count not in (None, len(names)):
        return described
    return described.updated(class_names=names, class_count=len(names))


def _class_names(run: StoredRun, stored: StoredTask) -> Sequence[str]:
    known = stored.example.metadata.names
    if _reported(run):
        return known
    with suppress(QuantkitError):  # The files may be gone.
        if run.recipe.names:
            task_reads_them = stored.name in TASKS and resolve_entry(TASKS[stored.name]).reads_names
            return () if task_reads_them else read_class_names(run.recipe.names)
        if known:
            return known
        if listing := data_yaml(run.recipe):
            return listing.names
    return ()


def _are_among(found: Detections, others: Detections) -> Array:
    """Return for each of the best detections whether `others` has it too."""
    rows, other_rows = _rows(found), _rows(others)
    best = rows[:COMPARED_DETECTIONS, None]
    if best.shape[2] != other_rows.shape[1]:
        return np.zeros(len(best), bool)
    are_same = np.asarray(np.isclose(best, other_rows, rtol=1e-3, atol=0.01).all(axis=2))
    return np.asarray(are_same.any(axis=1))


def _rows(found: Detections) -> Array:
    extras = [] if found.extras is None else [found.extras]
    return np.column_stack([found.boxes, found.classes, found.scores, *extras])
