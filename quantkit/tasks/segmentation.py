"""Semantic segmentation, measured by mean intersection over union (mIoU)."""

import base64
import io
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from quantkit.arrays import Array, Feed
from quantkit.data.datasets import IGNORE_LABEL, DataYaml, is_yaml, read_data_yaml
from quantkit.data.images import THUMBNAIL_SIDE, Placement, open_image
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.files.paths import FileFinder, plain
from quantkit.tasks.classes import match_classes, with_background
from quantkit.tasks.labels import find_label_images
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

IGNORED = -1  # the class of the pixels that do not count
WHITE = 255
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # of a data.yaml's masks
MOST_OTHER_MASKS = 1000  # that are read only to learn what WHITE means

UNSEEN = -1  # the class of the pixels that were cropped away before the model saw the image

EXPECTED_OUTPUTS = (
    "one output of [batch, classes, height, width], with the classes first or last, "
    "or the class ids of its ArgMax"
)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskFile:
    """A mask, and what its values mean in its dataset."""

    path: Path
    classes: Mapping[int, int]  # for the values that are not the number of their class
    reads_grey_palette: bool = False  # whether such a palette's levels count, or its indices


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
            return _dataset_masks(read_data_yaml(path), samples, self)
        return find_masks(path, samples, self.class_count)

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

    def show_label(self, label: MaskFile, placement: Placement | None) -> Answer:
        classes = read_mask(label, self.class_count, self._sides, placement)
        return self.show(classes[None], placement)


def find_masks(folder: Path, samples: Sequence[Sample], classes: int) -> dict[str, MaskFile]:
    """Return each sample's mask by sample name: a PNG of class numbers, with the same stem."""
    files = find_label_images(folder, samples, {".png"}, "mask")
    # The folder's other masks count too, so that the result does not depend on the samples taken.
    others = sorted(set(folder.glob("[!.]*.[pP][nN][gG]")) - set(files.values()))[:MOST_OTHER_MASKS]
    white_class = _white_class([*files.values(), *others], classes)
    masks = {name: MaskFile(path, {WHITE: white_class}) for name, path in files.items()}
    _read_class_map(masks[samples[0].name], classes)  # Fail before calibration.
    return masks


def find_masks_beside(data: DataYaml, samples: Sequence[Sample]) -> list[Path | None]:
    """Return each sample's mask, if it has one: masks/val/1.png for images/val/1.jpg."""
    finder = FileFinder([Path()], ())

    def find(image: Path) -> Path | None:
        root = next((folder for folder in image.parents if plain(folder.name) == "images"), None)
        if root is None:
            return None
        mask = root.parent / (data.masks_dir or "masks") / image.relative_to(root)
        found = (finder.file(str(mask.with_suffix(suffix))) for suffix in MASK_SUFFIXES)
        return next(filter(None, found), None)

    # Links are kept, because `images` is often a link to a folder with another name.
    return [find(Path(os.path.abspath(sample.file))) for sample in samples]


def mask_place(data: DataYaml) -> str:
    return f"The mask of images/val/1.jpg belongs in {data.masks_dir or 'masks'}/val/1.png."


def read_mask(
    file: MaskFile, classes: int, shape: tuple[int, ...], placement: Placement | None
) -> Array:
    """Return the class at the centre of each output cell, or IGNORED in the padding."""
    rows, columns = _centres(shape[0]), _centres(shape[1])
    if placement:
        columns = (columns * placement.canvas[0] - placement.corner[0]) / placement.resized[0]
        rows = (rows * placement.canvas[1] - placement.corner[1]) / placement.resized[1]
    return _classes_at(_read_class_map(file, classes), rows, columns, IGNORED)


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


def _dataset_masks(data: DataYaml, samples: Sequence[Sample], task: Task) -> dict[str, MaskFile]:
    files = {}
    for sample, file in zip(samples, find_masks_beside(data, samples), strict=True):
        if not file or sample.row:
            raise QuantkitError(f"{data.file}: {sample.name} has no mask. {mask_place(data)}")
        files[sample.name] = file
    white = IGNORED
    if not data.label_mapping:
        white = _white_class(files.values(), task.class_count, reads_grey_palette=True)
    own = {number: number for number in range(data.classes)} | {WHITE: white}
    own |= {old: IGNORED if new == IGNORE_LABEL else new for old, new in data.label_mapping.items()}
    in_model = _model_classes(data, task)
    classes = {value: in_model.get(number, number) for value, number in own.items()}
    masks = {name: MaskFile(file, classes, reads_grey_palette=True) for name, file in files.items()}
    _read_class_map(masks[samples[0].name], task.class_count)  # Fail before calibration.
    return masks


def _model_classes(data: DataYaml, task: Task) -> dict[int, int]:
    """Return the model's class for each of the dataset's, where their names decide that."""
    names = with_background(data.names)
    if names and task.class_names and names != tuple(task.class_names):
        found = match_classes(data.file, names, task.class_names)
        return {number: IGNORED if each is None else each for number, each in enumerate(found)}
    if data.classes and max(data.classes, 2) != task.class_count:
        raise QuantkitError(
            f"{data.file}: has {data.classes} classes, but the model has {task.class_count}, so it "
            "is unclear which is which. Give --names to match them by name."
        )
    return {}


def _white_class(files: Iterable[Path], classes: int, reads_grey_palette: bool = False) -> int:
    """Decide what 255 means. One mask cannot show it, because it may lack class 1."""
    if classes != 2:
        return WHITE if classes > WHITE else IGNORED
    for path in files:
        if _holds_class_1(_read_pixels(path, reads_grey_palette)):
            log.info("%s holds class 1, so 255 marks ignored pixels in all masks.", path)
            return IGNORED
    log.info("No mask holds class 1, so all are read as black and white: 255 is class 1.")
    return 1


def _holds_class_1(pixels: Array) -> bool:
    is_mask = pixels.ndim == 2 and np.isin(pixels, (0, 1, WHITE)).all()
    return bool(is_mask and pixels.dtype != bool and (pixels == 1).any())  # 1 bit: black and white


def _read_class_map(file: MaskFile, classes: int) -> Array:
    pixels = _read_pixels(file.path, file.reads_grey_palette).astype(int)
    values = np.unique(pixels)
    meanings = np.array([file.classes.get(value, value) for value in values.tolist()])
    mask = meanings[np.searchsorted(values, pixels)]
    if mask.ndim != 2 or mask.min() < IGNORED or mask.max() >= classes:
        raise QuantkitError(
            f"{file.path}: is not a mask of {classes} classes. "
            "Save the class numbers in a greyscale PNG."
        )
    return np.asarray(mask)


def _read_pixels(path: Path, reads_grey_palette: bool) -> Array:
    with located(path), open_image(path) as file:
        image = ImageOps.exif_transpose(file)
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        is_grey = (palette == palette[:, :1]).all() and palette.any()
        return np.asarray(image.convert("L") if reads_grey_palette and is_grey else image)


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
