"""Scale labels that are in pixels, if their images were resized after labelling."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from quantkit.data.images import ImageSize
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.detection.labels.objects import Objects

log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """A sample's objects, and the size that the labels give for its image."""

    sample: Sample
    objects: Objects
    size: ImageSize


def image_size(sample: Sample) -> ImageSize:
    placement = sample.placement()
    return placement.size if placement else (1, 1)


def declared_size(sample: Sample, width: object, height: object) -> ImageSize:
    """Return the size in the labels, or the image's own if they give none. Some tools write 0."""
    try:
        size = round(float(str(width))), round(float(str(height)))
    except (ValueError, OverflowError):
        return image_size(sample)
    return size if min(size) > 0 and max(size) < 2**20 else image_size(sample)


def fit_to_images(labels: Path, images: Sequence[Labelled]) -> dict[str, Objects]:
    """Return the objects in the pixels of each image as it is now, by sample name."""
    fitted, scaled, swapped = {}, list[str](), list[Labelled]()
    for image in images:
        sample, objects, declared = image
        size = image_size(sample)
        if size != declared and _have_one_shape(size, declared):
            scaled.append(_mismatch(image))
            objects = objects.scaled(size[0] / declared[0], size[1] / declared[1])
        elif size != declared and len(objects.boxes):
            if size != declared[::-1]:
                raise QuantkitError(
                    f"{labels}: {_mismatch(image)}, and it is unclear whether it was stretched, "
                    "cropped or padded. Give the images that were labelled, or labels for these."
                )
            swapped.append(image)
        fitted[sample.name] = objects
    if swapped and not _are_drawn_upright(swapped):
        raise QuantkitError(
            f"{labels}: {_mismatch(swapped[0])}, as after an EXIF rotation, and the boxes do not "
            "show that they were drawn on the upright image. If they were, correct the sizes."
        )
    if scaled:
        log.warning(
            "%s: gives another size for %d of %d images (%s). The labels were scaled to fit.",
            *(labels, len(scaled), len(images), scaled[0]),
        )
    return fitted


def _mismatch(image: Labelled) -> str:
    size, declared = image_size(image.sample), image.size
    return f"{image.sample.short_name} is {size[0]} x {size[1]}, not {declared[0]} x {declared[1]}"


def _have_one_shape(first: ImageSize, second: ImageSize) -> bool:
    """Return whether the sizes have the same proportions, but for rounding to whole pixels."""
    return math.isclose(first[0] * second[1], first[1] * second[0], abs_tol=max(*first, *second))


def _are_drawn_upright(images: Sequence[Labelled]) -> bool:
    """Return whether the boxes fit only with the declared width and height swapped."""

    def fit(image: Labelled, size: ImageSize) -> bool:
        return bool((image.objects.boxes[:, 2:] - 1 <= size).all())

    fit_upright = all(fit(image, image.size[::-1]) for image in images)
    return fit_upright and not all(fit(image, image.size) for image in images)
