"""Fit one layer's integer weights and bias to what the float layer gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantkit.algorithms.reconstruction.moments import CHUNK, Moments, Rows
from quantkit.algorithms.reconstruction.regression import regress
from quantkit.algorithms.reconstruction.weight_ranges import quantize_weights
from quantkit.graph.evaluate import Function, function_of
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network, Node
from quantkit.quant.encoding import Encodings
from quantkit.sensitivity.sensitivity import Sensitivity
from quantkit.simulate.round_to_nearest import WeightScales
from quantkit.targets.plan import Layer
from quantkit.utils.arrays import Array

SALIENT_SHARE = 0.8  # of the rows are picked by their effect on the results; the rest evenly
MINOR = 0.5  # of the mean salience
CUT_WEIGHT = 1e-3
ROWS_PER_COLUMN, FEWEST_ROWS = 16, 256


@dataclass(frozen=True)
class ReconstructionConfig:
    """How much work one layer may take."""

    rows: int
    tries: int  # ranges tried for a small weight
    tried_weights: int  # weights rounded over all those tries
    own_hessians: int  # elements, if each output is to have a Gram matrix of its own


class LayerFit:
    def __init__(
        self,
        network: Network,
        layer: Layer,
        activation: Sequence[Node],
        encodings: Encodings,
        sensitivity: Sensitivity,
        config: ReconstructionConfig,
    ) -> None:
        self._layer, self._sensitivity, self._config = layer, sensitivity, config
        self._data = encodings.tensors[layer.data]
        is_summed = any(node.op == "Add" for node in network.readers[layer.output])
        self._result = encodings.tensors.get(layer.output) if is_summed else None
        self._linear = Linear(layer.node, network.constants[layer.weight].shape)
        self._matrices = self._linear.matrices(network.constants[layer.weight])
        self._bias = network.constants[layer.bias] if layer.bias else None
        _, outputs, columns = self._matrices.shape
        is_small = outputs == 1 or self._matrices.size * columns <= config.own_hessians
        self._activation = function_of(network, activation) if activation and is_small else None
        self._most_threads = 1
        self.rows = (
            config.rows // 4 if outputs == 1 else max(config.rows, ROWS_PER_COLUMN * columns)
        )

    def limit_memory(self, budget: float) -> bool:
        """Take fewer rows if need be. False if the layer's matrices alone are too large."""
        groups, outputs, columns = self._matrices.shape
        matrices = 4 * (5 * groups * columns**2 + 14 * self._matrices.size)
        row = groups * (2 * columns + 24 * outputs)
        self.rows = min(self.rows, int((budget - matrices) // row))
        spare = budget - matrices - self.rows * row
        self._most_threads = max(int(spare // (4 * groups * columns**2 + 8 * CHUNK)), 1)
        return self.rows >= FEWEST_ROWS

    def gather(self, sample: int, wanted: int, integers: Array, floats: Array) -> Rows:
        """About `wanted` rows, from the layer's quantized input and its float output."""
        targets = self._linear.by_channel(floats)
        salience = self._salience(sample, targets.shape[1])
        places, weights = _pick(sample, wanted, salience)
        patches = self._linear.patches(integers, floats.shape, places, self._data.zero_point)
        targets = targets.take(places, axis=1).reshape(len(patches), -1, len(places))
        if result := self._result:
            # A normalization may follow the sum. Where one channel is clipped by far, to fit the
            # others would upset their ratios to it.
            reach = (result.high - result.low) / 2
            is_cut = (targets.max((0, 1)) > result.high + reach) | (
                targets.min((0, 1)) < result.low - reach
            )
            weights = weights * np.where(is_cut, CUT_WEIGHT, 1)
        samples = np.full(len(places), sample)
        return Rows(patches, targets, weights[None, None], samples, salience[places] < MINOR)

    def solve(self, parts: Sequence[Rows], threads: int) -> Encodings:
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        rows = Rows(*(np.concatenate(field, axis=-1) for field in fields))
        if self._activation:
            rows = replace(rows, weights=rows.weights * _felt(self._activation, rows.targets))
        moments = Moments.of(
            rows, self._matrices, self._bias, self._data, min(threads, self._most_threads)
        )
        solution = regress(moments, self._data.scale)
        tries = min(max(self._config.tried_weights // self._matrices.size, 1), self._config.tries)
        importance = self._importance().reshape(len(solution.weights), -1)
        scales_for = partial(WeightScales.of, self._layer, self._data, bias=self._bias)
        scales, integers = quantize_weights(solution, importance, tries, self._layer, scales_for)
        stored = self._linear.weight(integers.reshape(self._matrices.shape))
        if self._bias is None:
            return scales.stored(stored, None)
        rounded = (integers.reshape(len(scales.scale), -1).T - scales.zero_point) * scales.scale
        change = (
            rounded.T.reshape(importance.shape + integers.shape[1:]).swapaxes(1, 2)
            - moments.original
        )
        return scales.stored(
            stored, self._bias + (solution.shift - moments.input_means @ change).ravel()
        )

    def _salience(self, sample: int, total: int) -> Array:
        known, salience = self._sensitivity.places[sample : sample + 1], np.ones(total)
        if known and (effect := known[0].get(self._layer.output, np.zeros(1))).any():
            salience += SALIENT_SHARE * (effect / effect.mean(dtype=float) - 1)
        return salience

    def _importance(self) -> Array:
        outputs = self._matrices.shape[0] * self._matrices.shape[1]
        effects = self._sensitivity.channels.get(self._layer.output, np.zeros(outputs))
        return np.asarray(effects / (effects.mean() or 1) + 0.002)


def _pick(sample: int, wanted: int, salience: Array) -> tuple[Array, Array]:
    """Places of the output, and how many places each stands for."""
    if (total := len(salience)) <= wanted:
        return np.arange(total), salience
    strata = np.arange(wanted) + np.random.default_rng([sample, total]).random(wanted)
    picked = np.searchsorted(np.cumsum(salience), strata * total / wanted).clip(max=total - 1)
    places, counts = np.unique(picked, return_counts=True)
    return places, counts * total / wanted


def _felt(activation: Function, targets: Array) -> Array:
    """How much an error in each target shows after the activation: little, where that is flat."""
    spread = targets.std(axis=-1, keepdims=True) + 1e-12

    def slope(reach: Array) -> Array:
        rise = activation(targets + reach) - activation(targets - reach)
        return np.asarray(np.square(rise / (2 * reach)))

    return slope(0.3 * spread) + 0.2 * slope(spread) + 0.002
