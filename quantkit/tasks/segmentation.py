"""Semantic segmentation, measured by mean intersection over union (mIoU)."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from quantkit.arrays import Array, Feed
from quantkit.data.datasets import is_yaml, read_data_yaml
from quantkit.data.images import THUMBNAIL_SIDE, Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.mask_files import (
    IGNORED,
    WHITE,
    MaskFile,
    find_dataset_masks,
    find_masks,
    read_class_map,
)
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in
from quantkit.tasks.results import Answer
from quantkit.tasks.task import (
    ClassScore,
    Example,
    Task,
    UnsupportedOutputsError,
    batch_size,
    check_one_item,
    only_output,
)

UNSEEN = -1  # the class of the pixels that were cropped away before the model saw the image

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
        elif example.metadata.task == "semantic" and scores.dtype.kind in "iu":
            # With one class, Ultralytics exports a comparison, and no ArgMax.
            self._has_ids, self.class_count = True, len(example.metadata.names)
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
        classes = scores[0] > self._threshold if len(scores) == 1 else scores.argmax(0)
        return np.asarray(classes, int)

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, MaskFile] | None:
        if not path:
            return None
        check_one_item(samples, self._batch)
        if is_yaml(path):
            return find_dataset_masks(read_data_yaml(path), samples, self)
        return find_masks(path, samples, self.class_count)

    def given_label(self, value: object) -> Array:
        """Take a mask of the whole input. 255 and negative numbers mark ignored pixels."""
        mask = np.squeeze(np.asarray(value))
        if mask.ndim == 2 and mask.dtype.kind in "biuf" and (mask == mask.astype(int)).all():
            mask = mask.astype(int)
            mask[(mask < 0) | ((mask == WHITE) & (self.class_count <= WHITE))] = IGNORED
            if mask.max() < self.class_count:
                rows, columns = map(_centres, self._sides)
                cells = _classes_at(mask, rows, columns, IGNORED)
                return np.broadcast_to(cells, (self._batch, *cells.shape))
        raise QuantkitError(
            f"its label is not a mask of {self.class_count} classes. Give [height, width] of class "
            "numbers."
        )

    def score_sample(
        self, prediction: Array, truth: Array | MaskFile, placement: Placement | None
    ) -> Array:
        """Return three rows with a count for each class: intersection, union and true pixels."""
        if isinstance(truth, MaskFile):
            prediction = prediction[0]  # The rest of a labelled batch are copies.
            truth = read_mask(truth, self.class_count, prediction.shape, placement)
        counted = truth != IGNORED
        predicted, true = prediction[counted], truth[counted]
        count = partial(np.bincount, minlength=self.class_count)
        intersections, pixels = count(predicted[predicted == true]), count(true)
        return np.stack([intersections, count(predicted) + pixels - intersections, pixels])

    def metrics(self, sample_scores: Sequence[Array], repeats: Array) -> dict[str, Array]:
        """Average over the classes in the truth, so that both models get the same ones."""
        intersections, unions, pixels = np.einsum("bs,skc->kbc", repeats, np.stack(sample_scores))
        ious = intersections / unions.clip(1)
        return {"mIoU": 100 * ious.sum(axis=1) / (pixels > 0).sum(axis=1)}

    def by_class(self, sample_scores: Sequence[Array]) -> dict[int, ClassScore]:
        intersections, unions, pixels = np.sum(sample_scores, axis=0)
        return {
            int(i): ClassScore(int(pixels[i]), 100 * intersections[i] / unions[i])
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

    def show_label(self, label: MaskFile | Array, placement: Placement | None) -> Answer:
        if isinstance(label, MaskFile):
            classes = read_mask(label, self.class_count, self._sides, placement)
        else:
            classes = label[0]
        return self.show(classes[None], placement)


def read_mask(
    file: MaskFile, classes: int, shape: tuple[int, ...], placement: Placement | None
) -> Array:
    """Return the class at the centre of each output cell, or IGNORED in the padding."""
    rows, columns = _centres(shape[0]), _centres(shape[1])
    if placement:
        columns = (columns * placement.canvas[0] - placement.corner[0]) / placement.resized[0]
        rows = (rows * placement.canvas[1] - placement.corner[1]) / placement.resized[1]
    return _classes_at(read_class_map(file, classes), rows, columns, IGNORED)


def encode_mask(classes: Array, placement: Placement | None) -> str:
    """Return a mask as the report stores it, which lies exactly over the thumbnail.

    That is a 16-bit PNG in base64, in which each pixel holds its class plus 1.
    """
    at = placement or Placement.whole((classes.shape[1], classes.shape[0]))
    shrink = min(THUMBNAIL_SIDE / max(at.size), 1)

    def on_canvas(axis: int) -> Array:
        centres = _centres(max(round(at.size[axis] * shrink), 1))
        return np.asarray((centres * at.resized[axis] + at.corner[axis]) / at.canvas[axis])

    seen = _classes_at(classes, on_canvas(1), on_canvas(0), UNSEEN)
    return png_text((seen + 1).astype(np.uint16))


def decode_mask(text: str) -> Array:
    """Return the class of each pixel."""
    with Image.open(io.BytesIO(base64.b64decode(text))) as image:
        return np.asarray(np.array(image, int) - 1)


def png_text(pixels: Array) -> str:
    """Return the pixels as a PNG in base64."""
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()


def _centres(cells: int) -> Array:
    """Return the centre of each cell, as a fraction of the side."""
    return (np.arange(cells) + 0.5) / cells


def _classes_at(mask: Array, rows: Array, columns: Array, outside: int) -> Array:
    """Look a mask up at these fractions of its height and of its width."""
    indices = [
        np.floor(fractions * size).astype(int).clip(-1, size) + 1
        for fractions, size in zip((rows, columns), mask.shape, strict=True)
    ]
    return np.asarray(np.pad(mask, 1, constant_values=outside)[np.ix_(*indices)])
