"""Backpropagate a gradient from a float graph's results to every tensor before them.

With a random output gradient, the squared gradient at a tensor estimates how much of an error in
that tensor reaches the results. So one pass measures the sensitivity of every tensor.
"""

import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx

from quantkit.arrays import Array, Feed, other_axes
from quantkit.engine.runner import joined, parted
from quantkit.graph.channels import channel_axes
from quantkit.graph.cut import Function, function_of, run_node
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.gradients import Tensors, Vjp
from quantkit.graph.operators.layers import LayerVjp, Linear
from quantkit.graph.operators.table import PROBABILITY, Kind, operator
from quantkit.graph.queries import is_elementwise, kind_of, only_moves, operands
from quantkit.graph.session import LazySession
from quantkit.targets.plan import Plan

# A logit error of this size counts like an error as large as the result itself (0 dB).
LOGIT_SPREAD = 5
# The weight of the cells with a rare high score, relative to the whole score map.
RARE_WEIGHT = 3
MEAN_SCORE_FLOOR = 0.002  # added to each channel's mean score, to limit the rarity
# If the rarity of all cells sums to less than this, the map counts as having no rare cells.
MIN_TOTAL_RARITY = 50.0**2

DELTA = np.float32(0.01)  # the step of the finite differences
# float32 cannot represent larger element indices exactly.
MAX_INDEXED_ELEMENTS = 2**24


class ForwardPass(NamedTuple):
    """Where a backward pass starts."""

    tensors: Tensors  # all tensors of the graph
    output_gradients: Feed


