"""Cross-layer equalization (Nagel et al. 2019): scale channels between layers.

A layer multiplies each output channel by a factor, and the next layer divides by it again. The
float function stays the same, but narrow channels get more of the levels that they share with wide
ones. `channel_groups.py` finds the channels that can be scaled.

The factors minimize the predicted noise (`noise.py`) of activations and weights together. Scaling
a channel up makes it less sensitive, but may widen its tensor's range. With each range smoothed to
a p-norm, the total noise is convex in the logarithms of the factors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from quantkit.arrays import Array
from quantkit.engine.sensitivity import Sensitivity
from quantkit.engine.statistics import Statistics
from quantkit.graph.network import Network
from quantkit.graph.operators.layers import Linear
from quantkit.methods.candidates import GATE_SHUTS_AT, FloatModel
from quantkit.methods.channel_groups import FIXED, ChannelGroups
from quantkit.methods.noise import WeightSensitivity, layer_kernels, rounding_noise
from quantkit.quant.encoding import FEW_BITS, UINT8, QuantSpec

ROUNDS, MOMENTUM = 40, 2 / 3
# The p of the p-norm, a power of two. A moderate value leaves headroom for unimportant channels.
POWER = 8
LARGEST_FACTOR = 256.0
CLIP_MARGIN = 1.1
# A channel with a small range or sensitivity on the samples may have a larger one on new data. So
# these fractions of the mean over the channels are added to each channel.
UNSEEN_RANGE, UNSEEN_SENSITIVITY = 0.3, 0.02


def equalize(
    model: FloatModel, groups: ChannelGroups, sensitivity: Sensitivity
) -> tuple[Network, dict[str, Array]]:
    """Return the equalized graph, and the factors by which its tensors differ from the original.

    Scaling makes no calibration sample reach a Clip's bound.
    """
    noises = [
        *_activation_noises(model, groups, sensitivity),
        *_weight_noises(model.network, groups, sensitivity),
    ]
    lowest, highest = _limits(model.network, groups, model.all_statistics)
    factors = solve_factors(noises, lowest, highest)
    factors = np.array([float(f"{factor:.3g}") for factor in factors])  # to store them compactly
    for name in sorted(model.lineage.gate_scales):
        ids = groups.unscaled[name]
        exact = _with_exact_inverses(factors[ids], model.target.activation_spec)
        factors[ids] = np.where(ids == FIXED, 1, exact)
    by_tensor = {name: factors[ids] for name, ids in groups.tensors.items()}
    changed = {name: values for name, values in by_tensor.items() if (values != 1).any()}
    return _scaled(model.network, groups, factors), changed


def solve_factors(noises: Sequence["Noise"], lowest: Array, highest: Array) -> Array:
    """Return the factors between `lowest` and `highest` that minimize the total noise.

    Each round multiplies a factor by a power of the ratio of its gain to its cost. So tensors with
    little and with much noise converge equally fast. It also repeats a part of the last change.
    """
    factors = change = np.ones(len(lowest))
    for _ in range(ROUNDS):
        gradient = Gradient(len(factors))
        for noise in noises:
            noise.add_gradient(factors, gradient)
        ratios = (gradient.gain + 1e-200) / (gradient.cost + 1e-200)
        change = (ratios ** (0.7 / (POWER + 2))).clip(0.7, 1.4) * change**MOMENTUM
        previous, factors = factors, (factors * change).clip(lowest, highest)
        change = factors / previous
    return factors


class Gradient:
    """The derivative of the noise by each log factor, split by its sign.

    `gain` is the noise that a larger factor removes, and `cost` is the noise that it adds.
    """

    def __init__(self, count: int) -> None:
        self.gain, self.cost = np.zeros(count), np.zeros(count)

    def add(self, ids: Array, gain: Array, cost: Array) -> None:
        np.add.at(self.gain, ids.ravel(), gain.ravel())
        np.add.at(self.cost, ids.ravel(), cost.ravel())


class Noise(Protocol):
    """A part of the noise, as a function of the factors."""

    def add_gradient(self, factors: Array, gradient: Gradient) -> None: ...


@dataclass(frozen=True)
class Activation:
    """The channels of one quantized tensor."""

    ids: Array  # the group of each channel
    extents: Array  # 2 x channels: each channel's range below and above zero
    unit_noises: Array  # each channel's noise if its encoding had a range of 1
    encoding: int  # The tensors with the same number share one encoding.


class ActivationNoise:
    """The noise of many activations, as one list of channels. They must be sorted by encoding."""

    def __init__(self, activations: Sequence[Activation]) -> None:
        self._ids = np.concatenate([each.ids for each in activations])
        self._extents = np.concatenate([each.extents for each in activations], axis=1)
        self._unit_noises = np.concatenate([each.unit_noises for each in activations])
        numbers = np.concatenate([np.full(len(each.ids), each.encoding) for each in activations])
        _, self._starts, self._encodings = np.unique(
            numbers, return_index=True, return_inverse=True
        )

    def add_gradient(self, factors: Array, gradient: Gradient) -> None:
        """Add the gradient of each encoding's `range^2 * sum(unit noise / factor^2)`."""
        p, starts, encodings = POWER, self._starts, self._encodings
        channel_factors = factors[self._ids]
        extents = self._extents * channel_factors
        powers = extents**p
        sums = np.add.reduceat(powers, starts, axis=1) + 1e-300
        smooth_ranges = (sums ** (1 / p)).sum(axis=0)
        # Each channel's share of its range, as the p-norm smooths it.
        shares = (powers * (sums ** (1 / p - 1))[:, encodings]).sum(axis=0)
        shares /= smooth_ranges[encodings]
        exact_ranges = np.maximum.reduceat(extents, starts, axis=1).sum(axis=0)
        noises = exact_ranges[encodings] ** 2 * self._unit_noises / channel_factors**2
        gradient.add(self._ids, noises, np.add.reduceat(noises, starts)[encodings] * shares)


