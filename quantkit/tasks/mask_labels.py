"""Ground truth for segmentation: for each sample, a PNG of class numbers with the same stem."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageOps

from quantkit.data.decoding import open_image
from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.tasks.label_images import find_label_images
from quantkit.utils.arrays import Array

IGNORED = -1
WHITE = 255
MOST_OTHER_MASKS = 1000  # that are read only to learn what WHITE means

log = logging.getLogger(__name__)


class MaskFile(NamedTuple):
    """A mask, and the class that the pixel value 255 stands for in its dataset."""

    path: Path
    white_class: int


def find_masks(folder: Path, samples: Sequence[Sample], classes: int) -> dict[str, MaskFile]:
    """Return the mask of each sample, keyed by the sample's name."""
    files = find_label_images(folder, samples, {".png"}, "mask")
    # The folder's other masks count too, so that the result does not depend on the samples taken.
    others = sorted(set(folder.glob("[!.]*.[pP][nN][gG]")) - set(files.values()))[:MOST_OTHER_MASKS]
    white_class = _white_class([*files.values(), *others], classes)
    masks = {name: MaskFile(path, white_class) for name, path in files.items()}
    _read_class_map(masks[samples[0].name], classes)  # Fail before calibration.
    return masks


def _white_class(files: Iterable[Path], classes: int) -> int:
    """Decide what 255 means. One mask cannot show it, because it may lack class 1."""
    if classes != 2:
        return WHITE if classes > WHITE else IGNORED
    if path := next(filter(_holds_class_1, files), None):
        log.info("%s holds class 1, so 255 marks ignored pixels in all masks.", path)
        return IGNORED
    log.info("No mask holds class 1, so all are read as black and white: 255 is class 1.")
    return 1


def _holds_class_1(path: Path) -> bool:
    pixels = _read_pixels(path)
    is_mask = pixels.ndim == 2 and np.isin(pixels, (0, 1, WHITE)).all()
    return bool(is_mask and pixels.dtype != bool and (pixels == 1).any())  # 1 bit: black and white


def read_mask(
    file: MaskFile, classes: int, shape: tuple[int, ...], placement: Placement | None
) -> Array:
    """Return the class at the centre of each output cell, or IGNORED in the padding."""
    mask, indices = _read_class_map(file, classes), []
    for axis, cells in enumerate(shape):
        fractions = (np.arange(cells) + 0.5) / cells
        if placement:
            fractions = (
                fractions * placement.canvas[1 - axis] - placement.corner[1 - axis]
            ) / placement.resized[1 - axis]
        indices.append(
            np.floor(fractions * mask.shape[axis]).astype(int).clip(-1, mask.shape[axis]) + 1
        )
    return np.pad(mask, 1, constant_values=IGNORED)[np.ix_(*indices)]


def _read_class_map(file: MaskFile, classes: int) -> Array:
    mask = _read_pixels(file.path).astype(int)
    mask[mask == WHITE] = file.white_class
    if mask.ndim != 2 or mask.min() < IGNORED or mask.max() >= classes:
        raise QuantkitError(
            f"{file.path}: is not a mask of {classes} classes. "
            "Save the class numbers in a greyscale PNG."
        )
    return mask


def _read_pixels(path: Path) -> Array:
    with located(path), open_image(path) as image:
        return np.asarray(ImageOps.exif_transpose(image))
