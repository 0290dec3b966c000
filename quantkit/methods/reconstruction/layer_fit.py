"""Fit one layer's integer weights and bias to the output of the float layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.engine.sensitivity import Sensitivity
from quantkit.engine.streams import Reader
from quantkit.graph.cut import Function, function_of
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.layers import Linear
from quantkit.methods.reconstruction.blocks import ROWS_PER_TASK, blocks
from quantkit.methods.reconstruction.gptq import search_weight_ranges
from quantkit.methods.reconstruction.moments import CHUNK, CentredLayer, Moments, Sums
from quantkit.methods.reconstruction.regression import Solution, regress
from quantkit.methods.reconstruction.rows import Rows, Targets, gathered_rows, slopes
from quantkit.quant.encoding import FEW_BITS, Encoding, Encodings
from quantkit.quant.weights import Layer, WeightScales

ROWS_PER_COLUMN, WIDE_COLUMNS = 2, 1024
# With few bits, the range matters far more. So it gets this many tries at least, and more work.
FEW_BITS_TRIES, FEW_BITS_WORK = 4, 16
FEWEST_SUMMED_ROWS = 128  # A shard with fewer cannot tell its outliers, so it sends its rows.
LEAST_IMPORTANCE = 0.002  # of a channel, relative to the mean

GAUSS_NEWTON_ROUNDS = 2
GAUSS_NEWTON_BLOCK = 32  # outputs at a time, to limit the memory
# As fractions of the rows. An output that is active in fewer rows than this is hardly changed.
GAIN_DAMPING, SHIFT_DAMPING = 2e-3, 2e-4
SLOPE_STEP = 0.05  # in standard deviations of the output
MOST_GAIN = 2
MIN_LAYER_BYTES = 2**25  # a layer's fit may take this much, even if the memory limit is lower


@dataclass(frozen=True)
class ReconstructionConfig:
    """Limits on the work that the reconstruction of one layer may take."""

    rows: int  # in the regression; wide and depthwise layers take half, or what their columns need
    tries: int  # ranges tried for a small weight
    tried_weights: int  # weights quantized over all those tries
    # Each output gets its own Hessian if all of them fit in this many elements.
    per_output_hessian_elements: int


@dataclass(frozen=True)
class LayerWork:
    """What those limits, and the memory, allow for one layer."""

    rows: int
    tries: int
    hessian_threads: int
    affords_hessian_per_output: bool
    memory_share: float

    @classmethod
    def of(
        cls,
        network: Network,
        layer: Layer,
        data: Encoding,
        config: ReconstructionConfig,
        memory: float,
    ) -> Self:
        weight = network.constants[layer.weight]
        groups, outputs, inputs, taps = Linear(layer.node, weight.shape).kernels(weight).shape
        columns = inputs * taps
        is_depthwise = outputs == 1

        # The memory holds some copies of the Hessian and the weights, then rows, then threads.
        hessian_bytes, weight_bytes = 4 * groups * columns**2, 4 * weight.size
        row_bytes = groups * (2 * columns * np.dtype(data.dtype).itemsize + 24 * outputs)
        spare = memory - (5 * hessian_bytes + 14 * weight_bytes)
        is_cheap = not is_depthwise and columns <= WIDE_COLUMNS
        wanted = max(config.rows if is_cheap else config.rows // 2, ROWS_PER_COLUMN * columns)
        rows = min(wanted, int(spare // row_bytes))
        spare -= rows * row_bytes
        threads = max(int(spare // (hessian_bytes + 8 * CHUNK)), 1)

        if layer.spec.bits <= FEW_BITS:
            tries = max(FEW_BITS_WORK * config.tried_weights // weight.size, FEW_BITS_TRIES)
        else:
            tries = max(config.tried_weights // weight.size, 1)

        is_small = weight.size * columns <= config.per_output_hessian_elements
        share = 1 - spare / memory
        return cls(rows, min(tries, config.tries), threads, is_depthwise or is_small, share)


@dataclass(frozen=True)
class LayerFit:
    """A float layer, with all that its fit needs but the rows. It can be sent to a worker."""

    layer: Layer
    linear: Linear
    centred: CentredLayer
    bias: Array | None
    importance: Array  # of each output channel
    late_activation: Function | None  # what follows the layer, if it is fitted to that at the end
    work: LayerWork

    @classmethod
    def of(
        cls,
        network: Network,
        layer: Layer,
        activation: Sequence[Node],
        data: Encoding,
        sensitivity: Sensitivity,
        work: LayerWork,
        provider: str,
    ) -> Self:
        weight = network.constants[layer.weight]
        bias = network.constants[layer.bias] if layer.bias else None
        linear = Linear(layer.node, weight.shape)
        matrices, seen = linear.matrices(weight), sensitivity.moments.get(layer.output)
        function = function_of(network, activation) if activation else None
        weighting = function if work.affords_hessian_per_output else None
        means = seen.means() if seen else None
        centred = CentredLayer.of(matrices, bias, data, means, weighting, provider)
        importance = _channel_importance(sensitivity, layer, matrices[..., 0].size)
        late = function if layer.spec.bits <= FEW_BITS and layer.bias else None
        return cls(layer, linear, centred, bias, importance, late, work)

    @property
    def is_wide(self) -> bool:
        """Whether threads can share the work of its solve."""
        return bool(self.centred.matrices.shape[2] > ROWS_PER_TASK)

    def is_summed_in_shards(self, rows_per_shard: int) -> bool:
        """Whether the workers send their sums. For a wide layer, the rows are fewer bytes."""
        _, outputs, columns = self.centred.matrices.shape
        hessians = outputs if self.centred.activation else 1
        sums = 4 * columns * (hessians * columns + outputs)
        rows = rows_per_shard * (columns + 4 * outputs)
        is_worth_it = sums <= rows and rows_per_shard >= FEWEST_SUMMED_ROWS
        return is_worth_it and not self.late_activation

    def reader(self, sends_sums: bool) -> Reader[Targets, Sums | Rows | None]:
        """Return what each worker does with its shard."""
        rows = partial(gathered_rows, self.linear, self.centred.data.zero_point)
        return partial(_summed, self.centred, rows) if sends_sums else rows

    def solve(self, shards: Sequence[Sums | Rows], threads: int = 1) -> Encodings:
        """Regress on the rows, round the weights, and correct the bias for the error that is left.

        The result also holds the regression's float weights, from which it was rounded.
        """
        layer, centred, shape = self.layer, self.centred, self.centred.matrices.shape
        parts = [each for each in shards if isinstance(each, Rows)]
        sums: Iterable[Sums] = (each for each in shards if isinstance(each, Sums))
        if parts:
            sums = centred.chunk_sums(Rows.joined(parts), min(threads, self.work.hessian_threads))
        moments = centred.moments(sums, threads)
        solution = regress(moments, centred.data.scale, threads)
        problems, columns, _ = solution.weights.shape

        importance = self.importance.reshape(problems, -1)
        scales, integers = search_weight_ranges(
            solution, importance, self.work.tries, layer, centred.data, self.bias, threads
        )
        weight = self.linear.weight(integers.reshape(shape))
        regressed = solution.weights[:, np.argsort(solution.order)]
        unrounded = {layer.weight: self.linear.weight(regressed.swapaxes(1, 2).reshape(shape))}
        if self.bias is None or not layer.bias:
            return scales.stored(weight, None).rounded_from(unrounded)

        dequantized = scales.dequantized(integers.reshape(layer.scale_count, -1))
        rounded = dequantized.reshape(problems, -1, columns).swapaxes(1, 2)
        bias = self.bias + _bias_correction(rounded, moments, solution)
        unrounded[layer.bias] = self.bias + _bias_correction(regressed, moments, solution)

        if self.late_activation:
            matrices = dequantized.reshape(shape).astype(np.float32)
            scales, bias = fit_to_activation(self.late_activation, parts, matrices, scales, bias)
        return scales.stored(weight, bias).rounded_from(unrounded)


def _summed(
    layer: CentredLayer,
    read: Reader[Targets, Rows | None],
    batches: Sequence[tuple[Targets, Array]],
) -> Sums | None:
    rows = read(batches)
    return layer.sums(rows) if rows else None


def layer_budget(memory: int) -> float:
    """Return the bytes that one layer's fit may take."""
    return max(memory / 2, MIN_LAYER_BYTES)


