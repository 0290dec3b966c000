"""The rewrite `rotate`: QuaRot (Ashkboos et al. 2024), which spreads a stream's outlier channels.

A few channels of a transformer's residual stream are far wider than the others. A rotation mixes
them into all channels. A normalization without gain and offset commutes with any rotation that
keeps the all-ones vector. So the gain and offset move into the layers that read them, the layers
that write to the stream rotate their outputs, and the layers that read it rotate back. Only
constants change, but a layer that takes an offset gets a bias if it has none.
"""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit.arrays import Array
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.channels import axis_after, axis_before, commutes_with_rotation
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.layers import Linear
from quantkit.graph.operators.table import Kind
from quantkit.graph.provenance import rotate, rotation_matrix, with_rotated
from quantkit.graph.queries import Norm, find_norms, kind_of, operands, weight_axis
from quantkit.methods.candidates import Rewritten
from quantkit.methods.rewrites.rewriting import dense_layers
from quantkit.quant.weights import Layer
from quantkit.targets.plan import Plan

# Like moves, these let a normalization's offset pass. A sum would multiply it.
AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")


def rotate_streams(network: Network, plan: Plan, frozen: Collection[str]) -> Rewritten | None:
    """Rotate each stream in which every operator allows it. None if there is no such stream."""
    norms, dense = list(find_norms(network)), dense_layers(network, plan)
    constants = dict(network.constants)
    rotated: dict[str, int] = {}
    altered: list[str] = []
    visited: set[str] = set()
    for norm in norms:
        sizes = network.tensors[norm.input].sizes
        if norm.input in visited or not sizes or sizes[-1] < 2:
            continue
        stream = _Stream(network, dense, norms, constants, width=sizes[-1])
        is_exact = stream.rotate_from(norm.input, axis=len(sizes) - 1)
        visited.update(stream.axes)
        if is_exact and {*stream.axes, *stream.altered}.isdisjoint(frozen):
            constants |= stream.changed
            rotated |= stream.axes
            altered += sorted(stream.altered)
    if not rotated:
        return None
    result = _with_new_biases(replace(network, constants=constants), dense)
    return Rewritten(with_rotated(result, rotated, altered), stale=frozenset([*rotated, *altered]))


def _bias_name(layer: Layer) -> str:
    return layer.bias or f"{layer.output}__bias"


def _with_new_biases(network: Network, dense: Mapping[Node, Layer]) -> Network:
    """Add each new bias behind its MatMul. The sum takes the name of the layer's result."""
    builder = NetworkBuilder(network)
    for node in network.nodes:
        layer = dense.get(node)
        if layer and not layer.bias and _bias_name(layer) in network.constants:
            product = builder.add(node.changed(outputs=[f"{node.output}__product"], name=node.name))
            builder.op("Add", product, _bias_name(layer), output=node.output)
        else:
            builder.add(node)
    return builder.result()


class _NotExactError(Exception):
    """The rotation of this stream would change the model's results."""


