"""Random gradients at a graph's results. Their sizes define which errors count, and how much."""

from collections.abc import Mapping

import numpy as np

from quantkit.graph.network import Network
from quantkit.graph.operators import OPERATORS, PROBABILITY
from quantkit.graph.queries import channel_axes, only_moves, operands
from quantkit.utils.arrays import Array

# An error of this many logits counts as one of a result's own size.
LOGIT_SPREAD = 5
# The cells in which something rare happens count this many times as much as the whole map.
RARE_WEIGHT = 3
QUIETEST_MEAN = 0.002
# A map whose cells are less surprising than this, all together, holds nothing rare.
LEAST_SURPRISE = 50.0**2


class OutputGradients:
    def __init__(self, network: Network) -> None:
        self._network, self._axes = network, channel_axes(network)
        self._probabilities: set[str] = set()
        for node in (node for node in network.nodes if node.op in OPERATORS):
            moves = only_moves(network, node) and self._probabilities.issuperset(operands(node))
            if moves or OPERATORS[node.op].bounds == PROBABILITY:
                self._probabilities.update(node.outputs)

    def at(
        self, name: str, tensors: Mapping[str, Array], random: np.random.Generator
    ) -> tuple[str, Array]:
        """A tensor and its gradient, such that the result's error counts relative to its energy."""
        values, node = tensors[name], self._network.producer.get(name)
        signs = random.integers(0, 2, values.shape, np.int8) * np.float32(2) - 1
        if node and node.op == "Softmax":
            return node.inputs[0], _logit_gradient(values, signs, node.attributes.get("axis", -1))
        weights = 1 / (np.vdot(values, values) + 1e-12)
        if name in self._probabilities and values.ndim > 1 and values.size:
            axis = 1 if values.ndim == 3 and values.shape[1] < values.shape[2] else values.ndim - 1
            weights += RARE_WEIGHT * _rare_cells(values, self._axes.get(name, axis))
        return name, signs * np.sqrt(weights, dtype=np.float32)


def softened(probabilities: Array, axis: int) -> Array:
    """A Softmax's result at twice the temperature, which gives the runners-up a say."""
    shares: Array = np.sqrt(probabilities) + 1e-6
    shares /= shares.sum(axis, keepdims=True)
    return shares


def _logit_gradient(probabilities: Array, signs: Array, axis: int) -> Array:
    """A confident Softmax has no slope, so its logits are weighed, the likelier ones more."""
    shares = softened(probabilities, axis)
    gradient: Array = signs * np.sqrt(shares)
    gradient -= shares * gradient.sum(axis, keepdims=True)  # A common shift changes nothing.
    energy = max(float((shares * (1 - shares)).sum()), 1e-6)
    return gradient / np.float32(np.sqrt(energy) * LOGIT_SPREAD)


def _rare_cells(scores: Array, axis: int) -> Array:
    """Weights for the cells in which a quiet channel fires, as where a detector sees an object.

    Such cells decide the task, yet hold almost none of the map's energy.
    """
    cells = tuple(other for other in range(scores.ndim) if other != axis)
    squares = np.square(scores)
    surprise = (squares / (scores.mean(cells, keepdims=True) + QUIETEST_MEAN)).max(
        axis, keepdims=True
    ) ** 2
    shares = surprise / (surprise.sum() + LEAST_SURPRISE)
    return np.asarray(shares / ((shares * squares).sum() + 0.5))