def _channel_importance(sensitivity: Sensitivity, layer: Layer, channels: int) -> Array:
    """Return how much an error in each output channel matters, relative to the mean."""
    by_channel = sensitivity.channels.get(layer.output, np.zeros(channels))
    return np.asarray(by_channel / (by_channel.mean() or 1) + LEAST_IMPORTANCE)


def _bias_correction(weights: Array, moments: Moments, solution: Solution) -> Array:
    """Return the change of the bias that cancels the layer's mean error with these weights.

    `weights` are problems x columns x outputs.
    """
    from_new_weights = moments.input_means @ (weights - moments.original)
    return np.ravel(solution.mean_residual - from_new_weights)


def fit_to_activation(
    activation: Function, parts: Sequence[Rows], matrices: Array, scales: WeightScales, bias: Array
) -> tuple[WeightScales, Array]:
    """Return the scales and the bias with the least squared error after the activation.

    Bias correction cancels the mean error over all positions. But a Relu passes only some of them,
    and at those the error of 4-bit weights still has a large mean. `matrices` are the dequantized
    weights.
    """
    products = [matrices @ scales.data.dequantize(part.patches) for part in parts]
    actual = np.concatenate(products, axis=-1).reshape(bias.size, -1)  # channels x rows
    actual += bias.reshape(-1, 1)
    targets = np.concatenate([part.targets for part in parts], axis=-1).reshape(actual.shape)
    weights = np.concatenate([part.weights for part in parts], dtype=np.float32)
    weights /= weights.sum()

    # A gain needs a scale for each channel, which the chip allows to have any value.
    spec = scales.layer.spec
    is_free = not spec.power_of_two and spec.max_scale_ratio == np.inf
    has_gains = is_free and len(scales.scale) == bias.size
    fits = [
        _gauss_newton(activation, actual[block], targets[block], weights, has_gains)
        for block in blocks(0, bias.size, GAUSS_NEWTON_BLOCK)
    ]
    gains = np.concatenate([fit.gains for fit in fits])
    shifts = np.concatenate([fit.shifts for fit in fits])
    if has_gains:
        scales = replace(scales, scale=scales.scale * gains)
    return scales, gains * bias + shifts


