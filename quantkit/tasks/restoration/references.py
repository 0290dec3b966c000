"""Ground truth for restoration: for each sample, the clean image with the same stem."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from quantkit.data.decoding import check_white_level, decode, open_image
from quantkit.data.images import MODES, SUFFIXES, ImageSize, Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.tasks.label_images import find_label_images
from quantkit.utils.arrays import Array

log = logging.getLogger(__name__)

Box = tuple[int, int, int, int]  # left, top, right, bottom


def find_references(
    folder: Path, samples: Sequence[Sample], scale: int, white_level: int | None
) -> dict[str, Path]:
    """Return the reference of each sample by its name. The model enlarges `scale` times."""
    files = find_label_images(folder, samples, SUFFIXES, "reference image")
    if not white_level:
        check_white_level(files.values())
    resized = []
    for sample in samples:
        path = files[sample.name]
        if placement := sample.placement():
            with located(path):
                size = _usable_size(_upright_size(path), placement.size)
            if size != (placement.resized[0] * scale, placement.resized[1] * scale):
                resized.append(path)
    if resized:
        log.warning(
            "%d of the references, such as %s, must be resized to fit the output. The drop is "
            "valid, but PSNR and SSIM differ from those on whole images. To avoid that, crop the "
            "samples to the input's size, and the references to %d times that.",
            len(resized),
            resized[0],
            scale,
        )
    return files


def read_reference(
    path: Path, shape: tuple[int, ...], placement: Placement | None, white_level: int | None
) -> Array:
    """Return the part of the reference that the model saw, in `shape`, with values from 0 to 1."""
    height, width, channels = shape
    with located(path):
        image = decode(path, MODES[channels], white_level)
        if placement:
            image = image.crop((0, 0, *_usable_size(image.size, placement.size)))
            seen = (np.array(visible_box(placement)) - placement.corner * 2) * (image.size * 2)
            left, top, right, bottom = (seen / (placement.resized * 2)).tolist()
            image = image.resize(
                (width, height), Image.Resampling.BICUBIC, (left, top, right, bottom)
            )
        elif image.size != (width, height):
            raise QuantkitError(
                f"it is {image.width} x {image.height}, but the output is {width} x {height}. "
                "Save the references in the output's size."
            )
    return np.atleast_3d(np.asarray(image, np.float32) / 255)


def visible_box(placement: Placement) -> Box:
    """Return the part of the model's input that shows the image, and is not padding."""
    (left, top), (width, height) = placement.corner, placement.resized
    right, bottom = min(left + width, placement.canvas[0]), min(top + height, placement.canvas[1])
    return max(left, 0), max(top, 0), right, bottom


def _usable_size(reference: ImageSize, sample: ImageSize) -> ImageSize:
    """Leave out the last rows and columns that were cut off when the sample was shrunk from it."""
    factor = reference[0] // sample[0]
    if factor and (reference[0] // factor, reference[1] // factor) == sample:
        return sample[0] * factor, sample[1] * factor
    if abs(reference[0] * sample[1] - reference[1] * sample[0]) >= max(*reference, *sample):
        raise QuantkitError(
            f"it is {reference[0]} x {reference[1]}, and its sample is {sample[0]} x {sample[1]}, "
            "so they do not show the same picture. Give references with the samples' proportions."
        )
    return reference


def _upright_size(path: Path) -> ImageSize:
    with open_image(path) as image:
        is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_rotated else image.size
