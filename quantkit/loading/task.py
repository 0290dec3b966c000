"""Choose a run's task, and give it the names of its classes and the labels of its samples."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.data.datasets import DataYaml, is_yaml, read_data_yaml, split_of
from quantkit.data.inputs import Input, load_function
from quantkit.data.sample import Sample, Truth, with_resolved_defaults
from quantkit.engine.matching import OutputMatcher, class_counts
from quantkit.engine.samples import Samples
from quantkit.errors import QuantkitError, located
from quantkit.files.paths import real_path
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.loading.model import UserModel
from quantkit.loading.samples import DataSplit
from quantkit.recipe import Recipe
from quantkit.tasks.answers import PooledMetric
from quantkit.tasks.choose import guessed_task, named_task
from quantkit.tasks.classes import read_class_names
from quantkit.tasks.classification import Classification, names_in_class_order
from quantkit.tasks.detection.heads.yolov5 import stored_anchors
from quantkit.tasks.detection.labels.objects import Objects
from quantkit.tasks.detection.labels.reading import (
    common_folder,
    find_beside,
    find_class_list,
    find_in_folder,
)
from quantkit.tasks.detection.pose import Pose
from quantkit.tasks.detection.task import TRUTH_SCORE, Detection
from quantkit.tasks.embedding import Retrieval
from quantkit.tasks.labels import UnclearListLabelsError, folder_names
from quantkit.tasks.mask_files import find_masks_beside, mask_place
from quantkit.tasks.metadata import ModelMetadata
from quantkit.tasks.segmentation import Segmentation
from quantkit.tasks.task import Example, Task
from quantkit.tasks.text_recognition import TextRecognition

log = logging.getLogger(__name__)


NO_LABELS = "Or give --no-labels, to compare with the float model."
ANCHOR_SAMPLES = 32
LARGEST_RATIO = 1.2  # between the sides of a typical box and those of its label


@dataclass(frozen=True)
class Judging:
    """How a quantized model's outputs are compared with the float model's, and with the truth."""

    task: Task | None
    labels: Mapping[str, Any] | None  # of the report's samples, by name
    matcher: OutputMatcher


def load_judging(recipe: Recipe, model: UserModel, samples: DataSplit) -> Judging:
    data = data_yaml(recipe)
    task, labels = choose_task(recipe, model, samples, data), None
    matcher = OutputMatcher.of(model.network, model.reference.feeds, task)
    if task:
        labels = read_labels(task, recipe, samples, data)
    if task and labels:
        _check_parts_of_files(task, labels, samples.listed)
        check_usual_anchors(task, labels, model, samples.report)
    return Judging(task, labels, matcher)


def choose_task(
    recipe: Recipe, model: UserModel, samples: DataSplit, data: DataYaml | None
) -> Task | None:
    """Return the report's task, with the names of its classes."""
    example = example_of(model, recipe, samples.listed[0])
    has_labels = _has_labels(recipe, model, samples) or bool(data and data.masks_dir)
    example = replace(example, has_labels=has_labels)
    if data and not (model.metadata.keypoint_shape or recipe.no_labels):
        # A model without metadata may not show how many keypoints it has, but its dataset does.
        metadata = model.metadata.model_copy(update={"keypoint_shape": data.keypoint_shape})
        example = replace(example, metadata=metadata)
    task = task_of(recipe, example)
    if task is None and (recipe.labels or recipe.max_drop is not None):
        option = "--labels" if recipe.labels else "--max-drop"
        raise QuantkitError(
            f"{option} needs a task, which the outputs do not identify. Give --task."
        )
    if task is None and not recipe.no_labels and (data or samples.listed[0].truth):
        log.warning(
            "The outputs do not identify a task, so the labels of %s are not used. Give --task.",
            data.file if data else "the samples",
        )
    if recipe.output_range and not (task and task.decibel_metrics):
        raise QuantkitError("--output-range is only for --task restoration. Remove it.")
    if isinstance(task, Pose) and data and data.keypoint_sigmas:
        with located(data.file):
            task.use_sigmas(data.keypoint_sigmas)
    if not (task and task.reads_names):
        _name_classes(task, recipe, model.metadata, samples.report_path, data)
    return task


