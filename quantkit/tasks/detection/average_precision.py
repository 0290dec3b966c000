"""COCO's average precision, for any weighting of the images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.tasks.detection.labels import Objects
from quantkit.utils.arrays import Array

OVERLAPS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """One image's detections, best first, and what each was at each least overlap."""

    classes: Array
    scores: Array
    hits: Array  # overlaps x detections
    misses: Array  # neither, if it lies in a crowd
    wanted: Array  # the class of each true object


def shared_areas(boxes: Array, others: Array) -> Array:
    far, near = (
        np.minimum(boxes[:, None, 2:], others[:, 2:]),
        np.maximum(boxes[:, None, :2], others[:, :2]),
    )
    return np.asarray((far - near).clip(0).prod(axis=-1))


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=-1))


def match(boxes: Array, classes: Array, scores: Array, truth: Objects) -> Matches:
    """Each detection in turn takes the free object of its class that it overlaps most."""
    shared, own = shared_areas(boxes, truth.boxes), areas(boxes)[:, None]
    joined = np.where(truth.crowds, own, own + areas(truth.boxes) - shared)
    overlaps = shared / joined.clip(1e-9) * (classes[:, None] == truth.classes)
    hits = np.zeros((len(OVERLAPS), len(boxes)), bool)
    free = np.tile(~truth.crowds, (len(OVERLAPS), 1))
    for index in np.flatnonzero(overlaps.max(axis=1, initial=0) >= OVERLAPS[0]):
        open_overlaps = overlaps[index] * free
        hits[:, index] = found = open_overlaps.max(axis=1) >= OVERLAPS
        free[found, open_overlaps.argmax(axis=1)[found]] = False
    in_crowd = (overlaps * truth.crowds).max(axis=1, initial=0) >= OVERLAPS[:, None]
    return Matches(classes, scores, hits, ~hits & ~in_crowd, truth.classes[~truth.crowds])


def average_precision(images: Sequence[Matches], repeats: Array) -> Array:
    """For each row of `repeats` and each least overlap, the mean over the classes present."""
    classes, scores, hits, misses, wanted = (
        np.concatenate(part, axis=-1)
        for part in zip(*(vars(m).values() for m in images), strict=True)
    )
    image = np.repeat(np.arange(len(images)), [len(m.scores) for m in images])
    wanted_in = np.repeat(np.arange(len(images)), [len(m.wanted) for m in images])
    sums, present = (
        np.zeros((len(repeats), len(OVERLAPS))),
        np.zeros((len(repeats), 1)),
    )
    for kind in np.unique(wanted):
        objects = repeats[:, wanted_in[wanted == kind]].sum(axis=1, keepdims=True)
        own = np.flatnonzero(classes == kind)
        own = own[np.argsort(-scores[own], kind="stable")]
        counts = repeats[:, image[own]]
        present += objects > 0
        for level, (hit, miss) in enumerate(zip(hits[:, own], misses[:, own], strict=True)):
            right, wrong = counts[:, hit].cumsum(axis=1), (counts * miss).cumsum(axis=1)[:, hit]
            precision = right / (right + wrong).clip(1e-9)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(RECALLS, right / objects.clip(1), side="right")
            sums[:, level] += (envelope * np.diff(reached, prepend=0)).sum(axis=1) / len(RECALLS)
    with np.errstate(invalid="ignore"):
        return sums / present