@dataclass(frozen=True)
class Weight:
    """A layer's weight. A kernel's noise is range^2 x its row's unit noise x its variance."""

    outputs: Array  # the group of each output channel, or row
    inputs: Array  # the group of each input channel, or column
    powers: Array  # groups x outputs x inputs: |weight|^POWER, summed over the kernel taps
    unit_noises: Array  # of the rows
    variances: Array  # of the columns


class WeightNoise:
    """The noise of many weights, as one block-diagonal matrix.

    A weight is assumed to have one scale, even if the target has one per channel. Without this
    constraint, the factors overfit the samples, which costs up to 2 dB.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._powers = [weight.powers for weight in weights]
        self._outputs = np.concatenate([weight.outputs for weight in weights])
        self._inputs = np.concatenate([weight.inputs for weight in weights])
        self._unit_noises = np.concatenate([weight.unit_noises for weight in weights])
        self._variances = np.concatenate([weight.variances for weight in weights])
        groups, outputs, inputs = np.transpose([powers.shape for powers in self._powers])
        self._row_ends, self._column_ends = np.cumsum(groups * outputs), np.cumsum(groups * inputs)
        # A block of the matrix is one group of one weight.
        blocks = np.arange(groups.sum())
        self._block_weights = np.repeat(np.arange(len(weights)), groups)
        self._row_blocks = np.repeat(blocks, outputs[self._block_weights])
        self._column_blocks = np.repeat(blocks, inputs[self._block_weights])

    def add_gradient(self, factors: Array, gradient: Gradient) -> None:
        """Add the gradient of each weight's noise. Its range is twice its p-norm, after scaling."""
        p, row_blocks, column_blocks = POWER, self._row_blocks, self._column_blocks
        row_weights = self._block_weights[row_blocks]
        column_weights = self._block_weights[column_blocks]
        rows, columns = factors[self._outputs], factors[self._inputs]
        by_row = rows**p * self._times_columns(columns**-p)
        by_column = columns**-p * self._times_rows(rows**p)
        totals = np.bincount(row_weights, by_row) + 1e-300
        squared_ranges = (4 * totals ** (2 / p))[self._block_weights]
        unit_noises, variances = self._unit_noises / rows**2, self._variances * columns**2
        over_columns = squared_ranges * np.bincount(column_blocks, variances)
        over_rows = squared_ranges * np.bincount(row_blocks, unit_noises)
        row_noises = unit_noises * over_columns[row_blocks]
        column_noises = variances * over_rows[column_blocks]
        shares = np.bincount(row_weights, row_noises) / totals
        gradient.add(self._outputs, row_noises, shares[row_weights] * by_row)
        gradient.add(self._inputs, shares[column_weights] * by_column, column_noises)

    def _times_columns(self, values: Array) -> Array:
        """Multiply the matrix by a value for each column."""
        pairs = zip(self._powers, np.split(values, self._column_ends[:-1]), strict=True)
        return np.concatenate([w @ part.reshape(len(w), -1, 1) for w, part in pairs], axis=None)

    def _times_rows(self, values: Array) -> Array:
        pairs = zip(self._powers, np.split(values, self._row_ends[:-1]), strict=True)
        return np.concatenate([part.reshape(len(w), 1, -1) @ w for w, part in pairs], axis=None)


