"""What a layer's weights should be, given the inputs that it really gets.

A ridge regression from the quantized inputs to the float outputs, pulled toward the original
weights, makes up for as much of the earlier layers' error as a linear map can. Much of what it
finds is particular to the samples, so the change is shrunk by how little two halves of the rows
agree on it (the James-Stein rule).
"""

from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.reconstruction.moments import Moments
from quantkit.utils.arrays import Array

LEAST_DAMPING = 3e-4
DAMPING_PER_SCARCITY = 0.4  # scarcity is columns over rows
BANDS = 4  # of columns, from strong to weak, each trusted on its own


@dataclass(frozen=True)
class Solution:
    """Other weights `w` add `|factor.T @ (w - weights)|^2` to the squared error."""

    weights: Array  # problems x columns x outputs, with the columns in `order`
    factor: Array  # upper triangular
    order: Array
    shift: Array  # of the bias


def regress(moments: Moments, step: float) -> Solution:
    """`step` is the scale of the layer's input."""
    energies = np.diagonal(moments.hessian, axis1=1, axis2=2).clip(0)
    columns = energies.shape[1]
    share = LEAST_DAMPING + DAMPING_PER_SCARCITY * columns / moments.effective_rows
    damping = share * (energies + 0.3 * energies.mean(axis=1, keepdims=True))
    damping += 0.01 * step**2 + 1e-5 * energies.mean() + 1e-30  # for inputs that never moved
    # The strongest columns are rounded first, when the most are left to make up for them.
    back = np.argsort(energies.mean(axis=0), kind="stable")
    hessian = moments.hessian.take(back, axis=1).take(back, axis=2)
    hessian[:, np.arange(columns), np.arange(columns)] += damping[:, back]
    lower = _cholesky(hessian)
    found, chance = np.split(_solve(lower, np.concatenate(moments.cross, -1)[:, back]), 2, -1)
    bands = min(BANDS, columns) if found.shape[-1] > 1 else 1
    for band, doubt in zip(
        *(np.array_split(a, bands, axis=1) for a in (found, chance)), strict=True
    ):
        band *= _trust(band, doubt, (1, 2))
    weights = moments.original[:, back] + _solve(lower, found, transposed=True)
    shift = moments.residual_means[0] * _trust(*moments.residual_means, (0, 1, 2))
    return Solution(weights[:, ::-1], np.ascontiguousarray(lower[:, ::-1, ::-1]), back[::-1], shift)


def _trust(found: Array, chance: Array, axes: tuple[int, ...]) -> Array:
    doubt, strength = (np.square(a).sum(axes, keepdims=True) for a in (chance, found))
    return np.asarray(1 - doubt / (strength + 1e-30)).clip(0)


def _cholesky(hessian: Array) -> Array:
    from scipy import linalg  # It is slow to import, and --effort fast does without it.

    if len(hessian) > 1:
        return np.linalg.cholesky(hessian.astype(float)).astype(np.float32)
    return linalg.cholesky(hessian[0].T, lower=True, overwrite_a=True, check_finite=False)[None]


def _solve(lower: Array, right: Array, transposed: bool = False) -> Array:
    """numpy is quick at many small systems, and scipy at one large triangular one."""
    from scipy import linalg

    if len(lower) > 1:
        return np.linalg.solve(lower.swapaxes(1, 2) if transposed else lower, right)
    return linalg.solve_triangular(lower[0], right[0], "T" if transposed else "N", lower=True)[None]
