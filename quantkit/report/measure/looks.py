"""A look at each sample's inputs. Workers run this, so it imports little."""

from typing import NamedTuple

import numpy as np

from quantkit.arrays import Array, Feed, digest, subsample
from quantkit.engine.samples import Samples


class Look(NamedTuple):
    digest: str
    is_blank: bool


def look_at(samples: Samples) -> list[Look]:
    return list(samples.map(_looked_at, "Checking"))


def _looked_at(feed: Feed) -> Look:
    return Look(digest(feed).hex(), all(map(_is_blank, feed.values())))


def _is_blank(array: Array) -> bool:
    """Return whether the array is constant. An image may have two values for each channel.

    One value is the image's colour, and the other is its padding.
    """
    values = np.unique(subsample(array, 4096))
    return array.size > 16 and len(values) <= (6 if array.ndim == 4 else 1)
