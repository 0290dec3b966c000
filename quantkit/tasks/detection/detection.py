"""COCO mAP of a detector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.tasks.detection.average_precision import (
    Matches,
    areas,
    average_precision,
    match,
    shared_areas,
)
from quantkit.tasks.detection.decoding import DecoderFactory
from quantkit.tasks.detection.labels import Objects, read_objects
from quantkit.tasks.results import Answer, Box
from quantkit.tasks.task import Example, MisfitError, Task
from quantkit.utils.arrays import Array, Feed
from quantkit.utils.units import count_text

# As detectors are usually evaluated.
LEAST_SCORE, MOST_CANDIDATES, SUPPRESSED_OVERLAP, MOST_DETECTIONS = 0.001, 3000, 0.6, 100
CONFIDENT = 0.25


@dataclass(frozen=True)
class Detections:
    boxes: Array  # in the input's pixels; the best first
    classes: Array
    scores: Array


class Detection(Task):
    def __init__(self, example: Example, make_decoder: DecoderFactory) -> None:
        if example.image_size is None:
            raise MisfitError("an image input")
        self._decode = make_decoder(example.outputs, example.image_size, example.anchors)
        self._classes = self._decode(example.outputs)[1].shape[1]

    def answer(self, outputs: Feed) -> Detections:
        boxes, scores = self._decode(outputs)
        rows, classes = np.nonzero(scores > LEAST_SCORE)
        best = np.argsort(-scores[rows, classes], kind="stable")[:MOST_CANDIDATES]
        rows, classes = rows[best], classes[best]
        kept = _suppress(boxes[rows].astype(float), classes)
        return Detections(boxes[rows[kept]], classes[kept], scores[rows[kept], classes[kept]])

    def as_truth(self, answer: Detections) -> Detections:
        sure = answer.scores >= CONFIDENT
        return Detections(answer.boxes[sure], answer.classes[sure], answer.scores[sure])

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, Objects] | None:
        return read_objects(path, samples, self._classes) if path else None

    def grade(
        self, answer: Detections, truth: Objects | Detections, at: Placement | None
    ) -> Matches:
        if isinstance(truth, Detections):
            truth, at = Objects(truth.boxes, truth.classes, np.zeros(len(truth.boxes), bool)), None
        return match(
            at.to_image(answer.boxes) if at else answer.boxes, answer.classes, answer.scores, truth
        )

    def metrics(self, grades: Sequence[Matches], repeats: Array) -> dict[str, Array]:
        precisions = 100 * average_precision(grades, repeats)
        return {"mAP": precisions.mean(axis=1), "AP50": precisions[:, 0]}

    def show(self, answer: Detections, at: Placement | None) -> Answer:
        sure = self.as_truth(answer)
        corners = at.to_image(sure.boxes) / (at.size * 2) if at else np.zeros((0, 4))
        boxes = [
            Box(corners=tuple(np.nan_to_num(box).round(4).tolist()), label=f"{kind}: {score:.2f}")
            for box, kind, score in zip(corners, sure.classes, sure.scores, strict=False)
        ]
        return Answer(text=count_text(len(sure.boxes), "object"), boxes=boxes)


def _suppress(boxes: Array, classes: Array) -> list[int]:
    """Non-maximum suppression within each class."""
    kept: list[int] = []
    left, sizes = np.arange(len(boxes)), areas(boxes)
    while len(left) and len(kept) < MOST_DETECTIONS:
        kept.append(best := left[0])
        left = left[1:]
        rivals = np.flatnonzero(classes[left] == classes[best])
        [shared] = shared_areas(boxes[best, None], boxes[left[rivals]])
        overlaps = shared / (sizes[best] + sizes[left[rivals]] - shared).clip(1e-9)
        left = np.delete(left, rivals[overlaps > SUPPRESSED_OVERLAP])
    return kept
