"""Find the channel factors that leave the least rounding noise at the results.

A tensor's noise is its squared range times the summed sensitivity of its elements. Scaling a
channel up makes it less sensitive, but may widen the range. With the range smoothed to a p-norm,
the total is convex in the logarithms of the factors. Each factor moves by the ratio of what it
gains to what it costs, so weak and strong tensors converge alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.utils.arrays import Array

ROUNDS = 120
POWER = 8  # of the norm; well short of the maximum, it leaves unimportant channels headroom
WEIGHT_NOISE = 0.5  # the share of a weight's rounding noise that the refit leaves


class NoiseGradient:
    """The derivative of the noise by each log factor, split by its sign."""

    def __init__(self, count: int) -> None:
        self.up, self.down = np.zeros(count), np.zeros(count)

    def add(self, numbers: Array, up: Array, down: Array) -> None:
        np.add.at(self.up, numbers.ravel(), up.ravel())
        np.add.at(self.down, numbers.ravel(), down.ravel())


@dataclass(frozen=True)
class ActivationNoise:
    """The channels that share one encoding."""

    numbers: Array
    extents: Array  # below and above zero
    sensitivities: Array

    def pull(self, factors: Array, pulls: NoiseGradient) -> None:
        p = POWER
        own = factors[self.numbers]
        powers = (self.extents * own) ** p
        sums = powers.sum(axis=1, keepdims=True) + 1e-300
        span = (sums ** (1 / p)).sum()
        shares = (powers * sums ** (1 / p - 1)).sum(axis=0) / span
        top = (self.extents * own).max(axis=1).sum()
        noises = top**2 * self.sensitivities / own**2
        pulls.add(self.numbers, noises, noises.sum() * shares)


@dataclass(frozen=True)
class WeightNoise:
    """A layer's weight, as groups x outputs x inputs.

    It is taken to have one scale even where each channel has its own. Left that free, the factors
    fit the samples too closely, which costs up to 2 dB.
    """

    outputs: Array  # channel numbers
    inputs: Array
    powers: Array  # the magnitudes to POWER, summed over the taps
    sensitivities: Array  # of the outputs
    variances: Array  # of the inputs, times the taps

    def pull(self, factors: Array, pulls: NoiseGradient) -> None:
        p = POWER
        rows, columns = factors[self.outputs], factors[self.inputs]
        by_row = rows**p * (self.powers @ columns[..., None] ** -p)[..., 0]
        by_column = columns**-p * (rows[:, None] ** p @ self.powers)[:, 0]
        total = by_row.sum() + 1e-300
        felt, fed = self.sensitivities / rows**2, self.variances * columns**2
        span = 4 * total ** (2 / p) * WEIGHT_NOISE
        row_noises = span * felt * fed.sum(axis=1, keepdims=True)
        column_noises = span * fed * felt.sum(axis=1, keepdims=True)
        noise = row_noises.sum()
        pulls.add(self.outputs, row_noises, noise * by_row / total)
        pulls.add(self.inputs, noise * by_column / total, column_noises)


def solve_factors(
    noises: Sequence[ActivationNoise | WeightNoise], lowest: Array, highest: Array
) -> Array:
    factors = np.ones(len(lowest))
    for _ in range(ROUNDS):
        pulls = NoiseGradient(len(factors))
        for noise in noises:
            noise.pull(factors, pulls)
        ratios = (pulls.up + 1e-200) / (pulls.down + 1e-200)
        factors = (factors * (ratios ** (0.7 / (POWER + 2))).clip(0.7, 1.4)).clip(lowest, highest)
    return factors
