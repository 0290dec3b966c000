"""Object detection, measured by COCO mAP."""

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
    class_precisions,
    intersection_areas,
    match,
)
from quantkit.tasks.detection.decoding import DecoderFactory
from quantkit.tasks.detection.labels import Objects, read_objects
from quantkit.tasks.results import Answer, Box
from quantkit.tasks.task import Example, Task, UnsupportedOutputsError
from quantkit.utils.arrays import Array, Feed
from quantkit.utils.units import count_text

# These are the usual settings for evaluating a detector.
SCORE_THRESHOLD, MOST_CANDIDATES, NMS_IOU, MOST_DETECTIONS = 0.001, 3000, 0.6, 100
TRUTH_SCORE = 0.25  # without labels, float detections with this score or more are the ground truth


@dataclass(frozen=True)
class Detections:
    """One image's detections after non-maximum suppression, best first."""

    boxes: Array  # in pixels of the model's input
    classes: Array
    scores: Array


class Detection(Task):
    """Base class of the detection tasks. A subclass supplies the decoder for its head."""

    def __init__(self, example: Example, make_decoder: DecoderFactory) -> None:
        if example.image_size is None:
            raise UnsupportedOutputsError("an image input")
        self._decode = make_decoder(example.outputs, example.image_size, example.anchors)
        self.class_count = self._decode(example.outputs)[1].shape[1]

    def predict(self, outputs: Feed) -> Detections:
        boxes, scores = self._decode(outputs)
        rows, classes = np.nonzero(scores > SCORE_THRESHOLD)
        best = np.argsort(-scores[rows, classes], kind="stable")[:MOST_CANDIDATES]
        rows, classes = rows[best], classes[best]
        kept = _suppress(boxes[rows].astype(float), classes)
        return Detections(boxes[rows[kept]], classes[kept], scores[rows[kept], classes[kept]])

    def as_truth(self, prediction: Detections) -> Detections:
        confident = prediction.scores >= TRUTH_SCORE
        return Detections(
            prediction.boxes[confident], prediction.classes[confident], prediction.scores[confident]
        )

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, Objects] | None:
        return read_objects(path, samples, self.class_count) if path else None

    def score_sample(
        self, prediction: Detections, truth: Objects | Detections, placement: Placement | None
    ) -> Matches:
        if isinstance(truth, Detections):
            truth, placement = (
                Objects(truth.boxes, truth.classes, np.zeros(len(truth.boxes), bool)),
                None,
            )
        return match(
            placement.to_image(prediction.boxes) if placement else prediction.boxes,
            prediction.classes,
            prediction.scores,
            truth,
        )

    def metrics(self, sample_scores: Sequence[Matches], repeats: Array) -> dict[str, Array]:
        precisions = 100 * average_precision(sample_scores, repeats)
        return {"mAP": precisions.mean(axis=1), "AP50": precisions[:, 0]}

    def by_class(self, sample_scores: Sequence[Matches]) -> dict[int, tuple[int, float]]:
        return {
            class_id: (int(objects[0, 0]), 100 * precisions.mean())
            for class_id, objects, precisions in class_precisions(
                sample_scores, np.ones((1, len(sample_scores)))
            )
        }

    def show(self, prediction: Detections, placement: Placement | None) -> Answer:
        confident, names = self.as_truth(prediction), self.class_names or range(self.class_count)
        corners = (
            placement.to_image(confident.boxes) / (placement.size * 2)
            if placement
            else np.zeros((0, 4))
        )
        boxes = [
            Box(
                corners=tuple(np.nan_to_num(box).round(4).tolist()),
                label=f"{names[class_id]}: {score:.2f}",
            )
            for box, class_id, score in zip(
                corners, confident.classes, confident.scores, strict=False
            )
        ]
        return Answer(text=count_text(len(confident.boxes), "object"), boxes=boxes)


def _suppress(boxes: Array, classes: Array) -> list[int]:
    """Run non-maximum suppression within each class, and return the indices that are kept."""
    kept: list[int] = []
    remaining, sizes = np.arange(len(boxes)), areas(boxes)
    while len(remaining) and len(kept) < MOST_DETECTIONS:
        kept.append(best := remaining[0])
        remaining = remaining[1:]
        same_class = np.flatnonzero(classes[remaining] == classes[best])
        [intersections] = intersection_areas(boxes[best, None], boxes[remaining[same_class]])
        ious = intersections / (sizes[best] + sizes[remaining[same_class]] - intersections).clip(
            1e-9
        )
        remaining = np.delete(remaining, same_class[ious > NMS_IOU])
    return kept
