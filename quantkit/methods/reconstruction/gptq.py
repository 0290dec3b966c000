"""Round a layer's weights by GPTQ (Frantar et al. 2022), and search for their best range.

GPTQ minimizes the error of the layer's output, not of each weight. This is its LDL form (QuIP, Chee
et al. 2023), which needs no inverse. Weights are problems x columns x outputs. `exact` weights are
counted in steps above the lowest level. `factor` is upper triangular, and the Hessian is
`factor @ factor.T`.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from quantkit.arrays import Array
from quantkit.graph.products import matmul
from quantkit.methods.reconstruction.blocks import blocks, for_each
from quantkit.methods.reconstruction.regression import Solution
from quantkit.quant.encoding import Encoding, QuantSpec
from quantkit.quant.observers import RANGE_FRACTIONS, Range, RangeEnds, best_range
from quantkit.quant.weights import Layer, WeightScales

# Errors are fed back in products: to each panel of columns, and within a panel to each block.
PANEL, BLOCK, COLUMNS_PER_TASK = 512, 64, 128
SWEEPS = 2  # of the coordinate descent
MOST_HELD = 16  # weights of one output that others compensate for; the rest are only clipped

MANY_TRIES = 8  # with more tries than this, the search reaches further
MAX_TRIES_PER_CHANNEL = 12
BINS = 2048  # of the histogram that estimates the clipping error
# For each range and bin: the squared clipping error, if the largest value is 1.
SQUARED_EXCESS = (np.linspace(0, 1, BINS + 1) - RANGE_FRACTIONS[:, None]).clip(0) ** 2


class Rounding(NamedTuple):
    integers: Array  # shaped like the exact weights, from 0 to the number of steps
    errors: Array  # problems x outputs: the squared error that the rounding adds


class RoundedWeight(NamedTuple):
    scales: WeightScales
    integers: Array  # output channels x columns, in the layer's own order


def gptq(exact: Array, factor: Array, steps: int, threads: int = 1) -> Rounding:
    """Round column by column, with error feedback: each makes up for the errors before it."""
    pivots = _diagonal(factor)[:, None]
    adjusted, integers, errors = exact.copy(), np.empty_like(exact), np.empty_like(exact)

    def feedback(earlier: slice, later: slice) -> Array:
        """A part of the unit lower triangular L, where the Hessian is L.T @ diag(pivots^2) @ L."""
        return np.asarray(factor[:, earlier, later] / pivots[..., later]).swapaxes(1, 2)

    def feed_back(earlier: slice, later: slice) -> None:
        adjusted[:, later] += matmul(feedback(earlier, later), errors[:, earlier])

    for block in blocks(0, exact.shape[1], BLOCK):
        start = block.start
        if start and start % PANEL == 0:
            parts = blocks(start, min(start + PANEL, exact.shape[1]), COLUMNS_PER_TASK)
            for_each(partial(feed_back, slice(start)), parts, threads)
        feed_back(slice(start - start % PANEL, start), block)
        within_block = np.ascontiguousarray(feedback(block, block))
        # This loop runs once for each column of the model, so it avoids the slow `clip`.
        for i, j in enumerate(range(start, block.stop)):
            column, rounded = adjusted[:, j], integers[:, j]
            column += (within_block[:, i : i + 1, :i] @ errors[:, start:j])[:, 0]
            np.minimum(np.maximum(np.rint(column), 0), steps, out=rounded)
            np.subtract(exact[:, j], rounded, out=errors[:, j])
    return Rounding(integers, (pivots**2 @ (adjusted - integers) ** 2)[:, 0])


def gptq_with_refinement(exact: Array, factor: Array, steps: int) -> Rounding:
    """For small problems: move the weights into the range, run GPTQ, then coordinate descent."""
    factor = np.ascontiguousarray(factor)
    hessian = factor @ factor.swapaxes(1, 2)
    diagonal = _diagonal(hessian)
    integers = gptq(_into_range(exact, hessian, steps), factor, steps).integers
    descent = hessian @ (exact - integers)
    for _ in range(SWEEPS):
        for j in range(exact.shape[1]):  # Change this column's integers, if that lowers the error.
            best = np.rint(integers[:, j] + descent[:, j] / diagonal[:, j, None]).clip(0, steps)
            move = best - integers[:, j]
            integers[:, j] += move
            descent -= hessian[:, :, j, None] * move[:, None]
    return Rounding(integers, np.square(factor.swapaxes(1, 2) @ (exact - integers)).sum(axis=1))


def _into_range(exact: Array, hessian: Array, steps: int) -> Array:
    """Hold out-of-range weights at the range ends, and solve for the others to compensate.

    The weight that is furthest outside goes first, as in Optimal Brain Surgeon (Hassibi and Stork
    1993). Each move is in a direction that leaves the weights which are held already unchanged.
    """
    result, inverse = exact.copy(), np.linalg.inv(hessian.astype(float))
    problem, output = np.nonzero(((exact < -0.5) | (exact > steps + 0.5)).any(axis=1))
    current = exact[problem, :, output].astype(float)  # a row for each output with such a weight
    moves = np.empty((len(current), 0, exact.shape[1]))
    while len(current) and moves.shape[1] < min(MOST_HELD, exact.shape[1]):
        excess, each = current - current.clip(0, steps), np.arange(len(current))
        held = np.abs(excess).argmax(axis=1)
        move = inverse[problem, held] - np.einsum("nk,nkc->nc", moves[each, :, held], moves)
        move /= np.sqrt(move[each, held, None])
        current -= move * (excess[each, held] / move[each, held])[:, None]
        result[problem, :, output] = current
        left = ((current < -0.5) | (current > steps + 0.5)).any(axis=1)
        moves = np.concatenate([moves[left], move[left, None]], axis=1)
        problem, output, current = problem[left], output[left], current[left]
    return result.clip(0, steps)


def search_weight_ranges(
    solution: Solution,
    importance: Array,
    tries: int,
    layer: Layer,
    data: Encoding,
    bias: Array | None,
    threads: int = 1,
) -> RoundedWeight:
    """Run GPTQ with several ranges, and keep for each scale the one with the least error.

    `importance` is problems x outputs, and weights the error of each output.
    """
    problems, _, outputs = solution.weights.shape
    lows, highs = _starting_ranges(solution, importance, layer)
    fractions = np.asarray(_range_fractions(layer, tries))[:, None]
    tried = WeightScales.of(layer, data, lows * fractions, highs * fractions, bias)
    scales, zero_points = tried.scale, tried.zero_point  # tries x scales
    integers, errors = _round_all_tries(solution, scales, zero_points, layer.spec, threads)

    weighted = (errors * importance[:, None]).swapaxes(0, 1).reshape(*scales.shape, -1)
    costs = weighted.sum(axis=2) * scales.astype(float) ** 2  # The errors were in steps.
    best = costs.argmin(axis=0)  # the try for each scale

    each_scale = np.arange(layer.scale_count)
    best_scales = replace(
        tried, scale=scales[best, each_scale], zero_point=zero_points[best, each_scale]
    )
    best_by_output = best.repeat(importance.size // layer.scale_count).reshape(problems, outputs)
    chosen = integers[np.arange(problems)[:, None], :, best_by_output, np.arange(outputs)]
    in_own_order = chosen.reshape(problems * outputs, -1)[:, np.argsort(solution.order)]
    return RoundedWeight(best_scales, in_own_order + layer.spec.qmin)


def _round_all_tries(
    solution: Solution, scales: Array, zero_points: Array, spec: QuantSpec, threads: int
) -> Rounding:
    """Round the weights under each try's scales, in one pass that takes tries as more outputs.

    Both results get an axis for the tries, in front of their outputs.
    """
    problems, columns, outputs = solution.weights.shape

    def by_output(values: Array) -> Array:
        """Broadcast from tries x scales to problems x 1 x tries x outputs."""
        repeated = values.repeat(problems * outputs // values.shape[1], axis=1).astype(np.float32)
        return repeated.reshape(-1, problems, 1, outputs).transpose(1, 2, 0, 3)

    exact = solution.weights[:, :, None] / by_output(scales) + (by_output(zero_points) - spec.qmin)
    side_by_side = exact.reshape(problems, columns, -1).astype(np.float32, copy=False)
    method = gptq_with_refinement if outputs == 1 else partial(gptq, threads=threads)
    integers, errors = method(side_by_side, solution.factor, spec.steps)
    return Rounding(integers.reshape(exact.shape), errors.reshape(problems, -1, outputs))


def _range_fractions(layer: Layer, tries: int) -> list[float] | Array:
    """Return the fractions of the starting ranges to try.

    Other weights compensate for much of a clipped one, so the best range is often narrower.
    """
    has_one_scale = layer.scale_count == 1
    is_narrowed = has_one_scale and not layer.spec.power_of_two  # by `_uncompensated_range`
    wider_search = None if is_narrowed else layer.spec.weight_fractions(tries)
    if wider_search is not None:
        return wider_search
    if not has_one_scale:
        narrowest = 0.7 if tries > MANY_TRIES else 0.9
        return np.geomspace(1, narrowest, min(tries, MAX_TRIES_PER_CHANNEL))
    if tries == 1:
        return [0.97]
    return np.geomspace(1.05, 0.4 if tries > MANY_TRIES else 0.75, tries)


def _starting_ranges(solution: Solution, importance: Array, layer: Layer) -> tuple[Array, Array]:
    """Return the low and the high end for each scale, from which the search starts."""
    if layer.scale_count == 1:
        low, high = _uncompensated_range(solution, importance, layer.spec)
        return np.array([low]), np.array([high])
    lows = solution.weights.min(axis=1).reshape(layer.scale_count, -1).min(axis=1)
    highs = solution.weights.max(axis=1).reshape(layer.scale_count, -1).max(axis=1)
    return lows, highs


def _uncompensated_range(solution: Solution, importance: Array, spec: QuantSpec) -> Range:
    """Return the range that would be best if no other weight compensated for a clipped one.

    A clipping error is weighted by the Hessian's diagonal, and rounding noise by the squared
    pivots.
    """
    energies = np.einsum("pij,pij->pi", solution.factor, solution.factor)
    costs = (energies[:, :, None] * importance[:, None]).ravel()
    values = solution.weights.ravel()
    mirrored, highs = _upper_ends(-values, costs), _upper_ends(values, costs)
    lows = RangeEnds(-mirrored.values, mirrored.clipping_errors)
    rounding_gain = (_diagonal(solution.factor) ** 2).sum(axis=1) @ importance.sum(axis=1)
    return best_range(lows, highs, rounding_gain, spec)


def _upper_ends(values: Array, costs: Array) -> RangeEnds:
    """Return the upper ends to try. Each value's squared clipping error counts by its cost."""
    top = max(float(values.max()), 1e-30)
    bins = np.rint(values.clip(0) * (BINS / top)).astype(np.int32)
    errors = top**2 * (SQUARED_EXCESS @ np.bincount(bins, costs, BINS + 1))
    return RangeEnds(top * RANGE_FRACTIONS, errors)


def _diagonal(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=1, axis2=2)
