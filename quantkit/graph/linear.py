"""Any layer as matrices: for each group, outputs = matrix @ patches + bias."""

import math
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of, weight_axis
from quantkit.graph.windows import Window
from quantkit.utils.arrays import Array, by_channel


@dataclass(frozen=True)
class Linear:
    node: Node
    shape: tuple[int, ...]  # of the weight as it is stored

    @classmethod
    def of(cls, network: Network, node: Node) -> Self | None:
        """None unless the node is a layer with one constant matrix or kernel."""
        weight = network.constants.get(node.input(1))
        if kind_of(node) is not Kind.LAYER or weight is None or not weight.size:
            return None
        linear = cls(node, weight.shape)
        return linear if linear.slides or weight.ndim == 2 else None

    @property
    def slides(self) -> bool:
        return self.node.op in ("Conv", "ConvTranspose")

    @property
    def groups(self) -> int:
        return int(self.node.attributes.get("group", 1))

    @property
    def input_axis(self) -> int:
        """The axis of the data's channels."""
        return 1 if self.slides else 0 if self.node.attributes.get("transA") else -1

    @property
    def output_axis(self) -> int:
        return 1 if self.slides else -1

    def kernels(self, weight: Array) -> Array:
        """The weight as groups x outputs x inputs x taps."""
        stacked = weight.reshape(self.groups, self.shape[0] // self.groups, self.shape[1], -1)
        return stacked.swapaxes(1, 2) if weight_axis(self.node) else stacked

    def matrices(self, weight: Array) -> Array:
        kernels = self.kernels(weight)
        return kernels.reshape(*kernels.shape[:2], -1)

    def weight(self, matrices: Array) -> Array:
        """The inverse of `matrices` and of `kernels`."""
        kernels = matrices.reshape(*matrices.shape[:2], -1, math.prod(self.shape[2:]))
        return (kernels.swapaxes(1, 2) if weight_axis(self.node) else kernels).reshape(self.shape)

    def by_channel(self, output: Array) -> Array:
        """An output as channels x places."""
        return by_channel(output, self.output_axis)

    def patches(
        self, data: Array, output_shape: tuple[int, ...], places: Array, zero: float
    ) -> Array:
        """What the output's `places` are computed from, as groups x columns x places."""
        rows = by_channel(data, self.input_axis)
        if not self.slides:
            return np.expand_dims(rows.take(places, axis=1), 0)
        image, place = np.divmod(places, math.prod(output_shape[2:]))
        window = self._window(data.shape, output_shape)
        found, inside = (window.fine_places if self.node.op == "Conv" else window.coarse_places)(
            place
        )
        patches: Array = rows.take(found + image * math.prod(data.shape[2:]), axis=1)
        if not inside.all():
            patches[:, ~inside] = zero
        return np.reshape(patches, (self.groups, -1, len(places)))

    def vjp(self, weight: Array, gradient: Array, data_shape: tuple[int, ...]) -> Array:
        """The gradient at the data, from that at the output."""
        taps = np.ascontiguousarray(self.kernels(weight).transpose(3, 0, 2, 1))
        if not self.slides:
            return np.moveaxis(np.asarray(gradient @ taps[0, 0].T), -1, self.input_axis)
        product = np.multiply if taps.shape[-1] == 1 else np.matmul
        if (
            len(taps) == 1
            and data_shape[2:] == gradient.shape[2:]
            and not any(self.node.attributes.get("pads", ()))
        ):
            part = gradient.reshape(len(gradient), self.groups, taps.shape[-1], -1)
            return np.asarray(product(taps[0], part)).reshape(data_shape)
        pulled = np.zeros(data_shape, np.float32)
        for tap, fine, coarse in self._window(data_shape, gradient.shape).regions():
            source, target = (coarse, fine) if self.node.op == "Conv" else (fine, coarse)
            part = gradient[source].reshape(len(gradient), self.groups, taps.shape[-1], -1)
            pulled[target] += product(taps[tap], part).reshape(pulled[target].shape)
        return pulled

    def _window(self, data_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> Window:
        grids = (data_shape[2:], output_shape[2:])
        return Window.of(
            self.node, self.shape[2:], *(grids if self.node.op == "Conv" else grids[::-1])
        )
