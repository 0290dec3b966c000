"""The geometry of a sliding window, for convolutions and pools of any rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.graph.network import Node
from quantkit.utils.arrays import Array

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    """Tap `k` joins place `p` of the coarse grid to `p * stride + offset[k]` of the fine one.

    The fine grid is a Conv's or a pool's input, and a ConvTranspose's output.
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
        before = np.array(attributes.get("pads", [0] * rank)[:rank])
        mode = attributes.get("auto_pad", "NOTSET")
        if mode.startswith("SAME") or "output_shape" in attributes:
            reach = (np.array(coarse) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
            total = np.maximum(reach + attributes.get("output_padding", 0) - fine, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        offsets = np.array(list(np.ndindex(*kernel))) * dilations - before
        return cls(np.array(fine), np.array(coarse), strides, offsets)

    def regions(self) -> Iterator[tuple[int, Region, Region]]:
        """Each tap, with the parts of the fine and the coarse tensor that it joins."""
        lead = (slice(None),) * 2
        for tap, offset in enumerate(self.offsets):
            first = np.maximum(-(offset // self.strides), 0)
            end = np.minimum((self.fine - 1 - offset) // self.strides + 1, self.coarse)
            if (first < end).all():
                ends = (first * self.strides + offset, (end - 1) * self.strides + offset + 1)
                fine = tuple(map(slice, *ends, self.strides))
                yield tap, lead + fine, lead + tuple(map(slice, first, end))

    def fine_places(self, coarse_places: Array) -> tuple[Array, Array]:
        """For flat coarse places: the flat fine place of each tap, and whether there is one."""
        places = np.stack(np.unravel_index(coarse_places, tuple(self.coarse)), axis=-1)
        return _flatten(places * self.strides + self.offsets[:, None], self.fine)

    def coarse_places(self, fine_places: Array) -> tuple[Array, Array]:
        places = np.stack(np.unravel_index(fine_places, tuple(self.fine)), axis=-1)
        coarse, rest = np.divmod(places - self.offsets[:, None], self.strides)
        flat, inside = _flatten(coarse, self.coarse)
        return flat, inside & ~rest.any(axis=-1)


def _flatten(places: Array, grid: Array) -> tuple[Array, Array]:
    inside = ((places >= 0) & (places < grid)).all(axis=-1)
    flat = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), tuple(grid), mode="clip")
    return np.asarray(flat), np.asarray(inside)
