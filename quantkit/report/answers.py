"""Prepare a model's answer for the page: its best classes, and its mask in colours."""

from colorsys import hsv_to_rgb

import numpy as np

from quantkit.tasks.mask_pictures import UNSEEN, decode_mask, png_text
from quantkit.tasks.results import Answer

OPACITY = 130  # of 255
DIFFERENT = (255, 255, 255, 255)
GOLDEN_RATIO = 0.618  # As a step in hue, it keeps the colours of any number of classes apart.


def top_class(answer: Answer) -> str | None:
    return next((each.label for each in answer.classes), None)


def colour(class_id: int) -> tuple[int, ...]:
    hue = (GOLDEN_RATIO * (class_id + 1)) % 1
    return tuple(round(255 * part) for part in hsv_to_rgb(hue, 0.9, 0.95))


def coloured_mask(mask: str, float_mask: str) -> str:
    """Return a translucent PNG in base64. It is white where the float model has another class."""
    classes, expected = decode_mask(mask), decode_mask(float_mask)
    pixels = np.zeros((*classes.shape, 4), np.uint8)
    for class_id in set(np.unique(classes).tolist()) - {UNSEEN}:
        pixels[classes == class_id] = (*colour(class_id), OPACITY)
    if classes.shape == expected.shape:
        pixels[classes != expected] = DIFFERENT
    return png_text(pixels)
