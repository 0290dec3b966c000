"""What the decoders share. A decoder turns outputs into boxes, with a score for each class.

A `DecoderFactory` takes one sample's float outputs, the input's size and the anchors. It returns
the decoder that fits them, or raises `MisfitError`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from quantkit.data.images import Size
from quantkit.utils.arrays import Array, Feed

Candidates = tuple[Array, Array]  # left, top, right, bottom; and boxes x classes
Decoder = Callable[[Feed], Candidates]
DecoderFactory = Callable[[Feed, Size, Sequence[float]], Decoder]


def as_probabilities(*seen: Array) -> Callable[[Array], Array]:
    """A model may end before its Sigmoid or after it."""
    return special.expit if any(array.min() < 0 for array in seen) else np.asarray


def grid_cells(width: int, height: int) -> Array:
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1).reshape(-1, 2)


def to_corners(boxes: Array) -> Array:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
