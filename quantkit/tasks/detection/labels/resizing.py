"""Scale labels that are in pixels, if their images were resized after labelling."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from quantkit.data.images import ImageSize
from quantkit.data.sample import Sample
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
    fitted, examples = {}, dict[str, list[str]]()
    for sample, objects, declared in images:
        size = image_size(sample)
        if size != declared:
            examples.setdefault(_consequence(declared, size), []).append(
                f"{sample.short_name} is {size[0]} x {size[1]}, not {declared[0]} x {declared[1]}"
            )
            if size != declared[::-1]:
                objects = objects.scaled(size[0] / declared[0], size[1] / declared[1])
        fitted[sample.name] = objects
    for consequence, found in examples.items():
        log.warning(
            "%s: gives another size for %d of %d images (%s). %s",
            *(labels, len(found), len(images), found[0], consequence),
        )
    return fitted


def _consequence(declared: ImageSize, size: ImageSize) -> str:
    if size == declared[::-1]:
        return (
            "Width and height are swapped, as by an EXIF rotation. The labels were left as they "
            "are, which is right only if they were drawn on the upright image."
        )
    if math.isclose(size[0] * declared[1], size[1] * declared[0], abs_tol=max(declared)):
        return "The labels were scaled to fit."
    return "The labels were stretched to fit, which is wrong if the images were cropped or padded."