def task_of(recipe: Recipe, example: Example) -> Task | None:
    """Return the task that the recipe names, or else the one that the outputs identify."""
    if recipe.metric:
        return PooledMetric(load_function(recipe.metric), recipe.lower_is_better)
    if recipe.task:
        return named_task(recipe.task, example, recipe.lower_is_better)
    return guessed_task(example)


def example_of(model: UserModel, recipe: Recipe, sample: Sample) -> Example:
    """Return what the model shows of its task. `sample` shows how its inputs are fed."""
    inputs = with_resolved_defaults(model.inputs, [sample])
    feed, (results, *more) = model.reference.feeds[0], model.reference.expected
    example = make_example(model.network, inputs, feed, results, recipe, model.metadata)
    return replace(example, more_outputs=more)


def make_example(
    network: Network,
    inputs: Sequence[Input],
    feed: Feed,
    results: Feed,
    recipe: Recipe,
    metadata: ModelMetadata,
) -> Example:
    """Return the example of one feed, without labels. The inputs' defaults must be resolved."""
    image = next((model_input for model_input in inputs if model_input.layout), None)
    layout = (image.layout or "") if image else ""
    sizes = dict(zip(layout, feed[image.name].shape, strict=True)) if image else {}
    return Example(
        outputs={name: array for name, array in results.items() if name in network.outputs},
        layout=layout,
        image_size=(sizes["w"], sizes["h"]) if sizes else None,
        anchors=recipe.anchors or stored_anchors(network),
        ends_in_softmax=any(node.op == "Softmax" for node in network.nodes[-3:]),
        metadata=metadata,
        inputs=feed,
        image_input=image,
        class_counts=class_counts(network),
        properties=network.metadata,
        names=recipe.names,
        output_range=recipe.output_range,
    )


def data_yaml(recipe: Recipe) -> DataYaml | None:
    """Return the data.yaml that describes the report's samples, if there is one."""
    paths = (recipe.labels, recipe.eval_dataset, recipe.dataset)
    return next((read_data_yaml(path) for path in paths if path and is_yaml(path)), None)


def read_labels(
    task: Task, recipe: Recipe, split: DataSplit, data: DataYaml | None
) -> Mapping[str, Any] | None:
    """Return the ground truth of the report's samples by name, or None if there is none."""
    samples = split.listed
    if recipe.no_labels:
        return None
    if recipe.labels:
        _check_numbering(recipe.labels, task, samples, data)
        if data and _are_masks_of(data, recipe.labels, task, samples):
            return task.read_labels(data.file, samples)
        return task.read_labels(recipe.labels, samples)
    if any(each.truth and (task.takes_any_label or each.label is None) for each in samples):
        return _given_labels(task, recipe, samples)
    found = _find_labels(task, recipe, split, data)
    try:
        labels = task.read_labels(found, samples)
    except QuantkitError as error:
        if not (found or isinstance(error, UnclearListLabelsError)):
            raise
        are_meant = is_yaml(found) if found else recipe.task
        if are_meant:
            raise QuantkitError(f"{error} {NO_LABELS}") from error
        # What merely lies near the samples may not be meant for this model.
        _do_without_labels(recipe, f"the labels in {found or 'the list'}", str(error))
        return None
    if found and not is_yaml(found):
        log.info("labels are taken from %s; --no-labels compares with the float model", found)
    return labels


