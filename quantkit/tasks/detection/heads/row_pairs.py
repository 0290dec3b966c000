"""Pair the rows of two end-to-end outputs, which list the same objects in different orders."""

from collections.abc import Callable

import numpy as np

from quantkit.tasks.detection.boxes import box_ious
from quantkit.tasks.detection.detections import OBJECT_SCORE, best_candidates, sees_object
from quantkit.utils.arrays import Array

SCORE, CLASS = 4, 5  # the columns behind the box
SAME_OBJECT_IOU = 0.5


def paired_rows(first: Array, second: Array, boxes: Callable[[Array], Array]) -> Array:
    """Return [2, rows, values], where both have the same object in each row.

    An object that one output lacks has the background's score there, and no other error. Of a row
    without an object, only the score remains.
    """
    pairs = np.zeros((2, len(first) + len(second) + 1, first.shape[1]))  # It is never empty.
    if not np.isfinite(second).all():
        pairs[1] = np.nan
        return pairs
    backgrounds = [_background_score(rows) for rows in (first, second)]
    first, second = (rows[best_candidates(rows[:, SCORE, None])[0]] for rows in (first, second))
    partners = _partners(first, second, boxes)
    extra = np.delete(second, list(partners.values()), axis=0)
    pairs[:, : len(first) + len(extra)] = np.vstack([first, extra])
    pairs[0, len(first) :, SCORE] = pairs[0, len(first) :, SCORE].clip(max=backgrounds[0])
    pairs[1, : len(first), SCORE] = pairs[1, : len(first), SCORE].clip(max=backgrounds[1])
    pairs[1, list(partners)] = second[list(partners.values())]
    is_score = np.arange(pairs.shape[2]) == SCORE
    return np.asarray(pairs * (sees_object(pairs[0, :, SCORE])[:, None] | is_score))


def _background_score(rows: Array) -> float:
    """A list of the best rows ends somewhere. What it lacks may score just under its last row."""
    return float(rows[:, SCORE].min().clip(0, OBJECT_SCORE)) if len(rows) else 0


def _partners(first: Array, second: Array, boxes: Callable[[Array], Array]) -> dict[int, int]:
    """Give each row in turn the best free row of its class that has about the same box."""
    fits = box_ious(boxes(first), boxes(second)) >= SAME_OBJECT_IOU
    fits |= (abs(boxes(first)[:, None] - boxes(second)) < 1).all(axis=2)  # also without an area
    fits &= first[:, CLASS, None].round() == second[:, CLASS].round()
    partners = {}
    for row, candidates in enumerate(fits):
        if candidates.any():
            partners[row] = int(candidates.argmax())
            fits[:, partners[row]] = False
    return partners
