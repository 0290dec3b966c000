"""The weighted sums that a layer's regression needs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.quant.encoding import Encoding
from quantkit.utils.arrays import Array
from quantkit.utils.parallel import in_parallel

CHUNK = 2**19  # elements of the patches that are floats at a time; these stay in the cache
SHORTEST_CHUNK = 2048
USUAL_SHARE, FAR = 0.9, 64  # a squared residual is far at this many times that quantile


@dataclass(frozen=True)
class Rows:
    """Observations of a layer, sample after sample along the last axis."""

    patches: Array  # groups x columns x rows: codes of the quantized stream
    targets: Array  # groups x outputs x rows: what the float layer gave
    weights: Array  # 1 x 1 x rows; or shaped like `targets`, for each output its own
    samples: Array  # rows: from which sample each is
    is_minor: Array  # rows: whether an error there has little effect on the results


@dataclass(frozen=True)
class Moments:
    """The first axis counts problems: the layer's groups, or its outputs if each has own weights.

    A residual is what the original weights miss of the target. Sums that hold one come as a pair:
    over all rows, and over half of them less the other half, which shows how much is chance.
    """

    original: Array  # problems x columns x outputs
    hessian: Array  # problems x columns x columns
    cross: tuple[Array, Array]  # like `original`
    input_means: Array  # problems x 1 x columns
    residual_means: tuple[Array, Array]  # problems x 1 x outputs
    effective_rows: Array  # problems x 1

    @classmethod
    def of(
        cls, rows: Rows, matrices: Array, bias: Array | None, data: Encoding, threads: int = 1
    ) -> Self:
        """Without a bias to take care of the means, nothing is centred."""
        groups, columns, _ = rows.patches.shape
        weights = (rows.weights / rows.weights.sum(axis=-1, keepdims=True)).astype(np.float32)
        apart = weights.shape[1]
        # Sums about the plain means keep float32 exact enough.
        origin = np.full((groups, columns, 1), data.zero_point, np.float32)
        level = np.zeros((groups, matrices.shape[1], 1), np.float32)
        if bias is not None:
            origin = rows.patches.mean(axis=-1, keepdims=True).astype(np.float32)
            level = matrices @ data.dequantize(origin) + bias.reshape(groups, -1, 1)
        hessian = np.zeros((groups, apart, columns, columns), np.float32)
        cross = np.zeros((2, groups, apart, columns, matrices.shape[1] // apart), np.float32)
        x_mean, r_mean = np.zeros_like(cross[..., :1]), np.zeros_like(cross[..., :1, :])
        # What rounding the input leaves of a row. In sparse data, most rows miss nothing at all.
        rounding = float(np.square(matrices).sum()) * data.scale**2 / 12

        def sums(part: slice) -> list[tuple[Array, ...]]:
            x = rows.patches[..., part] - origin
            x *= np.float32(data.scale)
            residuals = rows.targets[..., part] - level - matrices @ x
            weights[..., part] *= ~(rows.is_minor[part] & _is_far(residuals, rounding))
            found: list[tuple[Array, ...]] = []
            for own, residual in enumerate(np.split(residuals, apart, axis=1)):
                root = np.sqrt(weights[:, own, None, part])
                weighed = np.multiply(x, root, out=x if apart == 1 else None)
                residual, turned = (residual * root).swapaxes(1, 2), weighed.swapaxes(1, 2)
                found.append(
                    (
                        weighed @ turned,
                        weighed @ residual,
                        weighed @ root.swapaxes(1, 2),
                        root @ residual,
                    )
                )
            return found

        chunks = _chunks(rows.samples, CHUNK // (groups * columns))
        for chunk, found in enumerate(in_parallel(sums, chunks, threads)):
            for own, (squares, products, x_sum, r_sum) in enumerate(found):
                hessian[:, own] += squares
                cross[chunk % 2, :, own] += products
                if bias is not None:
                    x_mean[chunk % 2, :, own] += x_sum
                    r_mean[chunk % 2, :, own] += r_sum
        weights /= (kept := weights.sum(axis=-1, keepdims=True))
        for total in (hessian, cross, x_mean, r_mean):
            total /= kept[..., None]
        mean = x_mean.sum(axis=0)
        hessian -= mean * mean.swapaxes(2, 3)
        # Cancellation in that difference must not leave the matrix indefinite.
        hessian[..., np.arange(columns), np.arange(columns)] += 1e-6 * columns * mean[..., 0] ** 2
        cross -= x_mean * r_mean.sum(axis=0) + mean * (r_mean - r_mean.mean(axis=0))
        rows_worth = np.broadcast_to(1 / np.square(weights).sum(axis=-1), (groups, apart))
        return cls(
            _stacked(matrices.reshape(groups, apart, -1, columns)).swapaxes(1, 2),
            _stacked(hessian),
            (_stacked(cross[0] + cross[1]), _stacked(cross[0] - cross[1])),
            _stacked(mean + data.dequantize(origin)[:, None]).swapaxes(1, 2),
            (_stacked(r_mean[0] + r_mean[1]), _stacked(r_mean[0] - r_mean[1])),
            rows_worth.reshape(-1, 1),
        )


def _is_far(residuals: Array, rounding: float) -> Array:
    """A row that is off by far, as after a massive value was clipped, would bend the whole fit."""
    squares = np.einsum("gor,gor->r", residuals, residuals)
    return np.asarray(squares > FAR * max(np.quantile(squares, USUAL_SHARE), rounding))


def _stacked(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _chunks(samples: Array, length: int) -> Iterator[slice]:
    """An even number of runs of whole samples."""
    starts = np.flatnonzero(np.diff(samples, prepend=-1, append=-1))
    count = len(starts) - 1
    chunks = 2 * max(min(len(samples) // (2 * max(length, SHORTEST_CHUNK)), count // 2), 1)
    for chunk in range(chunks):
        yield slice(starts[chunk * count // chunks], starts[(chunk + 1) * count // chunks])