class ChannelWeightNoise(WeightNoise):
    """The noise of weights with a scale for each output, on which only the inputs' factors act.

    With few bits, this noise is most of the total, so it is modelled as it is.
    """

    def add_gradient(self, factors: Array, gradient: Gradient) -> None:
        p, row_blocks, column_blocks = POWER, self._row_blocks, self._column_blocks
        columns = factors[self._inputs]
        by_row = self._times_columns(columns**-p) + 1e-300
        per_variance = 4 * by_row ** (2 / p) * self._unit_noises
        variances = self._variances * columns**2
        row_noises = per_variance * np.bincount(column_blocks, variances)[row_blocks]
        gains = columns**-p * self._times_rows(row_noises / by_row)
        costs = variances * np.bincount(row_blocks, per_variance)[column_blocks]
        # In a depthwise layer, the gain and the cost cancel.
        is_dense = (np.bincount(column_blocks) > 1)[column_blocks]
        gradient.add(self._inputs, gains * is_dense, costs * is_dense)


def _activation_noises(
    model: FloatModel, groups: ChannelGroups, sensitivity: Sensitivity
) -> list[Noise]:
    gated = _gated_tensors(model)
    activations = []
    for number, encoding in enumerate(model.plan.groups):
        for name in encoding.sources:
            observed = model.statistics[name]
            ids = _channel_ids(groups, name, observed)
            if ids is None or name not in sensitivity.channels:
                continue
            extents = np.stack([-observed.lows, observed.highs]).clip(0).astype(float)
            if name in gated:
                extents[0] = extents[0].clip(max=gated[name])
            extents += UNSEEN_RANGE * extents.mean(axis=1, keepdims=True)
            if encoding.spec.symmetric:
                extents = np.tile(extents.max(axis=0), (2, 1))
            sensitivities = _with_unseen(sensitivity.channels[name])
            unit_noises = rounding_noise(1 / encoding.spec.steps, sensitivities)
            activations.append(Activation(ids, extents, unit_noises, number))
    return [ActivationNoise(activations)] if activations else []


def _weight_noises(
    network: Network, groups: ChannelGroups, sensitivity: Sensitivity
) -> list[Noise]:
    weights: dict[type[WeightNoise], list[Weight]] = defaultdict(list)
    for layer, outputs in groups.outputs.items():
        if layer.output not in sensitivity.moments:
            continue
        powers = _summed_powers(layer_kernels(network, layer))
        of_weight = WeightSensitivity.of(network, layer, sensitivity)
        unit_step = 2.0 ** (8 - layer.spec.bits) / UINT8.steps  # Each bit halves the step.
        weight = Weight(
            outputs,
            groups.inputs[layer],
            network.stored(powers),
            rounding_noise(unit_step, _with_unseen(of_weight.outputs)),
            _with_unseen(of_weight.variances),
        )
        is_per_channel = layer.spec.bits <= FEW_BITS and layer.scale_count > 1
        weights[ChannelWeightNoise if is_per_channel else WeightNoise].append(weight)
    return [noise(each) for noise, each in weights.items()]


