"""The geometry of a sliding window, for convolutions and pools of any rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array

if TYPE_CHECKING:
    from quantkit.graph.network import Node

Slices = tuple[slice, ...]


class Region(NamedTuple):
    """The slices of the fine and the coarse tensor that one tap connects."""

    tap: int
    fine: Slices
    coarse: Slices


class Positions(NamedTuple):
    """Flat positions in a grid, as taps x positions. One that is not `inside` is padding."""

    flat: Array
    inside: Array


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
        strides = np.array(attributes.get("strides", [1] * rank))
        dilations = np.array(attributes.get("dilations", [1] * rank))
        pads_before = np.array(attributes.get("pads", [0] * rank)[:rank])
        mode = attributes.get("auto_pad", "NOTSET")
        if mode.startswith("SAME") or "output_shape" in attributes:
            extent = (np.array(coarse) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
            total = np.maximum(extent + attributes.get("output_padding", 0) - fine, 0)
            pads_before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        offsets = np.array(list(np.ndindex(*kernel))) * dilations - pads_before
        return cls(np.array(fine), np.array(coarse), strides, offsets)

    def regions(self) -> Iterator[Region]:
        """Yield the region of each tap that reaches more than padding."""
        batch_and_channels = (slice(None),) * 2
        for tap, offset in enumerate(self.offsets):
            first = np.maximum(-(offset // self.strides), 0)
            end = np.minimum((self.fine - 1 - offset) // self.strides + 1, self.coarse)
            if (first < end).all():
                ends = (first * self.strides + offset, (end - 1) * self.strides + offset + 1)
                fine = tuple(map(slice, *ends, self.strides))
                coarse = tuple(map(slice, first, end))
                yield Region(tap, batch_and_channels + fine, batch_and_channels + coarse)

    def fine_positions(self, coarse_positions: Array) -> Positions:
        """Map flat coarse positions to each tap's flat fine position."""
        coarse = np.unravel_index(coarse_positions, self.coarse.tolist())
        axes = zip(coarse, self.strides, self.offsets.T[..., None], strict=True)
        return _flatten([along * stride + offsets for along, stride, offsets in axes], self.fine)

    def coarse_positions(self, fine_positions: Array) -> Positions:
        """Map flat fine positions to each tap's flat coarse position."""
        fine = np.array(np.unravel_index(fine_positions, self.fine.tolist()))
        shifted = fine[:, None] - self.offsets.T[..., None]
        coarse, remainder = np.divmod(shifted, self.strides[:, None, None])
        flat, inside = _flatten(list(coarse), self.coarse)
        return Positions(flat, inside & ~remainder.any(axis=0))


def taps_by_blocks(weight: Array, block: Array, zero: Array | int) -> Array:
    """Arrange a Conv's weight for an input whose blocks of pixels have moved into the channels.

    The result's axes are outputs, inputs, the place in a block, and the place of the block. The
    kernel grows to whole blocks with `zero`, which is one value or one for each output.
    """
    outputs, inputs, *kernel = weight.shape
    blocks = -(-np.array(kernel) // block)
    whole = np.empty((outputs, inputs, *(block * blocks)), weight.dtype)
    whole.T[:] = zero
    whole[tuple(map(slice, weight.shape))] = weight
    split = whole.reshape(outputs, inputs, *np.ravel([blocks, block], order="F"))
    return split.transpose(0, 1, *range(3, split.ndim, 2), *range(2, split.ndim, 2))


def _flatten(positions: Sequence[Array], grid: Array) -> Positions:
    """`positions` has an array for each axis. A position outside the grid becomes 0."""
    flat, inside = np.zeros_like(positions[0]), np.ones(positions[0].shape, bool)
    for along, size in zip(positions, grid.tolist(), strict=True):
        flat = flat * size + along
        inside &= (along >= 0) & (along < size)
    return Positions(flat * inside, inside)
