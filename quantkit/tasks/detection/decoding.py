"""Shared parts of the decoders, which turn outputs into boxes with a score for each class.

A `DecoderFactory` takes one sample's float outputs, the input's size and the anchors. It returns
the decoder that fits them, or raises `UnsupportedOutputsError`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from quantkit.data.images import ImageSize
from quantkit.utils.arrays import Array, Feed

RawBoxes = tuple[Array, Array]  # boxes (left, top, right, bottom), and scores (boxes x classes)
Decoder = Callable[[Feed], RawBoxes]
DecoderFactory = Callable[[Feed, ImageSize, Sequence[float]], Decoder]


def as_probabilities(*examples: Array) -> Callable[[Array], Array]:
    """Return a sigmoid if the examples are logits, or else the identity.

    A model may end before its Sigmoid or after it.
    """
    return special.expit if any(array.min() < 0 for array in examples) else np.asarray


def grid_cells(width: int, height: int) -> Array:
    """Return the (x, y) index of each cell of a feature map, row by row."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1).reshape(-1, 2)


def to_corners(boxes: Array) -> Array:
    """Convert boxes from (centre x, centre y, width, height) to (left, top, right, bottom)."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
