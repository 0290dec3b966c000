"""Find the best float weights for a layer, given its quantized inputs.

A ridge regression from the quantized inputs to the float outputs, regularized toward the original
weights, corrects as much of the earlier layers' error as a linear map can. Much of this correction
is specific to the samples. So it is shrunk according to how much two halves of the rows disagree on
it (James-Stein shrinkage; James and Stein 1961).
"""

from dataclasses import dataclass

import numpy as np

from quantkit.arrays import Array
from quantkit.methods.reconstruction.blocks import (
    CHOLESKY_BLOCK,
    Cholesky,
    add_to_diagonal,
    blocks,
    for_each,
    product,
)
from quantkit.methods.reconstruction.moments import Estimate, Moments

LEAST_DAMPING = 3e-4
DAMPING_PER_SCARCITY = 0.4  # scarcity is the number of columns divided by the number of rows
# Beyond this scarcity, shrinkage leaves too little of the correction to repay a wide layer's solve.
MOST_SCARCITY, NEVER_SCARCE = 2, 2048
GAIN_DAMPING = 0.1  # of that of the weights, since a gain is only one number
BANDS = 4  # the columns are sorted by energy into this many bands, each shrunk separately


@dataclass(frozen=True)
class Solution:
    """The result of the regression, in the form that GPTQ needs.

    Using other weights `w` adds `|factor.T @ (w - weights)|^2` to the squared error.
    """

    weights: Array  # problems x columns x outputs, with the columns in `order`
    factor: Array  # problems x columns x columns: upper triangular, of the damped Hessian
    order: Array  # the columns, in the order in which GPTQ rounds them
    mean_residual: Array  # problems x 1 x outputs, after shrinkage


def regress(moments: Moments, step: float, threads: int = 1) -> Solution:
    """Solve the ridge regression and shrink its correction. `step` is the input's scale."""
    energies = np.diagonal(moments.hessian, axis1=1, axis2=2).clip(0)  # problems x columns
    damping = _damping(energies, moments.effective_rows, step).astype(np.float32)
    start, cross = _with_gains(moments, GAIN_DAMPING * damping, threads)
    order = _gptq_order(energies)
    # GPTQ needs an upper triangular factor. That is the lower one of the reverse order, reversed.
    reverse = order[::-1]
    hessian = _reordered_lower_triangle(moments.hessian, reverse, threads)
    add_to_diagonal(hessian, damping[:, reverse])
    cholesky = Cholesky.in_place(hessian, threads)

    weights = start[:, reverse]
    if len(order) <= max(MOST_SCARCITY * moments.effective_rows.max(), NEVER_SCARCE):
        # The first of the two triangular solves whitens the correction and its noise.
        whitened = cholesky.solve(np.concatenate(cross, -1).take(reverse, axis=1), threads)
        correction = Estimate(*np.split(whitened, 2, axis=-1))
        _shrink_by_band(correction)
        weights += cholesky.solve(correction.value, threads, transposed=True)

    means = moments.residual_means
    return Solution(
        weights=weights[:, ::-1],
        factor=cholesky.lower[:, ::-1, ::-1],
        order=order,
        mean_residual=means.value * _shrinkage(means, axes=(0, 1, 2)),
    )


def _with_gains(moments: Moments, damping: Array, threads: int) -> tuple[Array, Estimate]:
    """Return the weights with a gain for each output, and the covariance that it leaves.

    Clipping and noise make a signal a little weaker. Few rows show that, but the shrinkage of the
    whole correction would drop it. The bias would then make up for it. That lowers the few values
    which pass a Relu once more, so the loss would grow from layer to layer.
    """
    weights, cross = moments.original, moments.cross
    if weights.shape[2] == 1:  # Its rows are weighted by its own slopes, so its mean is right.
        return weights, cross
    with_output = product(moments.hessian, weights, threads)  # the inputs' covariance with it
    variances = np.einsum("pco,pco->po", weights, with_output + damping[..., None] * weights)
    deviations = np.sqrt(variances.clip(0)).astype(np.float32) + 1e-30
    slopes = Estimate(*(np.einsum("pco,pco->po", weights, each) / deviations for each in cross))
    gains = (slopes.value * _shrinkage(slopes, axes=(0, 1)) / deviations)[:, None]
    return weights * (1 + gains), Estimate(cross.value - with_output * gains, cross.noise)


def _gptq_order(energies: Array) -> Array:
    """Put the columns with the most energy first, while many others can still compensate."""
    return np.argsort(energies.mean(axis=0), kind="stable")[::-1]


def _damping(energies: Array, effective_rows: Array, step: float) -> Array:
    """Return the ridge term of each column, which is larger if rows are scarce.

    It holds the weights near the original ones, in directions that the rows hardly show.
    """
    columns = energies.shape[1]
    relative = LEAST_DAMPING + DAMPING_PER_SCARCITY * columns / effective_rows
    damping: Array = relative * (energies + 0.3 * energies.mean(axis=1, keepdims=True))
    damping += 0.01 * step**2 + 1e-5 * energies.mean() + 1e-30  # for constant inputs
    return damping


def _shrinkage(estimate: Estimate, axes: tuple[int, ...]) -> Array:
    """Return the share of an estimate that is not noise, so that the rest is not fitted.

    This is the positive-part James-Stein factor, max(0, 1 - |noise|^2 / |value|^2).
    """
    energy = np.square(estimate.value).sum(axes, keepdims=True)
    noise_energy = np.square(estimate.noise).sum(axes, keepdims=True)
    return np.asarray(1 - noise_energy / (energy + 1e-30)).clip(0)


def _shrink_by_band(correction: Estimate) -> None:
    """Shrink the correction in place. Quiet and loud columns each get a factor of their own."""
    _, columns, outputs = correction.value.shape
    bands = min(BANDS, columns) if outputs > 1 else 1
    values = np.array_split(correction.value, bands, axis=1)
    noises = np.array_split(correction.noise, bands, axis=1)
    for value, noise in zip(values, noises, strict=True):
        value *= _shrinkage(Estimate(value, noise), axes=(1, 2))


def _reordered_lower_triangle(hessian: Array, order: Array, threads: int) -> Array:
    """Put the rows and columns in this order, a few rows at a time so that they stay in cache."""
    result = np.zeros_like(hessian)

    def copy(rows: slice) -> None:
        chosen = hessian.take(order[rows], axis=1)
        result[:, rows, : rows.stop] = chosen.take(order[: rows.stop], axis=2)

    for_each(copy, blocks(0, len(order), CHOLESKY_BLOCK), threads)
    return result
