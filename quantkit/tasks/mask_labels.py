"""Ground truth for segmentation: for each sample, a PNG of class numbers with the same stem."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ImageOps

from quantkit.data.decoding import open_image
from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.tasks.shared_labels import check_not_shared
from quantkit.utils.arrays import Array
from quantkit.utils.paths import check_path

IGNORED = -1
UNLABELLED = 255  # the pixel value of "no label" in a mask of several classes


def find_masks(folder: Path, samples: Sequence[Sample], classes: int) -> dict[str, Path]:
    """Return the mask file of each sample, keyed by the sample's name."""
    check_path(folder)
    files = {file.stem: file for file in folder.glob("*") if file.suffix.lower() == ".png"}
    for sample in samples:
        if sample.file.stem not in files:
            raise QuantkitError(
                f"{folder}: holds no mask {sample.file.stem}.png, for {sample.name}. "
                "Give the folder with a PNG for each sample."
            )
    check_not_shared(folder, (sample.file.stem for sample in samples), samples)
    _read_class_map(files[samples[0].file.stem], classes)  # Fail before calibration.
    return {sample.name: files[sample.file.stem] for sample in samples}


def read_mask(
    path: Path, classes: int, shape: tuple[int, ...], placement: Placement | None
) -> Array:
    """Return the class at the centre of each output cell, or IGNORED in the padding."""
    mask, indices = _read_class_map(path, classes), []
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


def _read_class_map(path: Path, classes: int) -> Array:
    with located(path), open_image(path) as image:
        mask = np.asarray(ImageOps.exif_transpose(image)).astype(int)
    if classes <= UNLABELLED:  # Two classes are usually saved as black and white.
        is_binary = classes == 2 and not (mask == 1).any()
        mask[mask == UNLABELLED] = 1 if is_binary else IGNORED
    if mask.ndim != 2 or mask.min() < IGNORED or mask.max() >= classes:
        raise QuantkitError(
            f"{path}: is not a mask of {classes} classes. "
            "Save the class numbers in a greyscale PNG."
        )
    return mask