class _AffineFit(NamedTuple):
    gains: Array
    shifts: Array


def _gauss_newton(
    activation: Function, actual: Array, targets: Array, weights: Array, has_gains: bool
) -> _AffineFit:
    """Fit `activation(gain * actual + shift)` to `activation(targets)`, for each channel.

    `actual` and `targets` are channels x rows, and the rows' `weights` sum to 1.
    """
    mean = (actual @ weights)[:, None]
    std = np.sqrt(np.square(actual - mean) @ weights)[:, None] + np.float32(1e-12)
    # A channel changes by a sum of two terms, with a coefficient for each: channels x 2 x rows.
    gain_term = (actual - mean) / std if has_gains else np.zeros_like(actual)
    terms = np.stack([gain_term, np.ones_like(actual)], axis=1)
    coefficients = np.zeros((len(actual), 2, 1), np.float32)
    wanted = activation(targets)
    damping = np.diag([GAIN_DAMPING, SHIFT_DAMPING])
    for _ in range(GAUSS_NEWTON_ROUNDS):
        fitted = actual + (coefficients * terms).sum(axis=1)
        jacobian = terms * slopes(activation, fitted, SLOPE_STEP * std)[:, None]
        weighted = jacobian * weights
        curvature = weighted @ jacobian.swapaxes(1, 2) + damping
        descent = weighted @ (wanted - activation(fitted))[..., None] - damping @ coefficients
        coefficients += np.linalg.solve(curvature, descent)
    gains = (1 + coefficients[:, 0] / std).clip(1 / MOST_GAIN, MOST_GAIN)
    shifts = coefficients[:, 1] + (1 - gains) * mean
    return _AffineFit(gains[:, 0], shifts[:, 0])
