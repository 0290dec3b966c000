"""The rows of a layer's regression: which output positions are taken, and how much each counts.

A layer has far more positions than its fit needs. They are drawn by their Fisher weights, so that
the fit is best where an error would change the model's results most.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.engine.sensitivity import Sensitivity
from quantkit.graph.cut import Function
from quantkit.graph.network import Network
from quantkit.graph.operators.layers import Linear
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.quant.weights import Layer

FISHER_SHARE = 0.8  # this fraction of the rows is drawn by sensitivity, the rest evenly
MINOR = 0.5  # a row is minor if its Fisher weight is below this
CLIPPED_ROW_WEIGHT = 1e-3  # the weight of a row whose output is far outside the range
FLAT_ROW_WEIGHT = 0.002  # the weight of a row at which the activation is flat


@dataclass(frozen=True)
class Rows:
    """The data for a layer's regression. The last axis holds the rows, sample after sample."""

    patches: Array  # groups x columns x rows: the layer's quantized input, as integers
    targets: Array  # groups x outputs x rows: the output of the float layer
    weights: Array  # rows
    samples: Array  # rows: the index of each row's sample
    is_minor: Array  # rows: whether an error there has little effect on the results

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(field, axis=-1) for field in fields))

    def __getitem__(self, part: slice) -> Self:
        return type(self)(*(field[..., part] for field in vars(self).values()))


@dataclass(frozen=True)
class Targets:
    """The part of a batch's `Rows` that comes from the float model."""

    output_shape: tuple[int, ...]  # of the layer's whole output
    positions: Array  # rows: where each row is in that output
    values: Array  # groups x outputs x rows
    weights: Array  # rows
    samples: Array
    is_minor: Array


@dataclass(frozen=True)
class RowSampler:
    """Chooses a layer's rows in a batch, and takes their targets from the float stream."""

    linear: Linear
    summed_output: Encoding | None  # of the layer's output, if an Add reads it
    by_position: Sequence[Array | None]  # the sensitivities in the first samples
    rows_per_sample: int

    @classmethod
    def of(
        cls,
        network: Network,
        layer: Layer,
        encodings: Encodings,
        sensitivity: Sensitivity,
        rows_per_sample: int,
    ) -> Self:
        is_summed = any(node.op == "Add" for node in network.readers[layer.output])
        return cls(
            linear=Linear(layer.node, network.constants[layer.weight].shape),
            summed_output=encodings.tensors.get(layer.output) if is_summed else None,
            by_position=[of_sample.get(layer.output) for of_sample in sensitivity.by_position],
            rows_per_sample=rows_per_sample,
        )

    def targets(self, samples: range, float_output: Array) -> Targets:
        """Choose the rows of a batch of samples, given the layer's float output."""
        by_channel = self.linear.by_channel(float_output)
        per_sample = by_channel.shape[1] // len(samples)
        fisher = self._fisher_weights(samples, per_sample)
        wanted = self.rows_per_sample * len(samples)
        positions, weights = _draw_positions(fisher, wanted, seed=samples[0])
        values = by_channel.take(positions, axis=1).reshape(self.linear.groups, -1, len(positions))
        if self.summed_output:
            weights = weights * _clipped_sum_weights(values, self.summed_output)
        return Targets(
            float_output.shape,
            positions,
            values,
            weights,
            samples=samples[0] + positions // per_sample,
            is_minor=fisher[positions] < MINOR,
        )

    def _fisher_weights(self, samples: range, positions: int) -> Array:
        """Return how much each position matters to the results. The mean of each sample is 1."""
        weights = np.zeros((len(samples), positions))
        for own, known in zip(weights, self.by_position[samples.start :], strict=False):
            own[:] = 0 if known is None else known
        means = weights.mean(axis=1, keepdims=True)
        weights *= FISHER_SHARE / np.where(means > 0, means, 1)
        weights += np.where(means > 0, 1 - FISHER_SHARE, 1)
        return weights.ravel()


def gathered_rows(
    linear: Linear, zero_point: int, batches: Sequence[tuple[Targets, Array]]
) -> Rows | None:
    """Return the rows of some batches, given the targets and the quantized input of each."""
    parts = []
    for targets, integers in batches:
        patches = linear.patches(integers, targets.output_shape, targets.positions, zero_point)
        parts.append(
            Rows(patches, targets.values, targets.weights, targets.samples, targets.is_minor)
        )
    return Rows.joined(parts) if parts else None


def slope_weights(targets: Array, activation: Function) -> Array:
    """Return each output's own row weights, which are low where its activation is flat.

    An error changes the activation's result by the slope, so the weight is the squared slope.
    """
    std = targets.std(axis=-1, keepdims=True) + 1e-12
    # The wide step counts the rows that only a large error would move out of the flat part.
    return np.asarray(
        np.square(slopes(activation, targets, 0.3 * std))
        + 0.2 * np.square(slopes(activation, targets, std))
        + FLAT_ROW_WEIGHT
    )


def slopes(activation: Function, values: Array, step: Array) -> Array:
    """Return the activation's mean slope within a `step` on both sides of each value."""
    return np.asarray((activation(values + step) - activation(values - step)) / (2 * step))


def _draw_positions(weights: Array, wanted: int, seed: int) -> tuple[Array, Array]:
    """Draw positions by stratified sampling, in proportion to weights whose mean is 1.

    Return the positions, and the total weight that each one stands for.
    """
    total = len(weights)
    if total <= wanted:
        return np.arange(total), weights
    drawn = weights.cumsum().searchsorted(_strata(seed, wanted, total))
    counts = np.bincount(np.minimum(drawn, total - 1))
    [positions] = counts.nonzero()
    return positions, counts[positions] * total / wanted


@lru_cache(256)  # Most layers have the size of the one before.
def _strata(seed: int, wanted: int, total: int) -> Array:
    """Return a random point in each of `wanted` equal parts of the range from 0 to `total`."""
    points = np.arange(wanted) + np.random.default_rng([seed, total]).random(wanted)
    return points * total / wanted


def _clipped_sum_weights(targets: Array, encoding: Encoding) -> Array:
    """Return weights that leave out the rows in which a term of a sum is heavily clipped.

    A normalization may follow the sum. Fitting the other channels of such a row would distort
    their ratios to the clipped one.
    """
    tolerance = (encoding.high - encoding.low) / 2
    is_too_high = targets.max((0, 1)) > encoding.high + tolerance
    is_too_low = targets.min((0, 1)) < encoding.low - tolerance
    return np.where(is_too_high | is_too_low, CLIPPED_ROW_WEIGHT, 1)
