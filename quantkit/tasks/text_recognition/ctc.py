"""Greedy CTC decoding, and what one output shows about its axes and its blank."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import scipy
from typing_extensions import Self

from quantkit.errors import QuantkitError
from quantkit.tasks.task import UnsupportedOutputsError
from quantkit.utils.arrays import Array
from quantkit.utils.units import shape_text

EXPECTED_OUTPUTS = "one output of [batch, time, classes], in any order, or the ids of its ArgMax"
CLEAR_LEAD = 2  # how many times more often the blank must win than the class at the other end


@dataclass(frozen=True)
class Axes:
    """The axes of a CTC output. Any other axis has a length of 1, or is the batch."""

    time: int
    classes: int | None  # None if the output holds ids

    @classmethod
    def of_ids(cls, ids: Array, batch: int) -> Self:
        [time] = _long_axes(ids, batch, 1)
        return cls(time, None)

    @classmethod
    def of_scores(cls, scores: Array, batch: int, class_counts: Collection[int]) -> Self:
        """Find the classes by a Softmax, or else by the dictionary's `class_counts`."""
        axes = _long_axes(scores, batch, 2)
        found = [axis for axis in axes if _is_softmax(scores, axis)]
        found = found or [axis for axis in axes if scores.shape[axis] in class_counts]
        if not (found or class_counts) and scores.shape[axes[0]] > scores.shape[axes[1]]:
            raise QuantkitError(
                f"--task ctc: it is unclear which axis of the output {shape_text(scores.shape)} "
                "holds the classes. Give the dictionary with --names."
            )
        classes = (found or axes)[-1]
        return cls(next(axis for axis in axes if axis != classes), classes)

    def best_paths(self, output: Array) -> Array:
        """Return the best class at each time step, with one row for each item of the batch."""
        ids = output if self.classes is None else output.argmax(self.classes, keepdims=True)
        return np.moveaxis(ids, self.time, -1).reshape(-1, ids.shape[self.time]).astype(int)


def _long_axes(output: Array, batch: int, count: int) -> list[int]:
    """Return the `count` axes that are longer than 1 and are not the batch."""
    axes = [axis for axis, size in enumerate(output.shape) if size > 1]
    if len(axes) > count:
        axes = [axis for axis in axes if output.shape[axis] != batch or axis > 1]
    if len(axes) != count:
        unclear = batch > 1 and output.shape[:2] == (batch, batch)
        raise UnsupportedOutputsError(
            "a batch size that differs from the other axes" if unclear else EXPECTED_OUTPUTS
        )
    return axes


def _is_softmax(scores: Array, axis: int) -> bool:
    """Return whether the scores along this axis are probabilities, or their logarithms."""
    scores = scores.astype(float)
    totals = (
        scores.sum(axis) if scores.min() >= 0 else np.exp(scipy.special.logsumexp(scores, axis))
    )
    return bool(np.allclose(totals, 1, atol=0.01))


def find_blank(paths: Array, classes: int) -> int | None:
    """Return the first or the last class, if it clearly wins more time steps, as a blank does."""
    first, last = np.count_nonzero(paths == 0), np.count_nonzero(paths == classes - 1)
    if max(first, last) <= CLEAR_LEAD * min(first, last):
        return None
    return 0 if first > last else classes - 1


def collapse(path: Array, blank: int) -> Array:
    """Merge repeated classes, and then remove the blanks."""
    return np.asarray(path[(path != blank) & (np.diff(path, prepend=blank) != 0)])
