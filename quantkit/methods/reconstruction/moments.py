"""The sums over a layer's rows from which its regression is solved.

The rows are summed in chunks. A chunk is either a worker's shard, or a part of the rows that the
workers sent. The chunks alternate between two halves, whose difference shows the noise of a sum.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.engine.workers.threads import in_parallel
from quantkit.graph.cut import Function
from quantkit.graph.products import matmul
from quantkit.methods.reconstruction.blocks import (
    ROWS_PER_TASK,
    add_to_diagonal,
    blocks,
    for_each,
    lower_product,
    mirror,
    product,
)
from quantkit.methods.reconstruction.rows import Rows, slope_weights
from quantkit.quant.encoding import Encoding

CHUNK = 2**19  # patch elements converted to float at a time; this many fit in the cache
SHORTEST_CHUNK = 2048  # rows
# A squared residual is an outlier above OUTLIER_RATIO times this quantile.
OUTLIER_QUANTILE, OUTLIER_RATIO = 0.9, 64


class Sums(NamedTuple):
    """Weighted sums over rows. Each is groups x Hessians per group x the two axes given."""

    squares: Array  # columns x columns, as `lower_product` leaves them
    products: Array  # columns x outputs: of inputs and residuals
    inputs: Array  # columns x 1
    residuals: Array  # 1 x outputs
    weight: Array  # 1 x 1
    squared_weight: Array  # 1 x 1


class Estimate(NamedTuple):
    """A mean over all rows, and a sample of its noise: the difference between their two halves."""

    value: Array
    noise: Array

    @classmethod
    def of(cls, first: Array, second: Array, first_share: Array) -> Self:
        """Each half is divided by the weight of both. Without a second half, all is noise."""
        ratio = np.where(first_share < 1, np.sqrt((1 - first_share) / first_share), 1)
        noise = first * ratio - second / ratio
        return cls(_by_problem(first + second), _by_problem(noise))


@dataclass(frozen=True)
class Moments:
    """The weighted means and covariances of a layer's inputs and residuals.

    A residual is the target minus the output of the original weights.
    """

    original: Array  # problems x columns x outputs: the float weights
    hessian: Array  # problems x columns x columns: the covariance of the inputs
    cross: Estimate  # problems x columns x outputs: the covariance of inputs and residuals
    input_means: Array  # problems x 1 x columns
    residual_means: Estimate  # problems x 1 x outputs
    effective_rows: Array  # problems x 1: the effective sample size, 1 / sum(weight^2)


@dataclass(frozen=True)
class CentredLayer:
    """The float layer, around a centre of its input. That keeps the float32 sums accurate."""

    matrices: Array  # groups x outputs x columns
    data: Encoding  # of the input
    input_centre: Array  # groups x columns x 1, in the input's integers
    output_centre: Array  # groups x outputs x 1: the layer's output there
    rounding_noise: float  # the squared residual that rounding the input causes in a row
    has_bias: bool  # Only a bias can absorb the means. Without one, the data is not centred.
    activation: Function | None  # With one, each output weights the rows by its own slopes.
    provider: str

    @classmethod
    def of(
        cls,
        matrices: Array,
        bias: Array | None,
        data: Encoding,
        channel_means: Array | None = None,
        activation: Function | None = None,
        provider: str = "cpu",
    ) -> Self:
        """`channel_means` are the input's, as far as they are known before any row is."""
        groups, outputs, columns = matrices.shape
        input_centre = np.full((groups, columns, 1), data.zero_point, np.float32)
        output_centre = np.zeros((groups, outputs, 1), np.float32)
        if bias is not None:
            if channel_means is not None:
                integers = data.quantize(np.nan_to_num(channel_means))
                input_centre.ravel()[:] = integers.repeat(input_centre.size // integers.size)
            output_centre = matrices @ data.dequantize(input_centre) + bias.reshape(groups, -1, 1)
        noise = float(np.vdot(matrices, matrices)) * data.scale**2 / 12
        # A worker receives a contiguous copy, and the layout changes how a product is rounded.
        matrices, has_bias = np.ascontiguousarray(matrices), bias is not None
        return cls(
            matrices, data, input_centre, output_centre, noise, has_bias, activation, provider
        )

    def sums(self, rows: Rows, threads: int = 1) -> Sums:
        """Return the sums of one chunk, without its outliers."""
        inputs = np.subtract(rows.patches, self.input_centre, dtype=np.float32, order="C")
        inputs *= np.float32(self.data.scale)
        residuals = np.subtract(rows.targets, self.output_centre, order="C")
        residuals -= product(self.matrices, inputs, threads, self.provider)
        is_kept = ~(rows.is_minor & _is_outlier(residuals, self.rounding_noise))
        weights = (rows.weights * is_kept).astype(np.float32)[None, None]
        if self.activation:
            weights = weights * slope_weights(rows.targets, self.activation)
        totals = [each.sum(axis=-1)[..., None, None] for each in (weights, np.square(weights))]
        if weights.shape[1] > 1:
            return Sums(*_sums_by_output(inputs, residuals, weights), *totals)

        roots = np.sqrt(weights)  # Both sides of each product carry the root of a row's weight.
        inputs *= roots
        residuals *= roots
        sums = (
            lower_product(inputs, threads, self.provider),
            product(inputs, residuals.swapaxes(1, 2), threads, self.provider),
            inputs @ roots.swapaxes(1, 2),
            roots @ residuals.swapaxes(1, 2),
        )
        return Sums(*(each[:, None] for each in sums), *totals)

    def chunk_sums(self, rows: Rows, threads: int) -> Iterator[Sums]:
        """Cut the rows into chunks, and yield the sums of each."""
        groups, _, columns = self.matrices.shape
        length = max(CHUNK // (groups * columns), SHORTEST_CHUNK, columns)
        chunks = [rows[part] for part in _chunks(rows.samples, length)]
        # A wide layer has few chunks, so the threads that are left share the products of each.
        sums = partial(self.sums, threads=max(threads // len(chunks), 1))
        return in_parallel(sums, chunks, threads)

    def moments(self, chunks: Iterable[Sums], threads: int = 1) -> Moments:
        """Merge the sums of the chunks, which this overwrites."""
        first, second = halves = _halves(chunks)
        weight = first.weight + second.weight
        effective_rows = weight**2 / (first.squared_weight + second.squared_weight)
        is_centred = self.has_bias / weight
        inputs, residuals = zip(
            *((half.inputs * is_centred, half.residuals * is_centred) for half in halves),
            strict=True,
        )
        mean, residual_mean = inputs[0] + inputs[1], residuals[0] + residuals[1]

        # A covariance is the mean of the products, less the product of the means.
        hessian = first.squares
        groups, hessians, columns, _ = hessian.shape

        def finish(rows: slice) -> None:
            part = hessian[:, :, rows, : rows.stop]
            part += second.squares[:, :, rows, : rows.stop]
            part /= weight
            part -= mean[:, :, rows] * mean[:, :, : rows.stop].swapaxes(2, 3)
            mirror(hessian, rows)

        for_each(finish, blocks(0, columns, ROWS_PER_TASK), threads)
        # Cancellation in that difference must not leave the matrix indefinite.
        add_to_diagonal(hessian, 1e-6 * columns * mean[..., 0] ** 2)
        cross = [
            half.products / weight
            - own_inputs * residual_mean
            - mean * (own_residuals - residual_mean * half.weight / weight)
            for half, own_inputs, own_residuals in zip(halves, inputs, residuals, strict=True)
        ]
        share, original = (
            first.weight / weight,
            self.matrices.reshape(groups, hessians, -1, columns),
        )
        input_means = mean + self.data.dequantize(self.input_centre)[:, None]
        return Moments(
            original=_by_problem(original).swapaxes(1, 2),
            hessian=_by_problem(hessian),
            cross=Estimate.of(cross[0], cross[1], share),
            input_means=_by_problem(input_means).swapaxes(1, 2),
            residual_means=Estimate.of(residuals[0], residuals[1], share),
            effective_rows=np.broadcast_to(effective_rows, (groups, hessians, 1, 1)).reshape(-1, 1),
        )


def _sums_by_output(inputs: Array, residuals: Array, weights: Array) -> list[Array]:
    """Return the first four of the `Sums`, where each output has its own weights."""
    (groups, columns, _), outputs = inputs.shape, weights.shape[1]
    if columns > 2 * outputs:
        rooted = (inputs * np.sqrt(weights[:, output, None]) for output in range(outputs))
        squares = np.stack([each @ each.swapaxes(1, 2) for each in rooted], axis=1)
    else:  # All outputs share the products of each pair of columns, so one product sums them.
        below, beside = np.tril_indices(columns)
        pairs = np.empty((groups, len(below), inputs.shape[2]), np.float32)
        for column in range(columns):
            start, end = column * (column + 1) // 2, column + 1
            np.multiply(inputs[:, :end], inputs[:, column:end], out=pairs[:, start : start + end])
        squares = np.empty((groups, outputs, columns, columns), np.float32)
        lower = matmul(weights, pairs.swapaxes(1, 2))
        squares[..., below, beside] = squares[..., beside, below] = lower
    weighted, by_row = residuals * weights, inputs.swapaxes(1, 2)
    products, means = matmul(weighted, by_row)[..., None], matmul(weights, by_row)[..., None]
    return [squares, products, means, weighted.sum(axis=-1)[..., None, None]]


def _halves(chunks: Iterable[Sums]) -> list[Sums]:
    halves: list[Sums] = []
    for number, sums in enumerate(chunks):
        if number < 2:
            halves.append(sums)
            continue
        for total, more in zip(halves[number % 2], sums, strict=True):
            total += more
    return halves if len(halves) == 2 else [*halves, Sums(*map(np.zeros_like, halves[0]))]


def _is_outlier(residuals: Array, rounding_noise: float) -> Array:
    """Flag the rows with a very large residual, as after a huge value was clipped.

    Such rows would distort the whole fit. The rounding noise is a floor for the usual residual,
    because in sparse data most rows have none at all.
    """
    squares = np.einsum("gor,gor->r", residuals, residuals)
    rank = round(OUTLIER_QUANTILE * (len(squares) - 1))
    usual = max(np.partition(squares, rank)[rank], rounding_noise)
    return np.asarray(squares > OUTLIER_RATIO * usual)


def _chunks(samples: Array, length: int) -> Iterator[slice]:
    """Split the rows into an even number of chunks, each made of whole samples.

    Behind a filter, one sample may have all rows. They are then one chunk, which no other half
    confirms, so the regression changes nothing.
    """
    starts = np.flatnonzero(np.diff(samples, prepend=-1, append=-1))
    count = len(starts) - 1
    if count == 1:
        yield slice(None)
        return
    pairs = min(len(samples) // (2 * length), count // 2)
    chunks = 2 * max(pairs, 1)
    for chunk in range(chunks):
        yield slice(starts[chunk * count // chunks], starts[(chunk + 1) * count // chunks])


def _by_problem(array: Array) -> Array:
    """Merge the first two axes: groups, and Hessians per group."""
    return array.reshape(-1, *array.shape[2:])
