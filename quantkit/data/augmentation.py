"""Shifted and mirrored copies of an image, which are extra data for layer reconstruction."""

import numpy as np

from quantkit.utils.arrays import Array

MAX_SHIFT = 1 / 6  # as a fraction of the image's side


def augment(image: Array, layout: str, seed: tuple[int, int]) -> Array:
    """Return a randomly shifted copy of the image.

    `seed` is the sample's number and the variant's number. Odd variants are also mirrored.
    """
    rng = np.random.default_rng(seed)
    for letter in "hw":
        size = image.shape[axis := layout.index(letter)]
        max_shift = int(size * MAX_SHIFT)
        start = rng.integers(0, 2 * max_shift + 1)
        positions = np.pad(np.arange(size), max_shift, mode="reflect")[start : start + size]
        image = image.take(positions[::-1] if letter == "w" and seed[1] % 2 else positions, axis)
    return image
