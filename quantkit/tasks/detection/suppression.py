"""Non-maximum suppression (NMS) within each class. Detections are sorted, best first."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quantkit.tasks.detection.boxes import box_ious
from quantkit.utils.arrays import Array

BLOCK = 256  # Fast NMS compares this many detections at a time, which limits its memory.


class NmsSettings(NamedTuple):
    iou: float
    most_detections: int


def greedy_nms(boxes: Array, classes: Array, settings: NmsSettings) -> Array:
    """Return the indices of the boxes that overlap no better box that is kept."""
    kept: list[int] = []
    remaining, boxes = np.arange(len(boxes)), boxes.astype(float)
    while len(remaining) and len(kept) < settings.most_detections:
        kept.append(best := remaining[0])
        remaining = remaining[1:]
        same_class = np.flatnonzero(classes[remaining] == classes[best])
        [ious] = box_ious(boxes[best, None], boxes[remaining[same_class]])
        remaining = np.delete(remaining, same_class[ious > settings.iou])
    return np.array(kept, int)


def fast_nms(
    shapes: Array, classes: Array, settings: NmsSettings, ious: Callable[[Array, Array], Array]
) -> Array:
    """Return the indices of the shapes that overlap no better one at all (Bolya et al. 2019)."""
    kept: list[int] = []
    for start in range(0, len(shapes), BLOCK):
        block = np.arange(start, min(start + BLOCK, len(shapes)))
        for class_id in np.unique(classes[block]):
            own = block[classes[block] == class_id]
            rivals = np.flatnonzero(classes[: own[-1]] == class_id)
            overlaps = ious(shapes[own], shapes[rivals]) > settings.iou
            kept.extend(own[~(overlaps & (rivals < own[:, None])).any(axis=1)])
        if len(kept) >= settings.most_detections:
            break
    return np.sort(np.array(kept, int))[: settings.most_detections]
