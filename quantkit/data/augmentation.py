"""Shifted and mirrored copies of an image, which give the refit more to learn from."""

import numpy as np

from quantkit.utils.arrays import Array

LONGEST_SHIFT = 1 / 6  # of a side


def augment(image: Array, layout: str, seed: tuple[int, int]) -> Array:
    """`seed` is the sample's number and the variant's. Odd variants are mirrored."""
    random = np.random.default_rng(seed)
    for letter in "hw":
        size = image.shape[axis := layout.index(letter)]
        reach = int(size * LONGEST_SHIFT)
        start = random.integers(0, 2 * reach + 1)
        places = np.pad(np.arange(size), reach, mode="reflect")[start : start + size]
        image = image.take(places[::-1] if letter == "w" and seed[1] % 2 else places, axis)
    return image
