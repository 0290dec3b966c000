"""Ground truth for segmentation: for each sample, a PNG of class numbers with the same stem."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantkit.data.images import Placement, open_image
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.utils.arrays import Array

IGNORED = -1
UNLABELLED = 255  # in a mask of several classes


def find_masks(folder: Path, samples: Sequence[Sample], classes: int) -> dict[str, Path]:
    files = {file.stem: file for file in folder.glob("*") if file.suffix.lower() == ".png"}
    for sample in samples:
        if sample.file.stem not in files:
            raise QuantkitError(
                f"{folder}: holds no mask {sample.file.stem}.png, for {sample.name}. "
                "Give the folder with a PNG for each sample."
            )
    _classes(files[samples[0].file.stem], classes)  # Fail before the work, not after it.
    return {sample.name: files[sample.file.stem] for sample in samples}


def read_mask(path: Path, classes: int, shape: tuple[int, ...], at: Placement | None) -> Array:
    """The class under the middle of each cell of an output; IGNORED in the padding."""
    mask, places = _classes(path, classes), []
    for axis, cells in enumerate(shape):
        shares = (np.arange(cells) + 0.5) / cells
        if at:
            shares = (shares * at.canvas[1 - axis] - at.corner[1 - axis]) / at.resized[1 - axis]
        places.append(
            np.floor(shares * mask.shape[axis]).astype(int).clip(-1, mask.shape[axis]) + 1
        )
    return np.pad(mask, 1, constant_values=IGNORED)[np.ix_(*places)]


def _classes(path: Path, classes: int) -> Array:
    with located(path), open_image(path) as image:
        mask = np.asarray(image).astype(int)
    if classes <= UNLABELLED:  # Two classes are usually saved as black and white.
        is_binary = classes == 2 and not (mask == 1).any()
        mask[mask == UNLABELLED] = 1 if is_binary else IGNORED
    if mask.ndim != 2 or mask.max() >= classes:
        raise QuantkitError(
            f"{path}: is not a mask of {classes} classes. Save their numbers in a grey PNG."
        )
    return mask
