"""Instance masks, which stay polygons or run lengths until they are needed as pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quantkit.data.images import ImageSize
from quantkit.utils.arrays import Array

SUBPIXELS = 5  # COCO traces a polygon's outline on a grid that is this much finer


class Mask(Protocol):
    def draw(self, size: ImageSize) -> Array:
        """Return the mask as booleans of [height, width], for the image at this size."""


@dataclass(frozen=True)
class Polygons:
    """The union of polygons, with the same pixels as in COCO's own evaluation."""

    polygons: Sequence[Array]  # each is points x (x, y)
    size: ImageSize  # of the image on which the points lie

    def draw(self, size: ImageSize) -> Array:
        mask = np.zeros(size[::-1], bool)
        for points in self.polygons:
            x, y = _column_crossings(points * np.divide(size, self.size), size)
            if len(x):
                left, top = x.min(), y.min()
                crossings = np.zeros((y.max() - top + 1, x.max() - left + 1), bool)
                np.logical_xor.at(crossings, (y - top, x - left), True)
                inside = np.logical_xor.accumulate(crossings)[:-1]
                mask[top : y.max(), left : x.max() + 1] |= inside
        return mask


def _column_crossings(points: Array, size: ImageSize) -> tuple[Array, Array]:
    """Return the column and the row of each place where the outline crosses a column's middle."""
    x, y = _outline((points * SUBPIXELS + 0.5).astype(int)).T
    columns, offsets = np.divmod(np.minimum(x[:-1], x[1:]), SUBPIXELS)
    crosses = (x[:-1] != x[1:]) & (offsets == SUBPIXELS // 2) & (columns >= 0) & (columns < size[0])
    rows = (np.minimum(y[:-1], y[1:])[crosses] + 0.5) / SUBPIXELS - 0.5
    return columns[crosses], np.ceil(rows.clip(0, size[1])).astype(int)


def _outline(vertices: Array) -> Array:
    """Return every grid point on the closed outline, in order."""
    moves = np.roll(vertices, -1, axis=0) - vertices
    edges, long_axes = np.arange(len(moves)), abs(moves).argmax(axis=1)
    lengths = abs(moves).max(axis=1)
    # An edge is measured from its lower end, so that its direction does not change the rounding.
    is_reversed = moves[edges, long_axes] < 0
    starts = vertices + moves * is_reversed[:, None]
    slopes = np.where(is_reversed[:, None], -moves, moves) / lengths.clip(1)[:, None]
    edge = np.repeat(edges, lengths + 1)
    steps = np.arange(len(edge)) - (np.cumsum(lengths + 1) - lengths - 1)[edge]
    steps = np.where(is_reversed[edge], lengths[edge] - steps, steps)
    points = starts[edge] + slopes[edge] * steps[:, None]
    is_long_axis = long_axes[edge, None] == (0, 1)
    return np.asarray(np.where(is_long_axis, points, points + 0.5), int)


@dataclass(frozen=True)
class RunLengths:
    """COCO's run-length encoding (RLE): runs of background and object in turn, by column."""

    counts: Array
    size: ImageSize

    def draw(self, size: ImageSize) -> Array:
        columns = np.repeat(np.arange(len(self.counts)) % 2 == 1, self.counts).reshape(self.size)
        if size != self.size:
            for axis, (old, new) in enumerate(zip(self.size, size, strict=True)):
                columns = columns.take(((np.arange(new) + 0.5) * old / new).astype(int), axis)
        return columns.T


def decompress(text: str) -> list[int]:
    """Return the run lengths in a compressed RLE.

    Each character holds five bits of a signed number, lowest first, and a bit for "more follow".
    From the fourth on, a number is the difference to the run before the last.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - ord("0")
        if not 0 <= bits < 64 or shift > 60:
            raise ValueError("the counts of an RLE are damaged")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= 1 << shift if bits & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
