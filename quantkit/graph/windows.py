"""The geometry of a sliding window, for convolutions and pools of any rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.graph.network import Node
from quantkit.utils.arrays import Array

Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    """The mapping between the input and output positions of a sliding window.

    Kernel tap `k` connects position `p` of the coarse grid to `p * stride + offset[k]` of the fine
    grid. The fine grid is the input of a Conv or a pool, and the output of a ConvTranspose.
    """

    fine: Array
    coarse: Array
    strides: Array
    offsets: Array  # taps x axes

    @classmethod
    def of(
        cls, node: Node, kernel: Sequence[int], fine: Sequence[int], coarse: Sequence[int]
    ) -> Self:
        rank, attributes = len(kernel), node.attributes
        strides, dilations = (
            np.array(attributes.get(k, [1] * rank)) for k in ("strides", "dilations")
        )
        pads_before = np.array(attributes.get("pads", [0] * rank)[:rank])
        mode = attributes.get("auto_pad", "NOTSET")
        if mode.startswith("SAME") or "output_shape" in attributes:
            extent = (np.array(coarse) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
            total = np.maximum(extent + attributes.get("output_padding", 0) - fine, 0)
            pads_before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        offsets = np.array(list(np.ndindex(*kernel))) * dilations - pads_before
        return cls(np.array(fine), np.array(coarse), strides, offsets)

    def regions(self) -> Iterator[tuple[int, Slices, Slices]]:
        """Yield each tap, with the slices of the fine and the coarse tensor that it connects."""
        batch_and_channels = (slice(None),) * 2
        for tap, offset in enumerate(self.offsets):
            first = np.maximum(-(offset // self.strides), 0)
            end = np.minimum((self.fine - 1 - offset) // self.strides + 1, self.coarse)
            if (first < end).all():
                ends = (first * self.strides + offset, (end - 1) * self.strides + offset + 1)
                fine = tuple(map(slice, *ends, self.strides))
                yield (
                    tap,
                    batch_and_channels + fine,
                    batch_and_channels + tuple(map(slice, first, end)),
                )

    def fine_positions(self, coarse_positions: Array) -> tuple[Array, Array]:
        """Map flat coarse positions to each tap's flat fine position, with a validity mask."""
        positions = np.stack(np.unravel_index(coarse_positions, tuple(self.coarse)), axis=-1)
        return _flatten(positions * self.strides + self.offsets[:, None], self.fine)

    def coarse_positions(self, fine_positions: Array) -> tuple[Array, Array]:
        """Map flat fine positions to each tap's flat coarse position, with a validity mask."""
        positions = np.stack(np.unravel_index(fine_positions, tuple(self.fine)), axis=-1)
        coarse, remainder = np.divmod(positions - self.offsets[:, None], self.strides)
        flat, inside = _flatten(coarse, self.coarse)
        return flat, inside & ~remainder.any(axis=-1)


def _flatten(positions: Array, grid: Array) -> tuple[Array, Array]:
    inside = ((positions >= 0) & (positions < grid)).all(axis=-1)
    flat = np.ravel_multi_index(tuple(np.moveaxis(positions, -1, 0)), tuple(grid), mode="clip")
    return np.asarray(flat), np.asarray(inside)
