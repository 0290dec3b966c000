"""A layer as matrix products, and its gradient. For each group, y = matrix @ patches + bias."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, by_channel
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.network import Network, Node, Tensor
from quantkit.graph.operators.gradients import Tensors
from quantkit.graph.operators.table import Kind
from quantkit.graph.operators.windows import Slices, Window
from quantkit.graph.products import matmul
from quantkit.graph.queries import kind_of, weight_axis
from quantkit.graph.session import Session

GRADIENT = "gradient"
# onnxruntime's larger buffers fragment the heap, which then grows to several times its content.
MOST_SESSION_ELEMENTS = 2**20
Grid = tuple[int, ...]


class Phases(NamedTuple):
    """The Convs that give a gradient, and the input positions of each one's output."""

    session: Session
    positions: dict[str, Slices]


@dataclass(frozen=True)
class Linear:
    """A view of a Conv, ConvTranspose, Gemm or MatMul node as one matrix per group."""

    node: Node
    shape: tuple[int, ...]  # the shape of the weight as it is stored

    @classmethod
    def of(cls, network: Network, node: Node) -> Self | None:
        """Return the view, or None unless the node is a layer with a constant matrix or kernel."""
        weight = network.constants.get(node.input(1))
        if kind_of(node) is not Kind.LAYER or weight is None or not weight.size:
            return None
        linear = cls(node, weight.shape)
        return linear if linear.is_convolution or weight.ndim == 2 else None

    @property
    def is_convolution(self) -> bool:
        """Whether the layer is a convolution, with a sliding window."""
        return self.node.op in ("Conv", "ConvTranspose")

    @property
    def groups(self) -> int:
        return int(self.node.attributes.get("group", 1))

    @property
    def input_axis(self) -> int:
        """The channel axis of the layer's input."""
        return 1 if self.is_convolution else 0 if self.node.attributes.get("transA") else -1

    @property
    def output_axis(self) -> int:
        return 1 if self.is_convolution else -1

    def kernels(self, weight: Array) -> Array:
        """Reshape the weight to groups x outputs x inputs x kernel taps."""
        stacked = weight.reshape(self.groups, self.shape[0] // self.groups, self.shape[1], -1)
        return stacked.swapaxes(1, 2) if weight_axis(self.node) else stacked

    def matrices(self, weight: Array) -> Array:
        """Reshape the weight to groups x outputs x columns, with a column per input and tap."""
        kernels = self.kernels(weight)
        return kernels.reshape(*kernels.shape[:2], -1)

    def weight(self, matrices: Array) -> Array:
        """Reshape the result of `matrices` or `kernels` back to the stored weight."""
        kernels = matrices.reshape(*matrices.shape[:2], -1, math.prod(self.shape[2:]))
        return (kernels.swapaxes(1, 2) if weight_axis(self.node) else kernels).reshape(self.shape)

    def by_channel(self, output: Array) -> Array:
        """Reshape an output of the layer to channels x positions."""
        return by_channel(output, self.output_axis)

    def patches(
        self, data: Array, output_shape: tuple[int, ...], positions: Array, zero: float
    ) -> Array:
        """Return the input patches of these output positions, as groups x columns x positions.

        This is im2col for the chosen positions. Padding has the value `zero`.
        """
        rows = by_channel(data, self.input_axis)
        if not self.is_convolution or self._is_pointwise(data.shape, output_shape):
            return np.reshape(rows.take(positions, axis=1), (self.groups, -1, len(positions)))
        image, position = np.divmod(positions, math.prod(output_shape[2:]))
        window = self._window(data.shape, output_shape)
        if self.node.op == "Conv":
            sources, inside = window.fine_positions(position)
        else:
            sources, inside = window.coarse_positions(position)
        patches: Array = rows.take(sources + image * math.prod(data.shape[2:]), axis=1)
        if not inside.all():
            patches[:, ~inside] = zero
        return np.reshape(patches, (self.groups, -1, len(positions)))

    def vjp(
        self, weight: Array, gradient: Array, data_shape: tuple[int, ...], provider: str = "cpu"
    ) -> Array:
        """Return the gradient of the input, given that of the output (vector-Jacobian product)."""
        if not gradient.size:
            return np.zeros(data_shape, np.float32)
        taps = self.kernels(weight).transpose(3, 0, 2, 1)
        taps = np.ascontiguousarray(taps) if len(taps) > 1 else taps
        if not self.is_convolution:
            return np.moveaxis(matmul(gradient, taps[0, 0].T, provider), -1, self.input_axis)
        product = np.multiply if taps.shape[-1] == 1 else partial(matmul, provider=provider)
        if self._is_pointwise(data_shape, gradient.shape):
            part = gradient.reshape(len(gradient), self.groups, taps.shape[-1], -1)
            return np.asarray(product(taps[0], part)).reshape(data_shape)
        input_gradient = np.zeros(data_shape, np.float32)
        for tap, fine, coarse in self._window(data_shape, gradient.shape).regions():
            source, target = (coarse, fine) if self.node.op == "Conv" else (fine, coarse)
            part = gradient[source].reshape(len(gradient), self.groups, taps.shape[-1], -1)
            input_gradient[target] += product(taps[tap], part).reshape(input_gradient[target].shape)
        return input_gradient

    def _is_pointwise(self, data_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> bool:
        """Whether each output position of this convolution reads only the same input position."""
        is_padded = any(self.node.attributes.get("pads", ()))
        return max(self.shape[2:]) == 1 and data_shape[2:] == output_shape[2:] and not is_padded

    def _window(self, data_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> Window:
        grids = (data_shape[2:], output_shape[2:])
        if grids not in self._windows:
            fine, coarse = grids if self.node.op == "Conv" else grids[::-1]
            self._windows[grids] = Window.of(self.node, self.shape[2:], fine, coarse)
        return self._windows[grids]

    @cached_property
    def _windows(self) -> dict[tuple[Grid, Grid], Window]:
        return {}


class LayerVjp:
    """A function object that returns the gradient of a layer's input, given that of its output.

    That of a Conv runs in onnxruntime, which is faster at it than numpy. With stride 1, it is a
    Conv with the mirrored kernel. With a larger stride, the input positions fall into phases, such
    as the even and the odd ones. Each phase is reached by only some of the kernel's taps, so it has
    a smaller Conv of its own (polyphase decomposition).
    """

    def __init__(self, network: Network, node: Node, provider: str = "cpu") -> None:
        self._network, self._weight = network, network.constants[node.inputs[1]]
        self._provider = provider
        self._linear = Linear(node, self._weight.shape)
        has_window = node.op == "Conv" and max(self._weight.shape[2:]) > 1
        # A session would hold the weight in memory once more.
        self._uses_session = has_window and not network.has_weights_on_disk
        self._by_grids: dict[tuple[Grid, Grid], Phases | None] = {}
        self._by_borders: dict[bytes, Phases | None] = {}

    def __call__(self, node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
        return [self.input_gradient(gradients[node.output], tensors[node.inputs[0]].shape)]

    def input_gradient(self, gradient: Array, data_shape: tuple[int, ...]) -> Array:
        is_small = max(gradient.size, math.prod(data_shape)) <= MOST_SESSION_ELEMENTS
        uses_session = self._uses_session and gradient.size and is_small
        phases = self._phases_for(data_shape[2:], gradient.shape[2:]) if uses_session else None
        if not phases:
            return self._linear.vjp(self._weight, gradient, data_shape, self._provider)
        session, positions = phases
        input_gradient = np.zeros(data_shape, np.float32)
        for name, part in session.run({GRADIENT: np.asarray(gradient, np.float32)}).items():
            if part.shape == data_shape:
                return part
            input_gradient[positions[name]] = part
        return input_gradient

    def _phases_for(self, fine: Grid, coarse: Grid) -> Phases | None:
        """Inputs of different sizes share a session if their borders are alike."""
        if (fine, coarse) not in self._by_grids:
            window = Window.of(self._linear.node, self._weight.shape[2:], fine, coarse)
            if (window.fine < window.strides).any():
                return None
            key = np.append(window.offsets, window.fine - window.coarse * window.strides).tobytes()
            if key not in self._by_borders:
                self._by_borders[key] = self._phases_of(window)
            self._by_grids[fine, coarse] = self._by_borders[key]
        return self._by_grids[fine, coarse]

    def _phases_of(self, window: Window) -> Phases | None:
        """Return None for the rare windows whose gradient would need a negative padding."""
        kernels = self._linear.kernels(self._weight).swapaxes(1, 2)
        all_shifts, phases = np.divmod(window.offsets, window.strides)
        inputs = {GRADIENT: Tensor(np.dtype(np.float32)).declared(GRADIENT)}
        new = NetworkBuilder(Network(self._network.header, [], {}, inputs, {}))
        positions = {}
        for phase in np.unique(phases, axis=0):
            taps = np.flatnonzero((phases == phase).all(axis=1))[::-1]
            shifts = all_shifts[taps]
            sizes = np.array([len(np.unique(along_axis)) for along_axis in shifts.T])
            missing = -((phase - window.fine) // window.strides) - window.coarse
            pads = np.append(shifts.max(axis=0), missing - shifts.min(axis=0))
            if pads.min() < 0:
                return None
            dilations = np.ptp(shifts, axis=0) // (sizes - 1).clip(1)
            name = new.op(
                "Conv",
                GRADIENT,
                kernels[..., taps].reshape(-1, kernels.shape[2], *sizes),
                pads=pads.tolist(),
                dilations=dilations.clip(1).tolist(),
                group=self._linear.groups,
            )
            steps = (slice(a, None, b) for a, b in zip(phase, window.strides, strict=True))
            positions[name] = (slice(None), slice(None), *steps)
        convolutions = new.result().with_outputs(positions)
        return Phases(Session(convolutions, provider=self._provider, arena=False), positions)