def check_usual_anchors(
    task: Task, labels: Mapping[str, Any], model: UserModel, samples: Samples
) -> None:
    """Heads whose anchors are unknown are decoded with COCO's. Their boxes must then fit."""
    if not (isinstance(task, Detection) and task.postprocessing().lacks_anchors):
        return
    session, ratios = Session(model.network), list[float]()
    for sample in samples.split(ANCHOR_SAMPLES)[0].items:
        found, placement = task.predict(session.run(sample.load()))[0], sample.placement()
        boxes = found.boxes[found.scores >= TRUTH_SCORE]
        ratios += _ratios(placement.to_image(boxes) if placement else boxes, labels[sample.name])
    if not ratios or np.median(ratios) > LARGEST_RATIO:
        raise QuantkitError(
            f"{model.path} does not hold the anchors of its heads, and the labels do not "
            "confirm YOLOv5's usual ones, so the mAP would be wrong. Give --anchors, or the whole "
            f"model with --outputs. {NO_LABELS}"
        )


@dataclass(frozen=True)
class _GivenLabels(Mapping[str, Any]):
    """The labels from Python by sample name. Each is loaded when it is needed."""

    task: Task
    truths: Mapping[str, Truth | None]

    def __getitem__(self, name: str) -> Any:
        truth = self.truths[name]
        with located(name):
            if truth is None:
                raise QuantkitError("has no label, though others do. Give all or none.")
            return self.task.given_label(truth.load())

    def __iter__(self) -> Iterator[str]:
        return iter(self.truths)

    def __len__(self) -> int:
        return len(self.truths)


def _given_labels(
    task: Task, recipe: Recipe, samples: Sequence[Sample]
) -> Mapping[str, Any] | None:
    task.read_labels(None, samples)  # It checks that the task is ready.
    labels = _GivenLabels(task, {sample.name: sample.truth for sample in samples})
    try:
        for name in labels:
            labels[name]
    except QuantkitError as error:
        _do_without_labels(recipe, "the given labels", str(error))
        return None
    return labels


def _has_labels(recipe: Recipe, model: UserModel, samples: DataSplit) -> bool:
    path = samples.report_path
    sizes = {array.size for array in model.reference.expected[0].values()}
    is_by_class = path and split_of(path) and len(folder_names(path)) in sizes
    if recipe.labels or is_by_class or any(s.label is not None for s in samples.listed):
        return True
    first = samples.listed[0].truth
    values = np.asarray(first.load() if first else None)
    return values.dtype.kind in "biuf" and bool((values % 1 == 0).all())  # Others are no classes.


def _name_classes(
    task: Task | None,
    recipe: Recipe,
    metadata: ModelMetadata,
    folder: Path | None,
    data: DataYaml | None,
) -> None:
    """Take the names from --names, or else the model's metadata, or else the dataset."""
    if isinstance(task, Detection) and not task.class_count:
        _count_classes(task, recipe.names, data)
    elif recipe.names:
        if not (task and task.class_count):
            raise QuantkitError("--names needs a task that has classes. Give --task.")
        task.class_names = read_class_names(recipe.names, task.class_count)
    elif task and task.class_count and len(metadata.names) == task.class_count:
        task.class_names = metadata.names
    elif task and task.class_count and not recipe.no_labels:
        names = _names_in_dataset(task, recipe.labels or folder, data)
        task.class_names = names or task.class_names


def _count_classes(task: Detection, names: Path | None, data: DataYaml | None) -> None:
    """An end-to-end head does not show its number of classes, so take it from their names."""
    if names:
        task.class_names = read_class_names(names)
        task.class_count = len(task.class_names)
    elif data:
        task.class_names, task.class_count = data.names, data.classes


def _names_in_dataset(task: Task, folder: Path | None, data: DataYaml | None) -> Sequence[str]:
    """Return the dataset's names, if they are as many as the model's classes."""
    if data and len(data.names) == task.class_count:
        return data.names
    if folder and isinstance(task, Classification):
        return names_in_class_order(folder, task.class_count)
    return ()


