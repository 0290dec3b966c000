"""Matrix products and the Cholesky factorization, in blocks that threads can share.

The blocks have fixed sizes, so the result does not depend on the number of threads. That of a
multi-threaded BLAS or LAPACK does. The first axis of each array counts independent problems.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.engine.workers.threads import in_parallel
from quantkit.graph.products import matmul

ROWS_PER_TASK = 256  # of a product
CHOLESKY_BLOCK = 128
CHOLESKY_ROWS_PER_TASK, RIGHT_SIDES_PER_TASK = 512, 256


def blocks(start: int, end: int, size: int) -> list[slice]:
    """Cut the indices from `start` to `end` into slices of this size. The last may be shorter."""
    return [slice(first, min(first + size, end)) for first in range(start, end, size)]


def for_each(work: Callable[[slice], None], parts: Sequence[slice], threads: int) -> None:
    """Do the work for all parts, and wait until it is done."""
    list(in_parallel(work, parts, threads))


def add_to_diagonal(matrices: Array, values: Array) -> None:
    indices = np.arange(matrices.shape[-1])
    matrices[..., indices, indices] += values


def product(left: Array, right: Array, threads: int, provider: str = "cpu") -> Array:
    """Return `left @ right`."""
    if left.shape[1] <= ROWS_PER_TASK:
        return matmul(left, right, provider)
    result = np.empty((*left.shape[:2], right.shape[2]), np.result_type(left, right))

    def fill(rows: slice) -> None:
        result[:, rows] = matmul(left[:, rows], right, provider)

    for_each(fill, blocks(0, left.shape[1], ROWS_PER_TASK), threads)
    return result


def lower_product(matrix: Array, threads: int, provider: str = "cpu") -> Array:
    """Return `matrix @ matrix.T`, without the blocks above the diagonal. `mirror` fills those."""
    size = matrix.shape[1]
    if size <= ROWS_PER_TASK:
        return np.asarray(matrix @ matrix.swapaxes(1, 2))
    result = np.zeros((len(matrix), size, size), matrix.dtype)

    def fill(columns: slice) -> None:
        below = slice(columns.start, None)
        right = matrix[:, columns].swapaxes(1, 2)
        result[:, below, columns] = matmul(matrix[:, below], right, provider)

    for_each(fill, blocks(0, size, ROWS_PER_TASK), threads)
    return result


def mirror(matrices: Array, rows: slice) -> None:
    """Copy the blocks of these rows from below the diagonal to above it."""
    for columns in blocks(0, rows.start, ROWS_PER_TASK):
        matrices[..., columns, rows] = matrices[..., rows, columns].swapaxes(-1, -2)


@dataclass(frozen=True)
class Cholesky:
    """The lower triangular factor of a matrix, which is `lower @ lower.T`."""

    lower: Array
    inverses: Sequence[Array]  # of the blocks on its diagonal, in float64

    @classmethod
    def in_place(cls, matrix: Array, threads: int) -> Self:
        """Overwrite the matrix with its factor. Only the lower triangle is read."""
        size = matrix.shape[1]
        inverses: list[Array] = []

        def remainder(rows: slice, block: slice) -> Array:
            """Return this part of the matrix, less what the finished columns explain."""
            done = slice(block.start)
            known = matmul(matrix[:, rows, done], matrix[:, block, done].swapaxes(1, 2))
            return np.asarray(matrix[:, rows, block] - known, float)

        def fill(block: slice, rows: slice) -> None:
            matrix[:, rows, block] = remainder(rows, block) @ inverses[-1].swapaxes(1, 2)

        for block in blocks(0, size, CHOLESKY_BLOCK):
            diagonal = np.linalg.cholesky(remainder(block, block))
            inverses.append(np.linalg.inv(diagonal))
            matrix[:, block, block] = diagonal
            matrix[:, block, block.stop :] = 0
            below = blocks(block.stop, size, CHOLESKY_ROWS_PER_TASK)
            for_each(partial(fill, block), below, threads)
        return cls(matrix, inverses)

    def solve(self, right: Array, threads: int, transposed: bool = False) -> Array:
        """Return the `x` for which `lower @ x`, or `lower.T @ x`, is `right`."""
        steps = list(zip(blocks(0, right.shape[1], CHOLESKY_BLOCK), self.inverses, strict=True))
        triangle, result = self.lower, np.empty_like(right)
        if transposed:
            triangle = triangle.swapaxes(1, 2)
            steps = [(block, inverse.swapaxes(1, 2)) for block, inverse in reversed(steps)]

        def substitute(columns: slice) -> None:
            for block, inverse in steps:
                done = slice(block.stop, None) if transposed else slice(block.start)
                known = matmul(triangle[:, block, done], result[:, done, columns])
                result[:, block, columns] = inverse @ (right[:, block, columns] - known)

        for_each(substitute, blocks(0, right.shape[2], RIGHT_SIDES_PER_TASK), threads)
        return result
