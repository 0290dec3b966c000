"""Random gradients at a graph's results. Their magnitudes set the weight of each error."""

from collections.abc import Mapping

import numpy as np

from quantkit.graph.network import Network
from quantkit.graph.operators import OPERATORS, PROBABILITY
from quantkit.graph.queries import channel_axes, only_moves, operands
from quantkit.utils.arrays import Array

# A logit error of this size counts like an error as large as the result itself (0 dB).
LOGIT_SPREAD = 5
# The weight of the cells with a rare high score, relative to the whole score map.
RARE_WEIGHT = 3
MEAN_SCORE_FLOOR = 0.002  # added to each channel's mean score, to limit the rarity
# If the rarity of all cells sums to less than this, the map counts as having no rare cells.
MIN_TOTAL_RARITY = 50.0**2


class OutputGradients:
    """The source of the random gradients from which the backward pass starts."""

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
        """Return a tensor name and its gradient for the result `name`.

        The gradient is random signs divided by the result's norm, so an error counts relative to
        the result's energy. For a Softmax, the tensor is its logits.
        """
        values, node = tensors[name], self._network.producer.get(name)
        signs = random.integers(0, 2, values.shape, np.int8) * np.float32(2) - 1
        if node and node.op == "Softmax":
            return node.inputs[0], _logit_gradient(values, signs, node.attributes.get("axis", -1))
        weights = 1 / (np.vdot(values, values) + 1e-12)
        if name in self._probabilities and values.ndim > 1 and values.size:
            axis = 1 if values.ndim == 3 and values.shape[1] < values.shape[2] else values.ndim - 1
            weights += RARE_WEIGHT * _rare_cell_weights(values, self._axes.get(name, axis))
        return name, signs * np.sqrt(weights, dtype=np.float32)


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


def _rare_cell_weights(scores: Array, axis: int) -> Array:
    """Weight the cells where a usually low channel has a high score, as at a detected object.

    Such cells decide the task, but hold almost none of the score map's energy.
    """
    cell_axes = tuple(other for other in range(scores.ndim) if other != axis)
    squares = np.square(scores)
    # A cell's rarity is the square of its largest score^2 / (mean score of the channel).
    rarity = (squares / (scores.mean(cell_axes, keepdims=True) + MEAN_SCORE_FLOOR)).max(
        axis, keepdims=True
    ) ** 2
    shares = rarity / (rarity.sum() + MIN_TOTAL_RARITY)
    return np.asarray(shares / ((shares * squares).sum() + 0.5))
