"""Round weights so that the layer's output stays close, not each weight.

Arrays are problems x columns x outputs. Values are in steps from the least code.
"""

import numpy as np

from quantkit.utils.arrays import Array

BLOCK = 64


def gptq(exact: Array, factor: Array, steps: int) -> tuple[Array, Array]:
    """The codes, and each output's squared error.

    Columns are rounded in turn, and each makes up for the errors of those before it. This is the
    GPTQ method in its LDL form, which needs no inverse.
    """
    pivots = np.diagonal(factor, axis1=1, axis2=2)[:, None]
    feedback = (factor / pivots).swapaxes(1, 2)
    aims, integers, errors = exact.copy(), np.empty_like(exact), np.empty_like(exact)
    for start in range(0, exact.shape[1], BLOCK):
        end = min(start + BLOCK, exact.shape[1])
        aims[:, start:end] += feedback[:, start:end, :start] @ errors[:, :start]
        for j in range(start, end):
            aims[:, j] += (feedback[:, j : j + 1, start:j] @ errors[:, start:j])[:, 0]
            integers[:, j] = np.rint(aims[:, j]).clip(0, steps)
            errors[:, j] = exact[:, j] - integers[:, j]
    return integers, (pivots**2 @ (aims - integers) ** 2)[:, 0]


def gptq_with_refinement(exact: Array, factor: Array, steps: int) -> tuple[Array, Array]:
    """The same for small problems, with more care before and after."""
    hessian = factor @ factor.swapaxes(1, 2)
    integers, _ = gptq(_into_range(exact, hessian, steps), factor, steps)
    pull, diagonal = hessian @ (exact - integers), np.diagonal(hessian, axis1=1, axis2=2)
    for j in [*range(exact.shape[1])] * 2:  # Move any one code that lowers the error.
        move = (
            np.rint(integers[:, j] + pull[:, j] / diagonal[:, j, None]).clip(0, steps)
            - integers[:, j]
        )
        integers[:, j] += move
        pull -= hessian[:, :, j, None] * move[:, None]
    return integers, np.square(factor.swapaxes(1, 2) @ (exact - integers)).sum(axis=1)


def _into_range(exact: Array, hessian: Array, steps: int) -> Array:
    """Hold the weights that are out of range at its ends, and let all others make up for them."""
    result = exact.copy()
    for _ in range(3):
        problem, output = np.nonzero(((result < -0.5) | (result > steps + 0.5)).any(axis=1))
        now, system = result[problem, :, output], hessian[problem].astype(float)
        hold = ((now <= 0) | (now >= steps)) * 1e6 * np.diagonal(system, axis1=1, axis2=2)
        right = system @ exact[problem, :, output, None] + (hold * now.clip(0, steps))[..., None]
        system[:, np.arange(hold.shape[1]), np.arange(hold.shape[1])] += hold
        result[problem, :, output] = np.linalg.solve(system, right)[..., 0]
    return result.clip(0, steps)
