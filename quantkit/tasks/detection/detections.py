"""What a detector finds in one image."""

from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from quantkit.utils.arrays import Array

# These are the usual settings for evaluating a detector.
SCORE_THRESHOLD, MOST_CANDIDATES = 0.001, 3000
OBJECT_SCORE = 0.1


@dataclass(frozen=True)
class Detections:
    """One image's detections, best first, in pixels of the model's input."""

    boxes: Array  # left, top, right, bottom; of an oriented box, before it is turned
    classes: Array
    scores: Array
    extras: Array | None = None  # each one's mask coefficients, keypoints or angle, as a row
    prototypes: Array | None = None  # that the coefficients mix, as [prototypes, height, width]

    def take(self, index: Array) -> Self:
        return replace(
            self,
            boxes=self.boxes[index],
            classes=self.classes[index],
            scores=self.scores[index],
            extras=None if self.extras is None else self.extras[index],
        )


def sees_object(scores: Array) -> Array:
    """Mark the scores that may be an object's. The best is one, so that there is a figure."""
    return np.asarray(scores >= min(OBJECT_SCORE, scores.max()))


def best_candidates(scores: Array) -> tuple[Array, Array, Array]:
    """Return the row, the class and the value of the best scores in [rows, classes], best first."""
    rows, classes = np.nonzero(scores > SCORE_THRESHOLD)
    values = scores[rows, classes]
    best = np.argsort(-values, kind="stable")[:MOST_CANDIDATES]
    return rows[best], classes[best], values[best]