def _do_without_labels(recipe: Recipe, labels: str, cause: str) -> None:
    """Say that the metric is agreement with float. A limit may have been meant for accuracy."""
    if recipe.max_drop is not None:
        raise QuantkitError(f"--max-drop cannot be judged on {labels}: {cause} {NO_LABELS}")
    log.warning("The task compares with float, not with %s: %s", labels, cause)


def _check_parts_of_files(task: Task, labels: Mapping[str, Any], samples: Sequence[Sample]) -> None:
    """A class holds for each clip or frame of a file. Its transcript or boxes do not."""
    shared: list[Sample] = []
    if isinstance(task, TextRecognition):
        clips = [each for each in samples if any(part.clips > 1 for part in each.parts)]
        pairs = (pair for pair in pairwise(clips) if pair[0].origin == pair[1].origin)
        shared = [one for one, other in pairs if labels[one.name] == labels[other.name] != ""]
    elif isinstance(task, Detection):
        shared = [each for each in samples if each.origin]
    if shared:
        raise QuantkitError(
            f"{shared[0].file}: gives several clips or frames, and its label cannot be that of "
            f"each. Save each one as a file with its own label. {NO_LABELS}"
        )


def _check_numbering(
    labels: Path, task: Task, samples: Sequence[Sample], data: DataYaml | None
) -> None:
    """Refuse a folder of YOLO files whose class numbers may be the dataset's or the model's."""
    names = tuple(task.class_names)
    if not (isinstance(task, Detection) and data and names and os.path.isdir(labels)):
        return
    files = find_in_folder(labels, samples, ".txt")
    if data.names != names[: len(data.names)] and any(files) and not find_class_list(files):
        raise QuantkitError(
            f"{labels}: it is unclear whether its class numbers are the model's, or those of the "
            f"other `names` in {data.file}. Give --labels that file, or list the labels' classes "
            f"in {labels / 'classes.txt'}."
        )


def _are_masks_of(data: DataYaml, folder: Path, task: Task, samples: Sequence[Sample]) -> bool:
    """Return whether --labels names the masks for which the dataset has a `label_mapping`."""
    if not (isinstance(task, Segmentation) and data.label_mapping):
        return False
    [mask] = find_masks_beside(data, samples[:1])
    return bool(mask and real_path(mask.parent).is_relative_to(real_path(folder)))


def _find_labels(
    task: Task, recipe: Recipe, split: DataSplit, data: DataYaml | None
) -> Path | None:
    samples, source = split.listed, split.report_path
    if isinstance(task, Classification | Retrieval):
        return source if source and len(folder_names(source)) > 1 else None
    if isinstance(task, Segmentation) and data:
        if any(find_masks_beside(data, samples)):
            return data.file
        cause = f"no image has a mask. {mask_place(data)} Give --labels if they are elsewhere."
        _do_without_labels(recipe, f"the labels of {data.file}", cause)
    if not isinstance(task, Detection):
        return None
    files = [file for file in find_beside(samples) if file]
    if not data:
        return common_folder(files) if 2 * len(files) > len(samples) else None
    if not files:
        _do_without_labels(
            recipe,
            f"the labels of {data.file}",
            "no image has a label file. Those of images/val/1.jpg belong in labels/val/1.txt; "
            "give --labels if they are elsewhere.",
        )
    return data.file if files else None


def _ratios(boxes: Array, truth: Objects) -> Iterator[float]:
    """Compare each box with the label that has its centre, which does not depend on the anchors."""
    centres = (truth.boxes[:, :2] + truth.boxes[:, 2:]) / 2
    sides = (truth.boxes[:, 2:] - truth.boxes[:, :2]).clip(1)
    if not len(centres):
        return
    for box in boxes:
        offsets = np.abs((box[:2] + box[2:]) / 2 - centres) / sides
        nearest = offsets.max(axis=1).argmin()
        if offsets[nearest].max() < 1 / 4:
            ratio = (box[2:] - box[:2]).clip(1) / sides[nearest]
            yield float(max(*ratio, *1 / ratio))
