"""Find the true masks of a segmentation, and the class that each of their values stands for."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ImageOps

from quantkit.arrays import Array
from quantkit.data.datasets import IGNORE_LABEL, DataYaml
from quantkit.data.images import open_image
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.files.paths import FileFinder, plain
from quantkit.tasks.classes import match_classes, with_background
from quantkit.tasks.labels import find_label_images
from quantkit.tasks.task import (
    Task,
)

IGNORED = -1  # the class of the pixels that do not count
WHITE = 255
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # of a data.yaml's masks
MOST_OTHER_MASKS = 1000  # that are read only to learn what WHITE means

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskFile:
    """A mask, and what its values mean in its dataset."""

    path: Path
    classes: Mapping[int, int]  # for the values that are not the number of their class
    reads_grey_palette: bool = False  # whether such a palette's levels count, or its indices


def find_masks(folder: Path, samples: Sequence[Sample], classes: int) -> dict[str, MaskFile]:
    """Return each sample's mask by sample name: a PNG of class numbers, with the same stem."""
    files = find_label_images(folder, samples, {".png"}, "mask")
    # The folder's other masks count too, so that the result does not depend on the samples taken.
    others = sorted(set(folder.glob("[!.]*.[pP][nN][gG]")) - set(files.values()))[:MOST_OTHER_MASKS]
    white_class = _white_class([*files.values(), *others], classes)
    masks = {name: MaskFile(path, {WHITE: white_class}) for name, path in files.items()}
    read_class_map(masks[samples[0].name], classes)  # Fail before calibration.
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


def find_dataset_masks(
    data: DataYaml, samples: Sequence[Sample], task: Task
) -> dict[str, MaskFile]:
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
    read_class_map(masks[samples[0].name], task.class_count)  # Fail before calibration.
    return masks


def read_class_map(file: MaskFile, classes: int) -> Array:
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


def _read_pixels(path: Path, reads_grey_palette: bool) -> Array:
    with located(path), open_image(path) as file:
        image = ImageOps.exif_transpose(file)
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        is_grey = (palette == palette[:, :1]).all() and palette.any()
        return np.asarray(image.convert("L") if reads_grey_palette and is_grey else image)