def _summed_powers(kernels: Array) -> Array:
    """Squaring is many times faster than numpy's general power."""
    powers = np.square(kernels, dtype=float)
    for _ in range(POWER.bit_length() - 3):
        powers *= powers
    return np.asarray(np.einsum("goit,goit->goi", powers, powers))


def _with_unseen(by_channel: Array) -> Array:
    return by_channel.ravel() + UNSEEN_SENSITIVITY * float(by_channel.mean())


def _channel_ids(groups: ChannelGroups, name: str, observed: Statistics) -> Array | None:
    """Return the group of each observed channel, or None if the groups lie in another pattern."""
    ids = groups.tensors.get(name, np.array(FIXED)).ravel()
    if len(ids) not in (1, len(observed.highs)):
        return None
    return np.broadcast_to(ids, observed.highs.shape)


def _gated_tensors(model: FloatModel) -> dict[str, float]:
    """Return each scaled gate's input, with the distance below zero at which the gate shuts."""
    distances = {}
    for scale in model.lineage.gate_scales:
        scaling = model.network.readers[scale][0]
        gate = model.network.readers[scaling.output][0]
        distances[scaling.inputs[0]] = GATE_SHUTS_AT[gate.op]
    return distances


def _limits(
    network: Network, groups: ChannelGroups, statistics: Mapping[str, Statistics]
) -> tuple[Array, Array]:
    """Return the lowest and the highest factor allowed for each channel group.

    A channel that comes near a Clip's bound is fixed. Any other must stay inside it, with a margin.
    """
    highest = np.full(groups.count, LARGEST_FACTOR)
    highest[FIXED] = 0
    for clip in groups.clips:
        observed = statistics.get(clip.output)
        ids = _channel_ids(groups, clip.output, observed) if observed else None
        if observed is None or ids is None:
            highest[groups.tensors[clip.output]] = 0
            continue
        low, high = (network.constants.get(clip.input(i), np.zeros(1)).item() for i in (1, 2))
        if low > 0 or high < 0:  # The Clip moves values away from zero.
            highest[ids] = 0
            continue
        for bound, peaks in ((low, observed.lows), (high, observed.highs)):
            if bound:
                reached = (peaks / bound).clip(1e-30) * CLIP_MARGIN
                np.minimum.at(highest, ids, 1 / reached)
    is_fixed = highest < 1
    return np.where(is_fixed, 1, 1 / LARGEST_FACTOR), np.where(is_fixed, 1, highest)


def _with_exact_inverses(factors: Array, spec: QuantSpec) -> Array:
    """Move each factor a little, so that its inverse is quantized with no error."""
    step = spec.step_size(0.0, 1 / factors.min())
    return np.asarray(1 / (np.rint(1 / factors / step).clip(1) * step))


def _scaled(network: Network, groups: ChannelGroups, factors: Array) -> Network:
    """Return the network with the factors of the groups applied to its constants."""
    constants = dict(network.constants)
    for layer, outputs in groups.outputs.items():
        linear = Linear(layer.node, constants[layer.weight].shape)
        rows = factors[outputs].reshape(linear.groups, -1, 1, 1)
        columns = factors[groups.inputs[layer]].reshape(linear.groups, 1, -1, 1)
        kernels = linear.kernels(constants[layer.weight]) * (rows / columns).astype(np.float32)
        constants[layer.weight] = network.stored(linear.weight(kernels))
        if layer.bias:
            constants[layer.bias] = (constants[layer.bias] * factors[outputs]).astype(np.float32)
    for name, ids in groups.scaled.items():
        constants[name] = (constants[name] * factors[ids]).astype(np.float32)
    for name, ids in groups.unscaled.items():
        constants[name] = (constants[name] * factors[ids] ** -1).astype(np.float32)
    return replace(network, constants=constants)