class _Stream:
    """The tensors that linear operators link to a normalization's input, and the new constants."""

    def __init__(
        self,
        network: Network,
        dense: Mapping[Node, Layer],
        norms: Sequence[Norm],
        constants: Mapping[str, Array],
        width: int,
    ) -> None:
        self.axes: dict[str, int] = {}  # the rotated axis of each tensor
        self.changed: dict[str, Array] = {}  # constants
        # Other tensors that get new values: normalizations, and products before their bias.
        self.altered: set[str] = set()
        self._network, self._dense = network, dense
        self._writers = {layer.output: layer for layer in dense.values()}
        self._norms = {node: norm for norm in norms for node in norm.nodes}
        self._constants = ChainMap(self.changed, dict(constants))
        self._matrix = rotation_matrix(width)
        self._waiting: list[str] = []
        self._crossed_norms: set[Norm] = set()

    def rotate_from(self, start: str, axis: int) -> bool:
        """Walk the stream in both directions. Return whether it can be rotated exactly."""
        try:
            self._reach(start, axis)
            while self._waiting:
                self._visit(self._waiting.pop())
        except _NotExactError:
            return False
        return True

    def _reach(self, name: str, axis: int | None) -> None:
        if axis is None or self.axes.get(name, axis) != axis:
            raise _NotExactError
        if name not in self.axes:
            self.axes[name] = axis
            self._waiting.append(name)

    def _visit(self, name: str) -> None:
        network, axis = self._network, self.axes[name]
        if name in network.outputs or name in network.inputs:
            raise _NotExactError
        if name in network.constants:
            self._rotate_constant(name, axis)
            return
        if name in self._writers:
            self._rotate_outputs(self._writers[name], axis)
        else:
            self._cross_backward(network.producer[name], axis)
        for reader in network.readers[name]:
            self._cross_forward(reader, name, axis)

    def _cross_backward(self, node: Node, axis: int) -> None:
        network = self._network
        if node in self._norms or not commutes_with_rotation(network, node):
            raise _NotExactError
        for source in operands(node):
            is_factor = node.op == "Mul" and source in network.constants
            if not is_factor:
                self._reach(source, axis_before(network, node, source, axis))

    def _cross_forward(self, node: Node, source: str, axis: int) -> None:
        if node in self._dense:
            self._rotate_inputs(self._dense[node], axis, gain=np.ones(1), offset=np.zeros(1))
        elif node in self._norms:
            if self._norms[node] not in self._crossed_norms:
                self._crossed_norms.add(self._norms[node])
                self._cross_norm(self._norms[node], axis)
        elif commutes_with_rotation(self._network, node):
            for output in node.outputs:
                self._reach(output, axis_after(self._network, node, source, axis))
        else:
            raise _NotExactError

    def _cross_norm(self, norm: Norm, axis: int) -> None:
        """Move the gain and offset through linear operators, into the layers that read them."""
        network = self._network
        if axis != (network.tensors[norm.input].rank or 0) - 1:
            raise _NotExactError
        gain = self._take_parameter(norm, index=0, neutral=1)
        offset = self._take_parameter(norm, index=1, neutral=0)
        self.altered.update(node.output for node in norm.nodes)
        waiting = {norm.output: axis}
        while waiting:
            name, axis = waiting.popitem()
            self.altered.add(name)
            if name in network.outputs:
                raise _NotExactError
            for node in network.readers[name]:
                if node in self._dense:
                    self._rotate_inputs(self._dense[node], axis, gain, offset)
                    continue
                after = axis_after(network, node, name, axis)
                if after is None or not _passes_gain_and_offset(network, node):
                    raise _NotExactError
                waiting |= dict.fromkeys(node.outputs, after)

    def _take_parameter(self, norm: Norm, index: int, neutral: float) -> Array:
        """Return the gain or the offset, and leave its neutral value in the normalization."""
        if index >= len(norm.parameters):
            return np.full(1, neutral)
        name, network = norm.parameters[index], self._network
        is_by_channel = np.size(network.constants.get(name, ())) == len(self._matrix)
        if not is_by_channel or len(network.readers[name]) > 1:
            raise _NotExactError
        self.changed[name] = np.full_like(network.constants[name], neutral)
        return network.constants[name].ravel()

    def _rotate_constant(self, name: str, axis: int) -> None:
        values = self._constants[name]
        is_by_channel = 0 <= axis < values.ndim and values.shape[axis] == len(self._matrix)
        if not is_by_channel or len(self._network.readers[name]) > 1:
            raise _NotExactError
        self.changed[name] = rotate(values, self._matrix, axis)

    def _rotate_outputs(self, layer: Layer, axis: int) -> None:
        """Let a layer write rotated outputs."""
        linear = Linear(layer.node, self._network.constants[layer.weight].shape)
        if axis != linear.output_axis % (self._network.tensors[layer.output].rank or 1):
            raise _NotExactError
        self.altered |= {layer.node.output} - {layer.output}
        if _bias_name(layer) in self._constants:
            self._rotate_constant(_bias_name(layer), 0)
        self._rotate_constant(layer.weight, weight_axis(layer.node) % len(linear.shape))

    def _rotate_inputs(self, layer: Layer, axis: int, gain: Array, offset: Array) -> None:
        """Let a layer take rotated inputs, to which it applies this gain and offset itself."""
        weight = self._constants[layer.weight]
        linear = Linear(layer.node, weight.shape)
        if axis != linear.input_axis % (self._network.tensors[layer.data].rank or 1):
            raise _NotExactError
        self.altered |= {layer.node.output} - {layer.output}
        kernels = linear.kernels(weight).astype(float)
        if offset.any():
            can_have_bias = layer.bias or layer.node.op == "MatMul"
            if not can_have_bias or any(layer.node.attributes.get("pads", ())):
                raise _NotExactError
            bias, shift = _bias_name(layer), kernels.sum(axis=-1)[0] @ offset
            self.changed[bias] = (self._constants.get(bias, 0) + shift).astype(np.float32)
        kernels = rotate(kernels * gain[:, None], self._matrix, 2)
        self.changed[layer.weight] = np.asarray(linear.weight(kernels), np.float32, order="C")


def _passes_gain_and_offset(network: Network, node: Node) -> bool:
    only_moves_or_averages = kind_of(node) is Kind.MOVE or node.op in AVERAGES
    is_linear = commutes_with_rotation(network, node)
    return only_moves_or_averages and is_linear and len(operands(node)) == 1
