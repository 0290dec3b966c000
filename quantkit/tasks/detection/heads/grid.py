"""The cells of a feature pyramid, which predict the boxes."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from quantkit.data.images import ImageSize
from quantkit.utils.arrays import Array

STRIDES = (2, 4, 8, 16, 32, 64, 128)
FEW_CELLS, LEAST_CORRELATION = 16, 0.7


@dataclass(frozen=True)
class Grid:
    """The cells of each stride, finest first, and row by row."""

    size: ImageSize
    strides: tuple[int, ...]

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """The height and width at each stride."""
        return [(-(-self.size[1] // step), -(-self.size[0] // step)) for step in self.strides]

    @cached_property
    def counts(self) -> list[int]:
        return [height * width for height, width in self.shapes]

    @cached_property
    def cells(self) -> Array:
        """The column and the row of each cell."""
        return np.concatenate([np.indices(shape)[::-1].reshape(2, -1).T for shape in self.shapes])

    @cached_property
    def cell_strides(self) -> Array:
        """The stride of each cell, as [cells, 1]."""
        return np.repeat(self.strides, self.counts)[:, None]

    @property
    def is_fine(self) -> bool:
        return self.counts[0] >= FEW_CELLS

    def is_followed_by(self, points: Array) -> bool:
        """Return whether each row's (x, y) moves with its cell, as a decoded position does."""
        count = self.counts[0]
        with np.errstate(all="ignore"):
            return self.is_fine and all(
                np.corrcoef(points[:count, axis], self.cells[:count, axis])[0, 1]
                > LEAST_CORRELATION
                for axis in (0, 1)
            )

    def around(self, cells: Array, distances: Array, origin: float) -> Array:
        """Return boxes from the distances of their sides to a point in each cell, in strides."""
        points = self.cells[cells] + origin
        corners = np.hstack([points - distances[:, :2], points + distances[:, 2:]])
        return np.asarray(corners * self.cell_strides[cells])


def grid_of_map(size: ImageSize, shape: tuple[int, ...]) -> Grid | None:
    """Return the grid of the one stride that has this height and width."""
    return next((grid for grid in _grids(size) if grid.shapes == [shape]), None)


def grid_of_cells(size: ImageSize, count: float) -> Grid | None:
    """Return the grid of successive strides that has this many cells in all."""
    return next((grid for grid in _grids(size) if sum(grid.counts) == count), None)


@lru_cache(maxsize=4)
def _grids(size: ImageSize) -> list[Grid]:
    """Return every run of strides, the shortest and finest first."""
    runs = (STRIDES[start:end] for start, end in combinations(range(len(STRIDES) + 1), 2))
    return [Grid(size, strides) for strides in sorted(runs, key=len)]