class BackwardPass:
    """Runs a graph forward, and draws random gradients at its results for `autograd`.

    The magnitudes of those gradients set the weight of each error.
    """

    def __init__(self, network: Network, plan: Plan, provider: str = "cpu") -> None:
        self._network, self.autograd = network, Autograd(network, provider)
        self._session = LazySession(network.with_outputs(network.producer), provider=provider)
        self._axes, self._probabilities = channel_axes(network), _probabilities(network)
        self._results = dict.fromkeys(plan.results)
        for node in network.nodes:
            # No gradient passes an operator without a VJP, so its inputs count as results.
            if node.output in plan.before_results and not self.autograd.has_vjp(node):
                self._results |= dict.fromkeys(_live_floats(network, node))

    def start(self, *feeds: Feed) -> ForwardPass:
        """Run the samples as one batch."""
        batch = joined(feeds)
        tensors = {**self._network.constants, **self._session.run(batch), **batch}
        by_sample = {name: parted(tensors[name], len(feeds)) for name in self._results}
        gradients = []
        for index, feed in enumerate(feeds):
            results = {name: parts[index] for name, parts in by_sample.items()}
            with np.errstate(all="ignore"):
                gradients.append(self._output_gradients(feed, results))
        return ForwardPass(tensors, joined(gradients))

    def _output_gradients(self, feed: Feed, results: Feed) -> Feed:
        """Return one sample's gradients: random signs, scaled by the weight of an error."""
        # The seed comes from the sample's data, so sample order and threads have no effect.
        seed = [zlib.crc32(np.ravel(array).data) for array in feed.values()]
        random = np.random.default_rng(seed)
        gradients = {}
        for name, values in results.items():
            bits = np.unpackbits(random.integers(0, 256, -(-values.size // 8), np.uint8))
            signs = bits[: values.size].reshape(values.shape) * np.float32(2) - 1
            node = self._network.producer.get(name)
            if node and node.op == "Softmax":
                axis = node.attributes.get("axis", -1)
                gradients[node.inputs[0]] = _logit_gradient(values, signs, axis)
            else:
                weights = self._error_weights(name, values)
                gradients[name] = signs * np.sqrt(weights, dtype=np.float32)
        return gradients

    def _error_weights(self, name: str, values: Array) -> Array:
        """An error counts relative to the result's energy, and more at a rare high score."""
        weight = 1 / (np.vdot(values, values) + 1e-12)
        if name in self._probabilities and values.ndim > 1 and values.size:
            # Without a known channel axis, assume that there are fewer classes than cells.
            is_classes_first = values.ndim == 3 and values.shape[1] < values.shape[2]
            axis = self._axes.get(name, 1 if is_classes_first else values.ndim - 1)
            return np.asarray(weight + RARE_WEIGHT * _rare_cell_weights(values, axis))
        return np.asarray(weight)


def softened(probabilities: Array, axis: int) -> Array:
    """Return a Softmax's result at twice the temperature, so that less likely classes count."""
    result: Array = np.sqrt(probabilities) + 1e-6
    result /= result.sum(axis, keepdims=True)
    return result


def _logit_gradient(probabilities: Array, signs: Array, axis: int) -> Array:
    """Return a random gradient at a Softmax's logits, larger for the more likely classes.

    The logits are used because a confident Softmax has a gradient of almost zero.
    """
    soft = softened(probabilities, axis)
    gradient: Array = signs * np.sqrt(soft)
    gradient -= soft * gradient.sum(axis, keepdims=True)  # A common shift changes nothing.
    energy = max(float((soft * (1 - soft)).sum()), 1e-6)
    return gradient / np.float32(np.sqrt(energy) * LOGIT_SPREAD)


def _rare_cell_weights(scores: Array, channel_axis: int) -> Array:
    """Weight the cells where a usually low channel has a high score, as at a detected object.

    Such cells decide the task, but hold almost none of the score map's energy.
    """
    squares = np.square(scores)
    usual = scores.mean(other_axes(scores.ndim, channel_axis), keepdims=True) + MEAN_SCORE_FLOOR
    rarity = (squares / usual).max(channel_axis, keepdims=True) ** 2  # of each cell
    shares = rarity / (rarity.sum() + MIN_TOTAL_RARITY)
    return np.asarray(shares / ((shares * squares).sum() + 0.5))


def _probabilities(network: Network) -> set[str]:
    """Return the tensors that hold only probabilities."""
    names: set[str] = set()
    for node in network.nodes:
        moves_them = only_moves(network, node) and names.issuperset(operands(node))
        if moves_them or operator(node.op).bounds == PROBABILITY:
            names.update(node.outputs)
    return names


class Autograd:
    """Reverse-mode differentiation of a graph, mostly in numpy.

    A node's VJP, or vector-Jacobian product, turns its outputs' gradients into its inputs'.
    """

    def __init__(self, network: Network, provider: str = "cpu") -> None:
        """The `provider` computes the gradients of the layers, which are most of the arithmetic."""
        self._network, self._provider = network, provider
        # No VJP refers to this object. A cycle would keep their sessions alive for too long.
        self._vjps = {node: self._vjp(node) for node in network.nodes}

    def has_vjp(self, node: Node) -> bool:
        """Whether the node has a VJP, so that a gradient can pass through it."""
        return self._vjps[node] is not None

    def backward(
        self, tensors: Tensors, output_gradients: Tensors, unwanted: Collection[str] = ()
    ) -> Iterator[tuple[str, Array]]:
        """Yield each tensor that the results depend on, with its gradient, from last to first.

        A node is skipped if all its non-constant inputs are in `unwanted`.
        """
        pending, live = dict(output_gradients), self._network.live
        for node in reversed(self._network.nodes):
            gradients = {name: pending.pop(name) for name in node.outputs if name in pending}
            yield from gradients.items()
            vjp = self._vjps[node]
            is_wanted = any(name in live and name not in unwanted for name in node.reads)
            if vjp is None or not gradients or not is_wanted:
                continue
            for name, part in zip(node.inputs, vjp(node, tensors, gradients), strict=False):
                if name in live and tensors[name].dtype == np.float32:
                    part = _unbroadcast(part, tensors[name].shape)
                    pending[name] = pending[name] + part if name in pending else part
        yield from pending.items()

    def _vjp(self, node: Node) -> Vjp | None:
        network = self._network
        data = node.inputs[1:2] if node.op == "Where" else node.inputs[:1]
        is_float = all(network.tensors[name].dtype == np.float32 for name in (*data, node.output))
        if not is_float or not _live_floats(network, node):
            return None
        if Linear.of(network, node):
            return LayerVjp(network, node, self._provider)
        if gradient := operator(node.op).gradient:
            return gradient
        if is_elementwise(network, node):
            return _FunctionVjp(network, node)
        if kind_of(node) is Kind.MOVE and network.tensors[data[0]].size < MAX_INDEXED_ELEMENTS:
            return _MoveVjp(network)
        return None


@dataclass
class _FunctionVjp:
    """The VJP of any other element-wise operator, by central finite differences."""

    network: Network
    node: Node

    def __call__(self, node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
        function, x = self._function, tensors[node.inputs[0]]
        return [gradients[node.output] * (function(x + DELTA) - function(x - DELTA)) / (2 * DELTA)]

    @cached_property
    def _function(self) -> Function:
        return function_of(self.network, [self.node])


class _Origins(NamedTuple):
    """For each element of a node's outputs, the input element that it holds."""

    key: object  # the input's shape and the node's parameters, for which this is true
    indices: Feed  # by output; they count from 1, and 0 is a value from elsewhere


class _MoveVjp:
    """The VJP of an operator that only moves values.

    Running it on the element indices shows which input element each output element comes from.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._last = _Origins(None, {})

    def __call__(self, node: Node, tensors: Tensors, gradients: Tensors) -> list[Array]:
        data = tensors[node.inputs[0]]
        origins = self._origins(node, tensors)
        sums = [
            np.bincount(origins[name], gradient.ravel(), data.size + 1)
            for name, gradient in gradients.items()
        ]
        return [np.stack(sums).sum(axis=0)[1:].astype(np.float32).reshape(data.shape)]

    def _origins(self, node: Node, tensors: Tensors) -> Feed:
        data = tensors[node.inputs[0]]
        parameters = [tensors[name].tobytes() for name in node.reads if name not in operands(node)]
        key, last = (data.shape, parameters), self._last  # Another thread may replace `_last`.
        if last.key == key:
            return last.indices
        numbered = np.arange(1, data.size + 1, dtype=np.float32).reshape(data.shape)
        inputs = {name: tensors[name] for name in node.reads} | {node.inputs[0]: numbered}
        moved = run_node(self._network, _nearest(node), inputs)
        indices = {name: a.clip(0, data.size).astype(np.int32).ravel() for name, a in moved.items()}
        self._last = _Origins(key, indices)
        return indices


def _live_floats(network: Network, node: Node) -> list[str]:
    """Return the node's inputs that can have a gradient."""
    live = [name for name in node.reads if name in network.live]
    return [name for name in live if network.tensors[name].dtype == np.float32]


def _nearest(node: Node) -> Node:
    """Replace an interpolating Resize by a nearest one, which has about the same gradient."""
    if node.op != "Resize":
        return node
    copy = onnx.NodeProto(op_type=node.op, input=node.inputs, output=node.outputs)
    copy.attribute.extend(a for a in node.proto.attribute if a.name not in ("mode", "antialias"))
    return Node(copy)


def _unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Sum a gradient over the axes along which a tensor of this shape was broadcast."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.reshape(gradient.sum(axes), shape)
