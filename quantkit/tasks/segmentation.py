"""Semantic segmentation, measured by mean intersection over union (mIoU)."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.tasks.batches import batch_size, check_one_item
from quantkit.tasks.mask_labels import IGNORED, MaskFile, find_masks, read_mask
from quantkit.tasks.mask_pictures import encode_mask
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in
from quantkit.tasks.results import Answer
from quantkit.tasks.task import Example, Task, UnsupportedOutputsError, only_output
from quantkit.utils.arrays import Array, Feed

EXPECTED_OUTPUTS = (
    "one output of [batch, classes, height, width], with the classes first or last, "
    "or the class ids of its ArgMax"
)


class Segmentation(Task):
    """A prediction is the class of each cell, as [batch, height, width]."""

    name = "segmentation"

    def __init__(self, example: Example) -> None:
        self._output, scores = only_output(example.outputs, EXPECTED_OUTPUTS)
        self._axis = -1 if example.layout.endswith("c") else 1
        self._has_ids = self._output in example.class_counts
        if self._has_ids:
            self.class_count = example.class_counts[self._output]
        elif scores.ndim == 4:
            self.class_count = max(scores.shape[self._axis], 2)
        if self.class_count < 2:
            raise UnsupportedOutputsError(EXPECTED_OUTPUTS)
        # An output with a single channel holds either probabilities or logits.
        self._threshold = 0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0
        self._batch = batch_size(example)
        self._shape, self._sides = scores.shape, self.predict(example.outputs).shape[1:]
        if len(self._sides) != 2 or min(self._sides) < 2:
            raise UnsupportedOutputsError(EXPECTED_OUTPUTS)

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        return bool(example.class_counts and example.layout and example.has_labels)

    def _describe(self) -> Postprocessing:
        positions, (rows, columns) = positions_in(self._shape), self._sides
        positions = (
            positions[..., None] if self._has_ids else np.moveaxis(positions, self._axis, -1)
        )
        table = ValueTable.at(
            positions.reshape(-1, positions.shape[-1])[: rows * columns],
            holds="classes" if self._has_ids else "scores",
            output=self._output,
            columns=columns,
        )
        is_binary = not self._has_ids and table.channels == 1
        threshold = self._threshold if is_binary else None
        return Postprocessing.of_one(table, self._shape, score_threshold=threshold)

    def predict(self, outputs: Feed) -> Array:
        if self._has_ids:
            ids = np.squeeze(outputs[self._output]).astype(int)
            return ids if self._batch > 1 else ids[None]
        scores = np.moveaxis(outputs[self._output], self._axis, 0)
        return np.asarray(
            scores[0] > self._threshold if len(scores) == 1 else scores.argmax(0), int
        )

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, MaskFile] | None:
        if not path:
            return None
        check_one_item(samples, self._batch)
        return find_masks(path, samples, self.class_count)

    def score_sample(
        self, prediction: Array, truth: Array | MaskFile, placement: Placement | None
    ) -> Array:
        if isinstance(truth, MaskFile):
            prediction = prediction[0]  # The rest of a labelled batch are copies.
            truth = read_mask(truth, self.class_count, prediction.shape, placement)
        counted = truth != IGNORED
        predicted, true = prediction[counted], truth[counted]
        intersections, *sizes = (
            np.bincount(a, minlength=self.class_count)
            for a in (predicted[predicted == true], predicted, true)
        )
        return np.stack([intersections, sizes[0] + sizes[1] - intersections, sizes[1]])

    def metrics(self, sample_scores: Sequence[Array], repeats: Array) -> dict[str, Array]:
        """Average over the classes in the truth, so that both models get the same ones."""
        intersections, unions, pixels = np.einsum("bs,skc->kbc", repeats, np.stack(sample_scores))
        return {
            "mIoU": 100 * (intersections / unions.clip(1)).sum(axis=1) / (pixels > 0).sum(axis=1)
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
        fractions = np.bincount(prediction[0][prediction[0] != IGNORED]) / prediction[0].size
        largest = [index for index in np.argsort(-fractions)[:3] if fractions[index]]
        return Answer.ranking(
            ((self.class_name(index), f"{fractions[index]:.1%}") for index in largest),
            mask=encode_mask(prediction[0], placement),
            mask_classes=[int(index) for index in largest],
        )

    def show_label(self, label: MaskFile, placement: Placement | None) -> Answer:
        classes = read_mask(label, self.class_count, self._sides, placement)
        return self.show(classes[None], placement)
