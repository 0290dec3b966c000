"""Semantic segmentation, measured by mean intersection over union (mIoU)."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.tasks.mask_labels import IGNORED, find_masks, read_mask
from quantkit.tasks.mask_pictures import encode_mask
from quantkit.tasks.results import Answer
from quantkit.tasks.task import Example, Task, UnsupportedOutputsError, only_output
from quantkit.utils.arrays import Array, Feed

EXPECTED_OUTPUTS = "one output of [batch, classes, height, width], or with the classes last"


class Segmentation(Task):
    name = "segmentation"

    def __init__(self, example: Example) -> None:
        self._output, scores = only_output(example.outputs, EXPECTED_OUTPUTS)
        channels_last = example.layout.endswith("c")
        self._axis = -1 if channels_last else 0
        if scores.ndim != 4 or min(scores.shape[1:3] if channels_last else scores.shape[2:]) < 2:
            raise UnsupportedOutputsError(EXPECTED_OUTPUTS)
        self.class_count = max(scores[0].shape[self._axis], 2)
        # An output with a single channel holds either probabilities or logits.
        self._threshold = 0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0

    def predict(self, outputs: Feed) -> Array:
        scores = np.moveaxis(outputs[self._output][0], self._axis, 0)
        return np.asarray(
            scores[0] > self._threshold if len(scores) == 1 else scores.argmax(0), int
        )

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, Path] | None:
        return find_masks(path, samples, self.class_count) if path else None

    def score_sample(
        self, prediction: Array, truth: Array | Path, placement: Placement | None
    ) -> Array:
        if isinstance(truth, Path):
            truth = read_mask(truth, self.class_count, prediction.shape, placement)
        counted = truth != IGNORED
        predicted, true = prediction[counted], truth[counted]
        intersections, *sizes = (
            np.bincount(a, minlength=self.class_count)
            for a in (predicted[predicted == true], predicted, true)
        )
        return np.stack([intersections, sizes[0] + sizes[1] - intersections, sizes[1]])

    def metrics(self, sample_scores: Sequence[Array], repeats: Array) -> dict[str, Array]:
        intersections, unions, _ = np.einsum("bs,skc->kbc", repeats, np.stack(sample_scores))
        return {
            "mIoU": 100 * (intersections / unions.clip(1)).sum(axis=1) / (unions > 0).sum(axis=1)
        }

    def by_class(self, sample_scores: Sequence[Array]) -> dict[int, tuple[int, float]]:
        intersections, unions, pixels = np.sum(sample_scores, axis=0)
        return {
            int(i): (int(pixels[i]), 100 * intersections[i] / unions[i])
            for i in np.flatnonzero(pixels)
        }

    def chance_value(self, metric: str) -> float:
        """Return the mIoU of random answers, if all classes are equally common."""
        return 100 / (2 * self.class_count - 1)

    def show(self, prediction: Array, placement: Placement | None) -> Answer:
        fractions = np.bincount(prediction.ravel()) / prediction.size
        largest = [index for index in np.argsort(-fractions)[:3] if fractions[index]]
        return Answer.ranking(
            ((self.class_name(index), f"{fractions[index]:.1%}") for index in largest),
            mask=encode_mask(prediction, placement),
            mask_classes=[int(index) for index in largest],
        )
