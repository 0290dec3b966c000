"""COCO average precision (Lin et al. 2014), where each image may count any number of times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.tasks.detection.labels import Objects
from quantkit.utils.arrays import Array

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """One image's detections, best first, marked as true or false at each IoU threshold."""

    classes: Array
    scores: Array
    hits: Array  # true positives, as IoU thresholds x detections
    misses: Array  # false positives; a detection in a crowd region is neither true nor false
    true_classes: Array  # the class of each ground-truth object


def intersection_areas(boxes: Array, others: Array) -> Array:
    """Return the area of the intersection of each of `boxes` with each of `others`."""
    bottom_right = np.minimum(boxes[:, None, 2:], others[:, 2:])
    top_left = np.maximum(boxes[:, None, :2], others[:, :2])
    return np.asarray((bottom_right - top_left).clip(0).prod(axis=-1))


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=-1))


def match(boxes: Array, classes: Array, scores: Array, truth: Objects) -> Matches:
    """Match each detection in turn to the unmatched object of its class with the highest IoU."""
    intersections, box_areas = intersection_areas(boxes, truth.boxes), areas(boxes)[:, None]
    unions = np.where(truth.crowds, box_areas, box_areas + areas(truth.boxes) - intersections)
    ious = intersections / unions.clip(1e-9) * (classes[:, None] == truth.classes)
    hits = np.zeros((len(IOU_THRESHOLDS), len(boxes)), bool)
    unmatched = np.tile(~truth.crowds, (len(IOU_THRESHOLDS), 1))
    for index in np.flatnonzero(ious.max(axis=1, initial=0) >= IOU_THRESHOLDS[0]):
        unmatched_ious = ious[index] * unmatched
        hits[:, index] = is_hit = unmatched_ious.max(axis=1) >= IOU_THRESHOLDS
        unmatched[is_hit, unmatched_ious.argmax(axis=1)[is_hit]] = False
    in_crowd = (ious * truth.crowds).max(axis=1, initial=0) >= IOU_THRESHOLDS[:, None]
    return Matches(classes, scores, hits, ~hits & ~in_crowd, truth.classes[~truth.crowds])


def average_precision(images: Sequence[Matches], repeats: Array) -> Array:
    """Return the AP for each row of `repeats` and each IoU threshold.

    A row of `repeats` says how often each image counts. The AP is the mean over the classes that
    have ground-truth objects.
    """
    sums, present = np.zeros((len(repeats), len(IOU_THRESHOLDS))), np.zeros((len(repeats), 1))
    for _, objects, precisions in class_precisions(images, repeats):
        sums += precisions
        present += objects > 0
    with np.errstate(invalid="ignore"):
        return sums / present


def class_precisions(
    images: Sequence[Matches], repeats: Array
) -> Iterator[tuple[int, Array, Array]]:
    """Yield each true class, with its number of objects and its APs for each row of `repeats`."""
    classes, scores, hits, misses, true_classes = (
        np.concatenate(part, axis=-1)
        for part in zip(*(vars(m).values() for m in images), strict=True)
    )
    image = np.repeat(np.arange(len(images)), [len(m.scores) for m in images])
    true_image = np.repeat(np.arange(len(images)), [len(m.true_classes) for m in images])
    for class_id in np.unique(true_classes):
        objects = repeats[:, true_image[true_classes == class_id]].sum(axis=1, keepdims=True)
        ranked = np.flatnonzero(classes == class_id)
        ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
        counts = repeats[:, image[ranked]]
        sums = np.zeros((len(repeats), len(IOU_THRESHOLDS)))
        for level, (hit, miss) in enumerate(zip(hits[:, ranked], misses[:, ranked], strict=True)):
            true_positives = counts[:, hit].cumsum(axis=1)
            false_positives = (counts * miss).cumsum(axis=1)[:, hit]
            precision = true_positives / (true_positives + false_positives).clip(1e-9)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(RECALLS, true_positives / objects.clip(1), side="right")
            sums[:, level] += (envelope * np.diff(reached, prepend=0)).sum(axis=1) / len(RECALLS)
        yield int(class_id), objects, sums
