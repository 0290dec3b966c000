"""Choose a weight's one range, by rounding it under several and keeping the best."""

from collections.abc import Callable

import numpy as np

from quantkit.arithmetic import Encoding
from quantkit.arrays import Array
from quantkit.observe.distribution import Range
from quantkit.observe.observers.mse import SHARES, best_range
from quantkit.refine.feedback import round_closely, round_with_feedback
from quantkit.refine.regression import Solution

LEVELS = 2048


def round_weights(
    solution: Solution, importance: Array, tries: int, widen: Callable[[Encoding], Encoding]
) -> tuple[Encoding, Array]:
    """The encoding, and codes with the columns in the layer's own order.

    `importance` is problems x outputs. `widen` makes an encoding fit for the layer's bias.
    """
    problems, _, outputs = solution.weights.shape
    low, high = _likely_range(solution, importance)
    # Other weights make up for much of a clipped one, so the best range is often narrower.
    shares = np.geomspace(1.05, 0.4 if tries > 8 else 0.75, tries) if tries > 1 else [0.97]
    encodings = [widen(Encoding.from_range(low * share, high * share)) for share in shares]
    exact = np.concatenate([solution.weights / e.scale + e.zero_point for e in encodings], axis=-1)
    method = round_closely if outputs == 1 else round_with_feedback
    codes, errors = method(exact.astype(np.float32), solution.factor)
    costs = (errors.reshape(problems, tries, outputs) * importance[:, None]).sum(axis=(0, 2))
    best = int(np.argmin(costs * [encoding.scale**2 for encoding in encodings]))
    chosen = codes[:, np.argsort(solution.order), best * outputs : (best + 1) * outputs]
    return encodings[best], chosen.astype(np.uint8)


def _likely_range(solution: Solution, importance: Array) -> Range:
    """The best range if nothing made up for a clipped weight."""
    energies = np.einsum("pij,pij->pi", solution.factor, solution.factor)
    costs = (energies[:, :, None] * importance[:, None]).ravel()
    values = solution.weights.ravel()
    (lows, under), (highs, over) = _clipping(-values, costs), _clipping(values, costs)
    pivots = np.diagonal(solution.factor, axis1=1, axis2=2)
    return best_range(-lows, highs, under, over, (pivots**2).sum(axis=1) @ importance.sum(axis=1))


def _clipping(values: Array, costs: Array) -> tuple[Array, Array]:
    """Upper ends to try, and the error of clipping at each."""
    top = max(float(values.max()), 1e-30)
    bins = np.rint(values.clip(0) * (LEVELS / top)).astype(np.int32)
    excess = (np.linspace(0, top, LEVELS + 1) - top * SHARES[:, None]).clip(0)
    return top * SHARES, excess**2 @ np.bincount(bins, costs, LEVELS + 1)
