"""The YOLOv5 decoder, for rows that are already decoded or for raw heads with anchors."""

from collections.abc import Sequence

import numpy as np

from quantkit.data.images import ImageSize
from quantkit.tasks.detection.decoding import (
    Decoder,
    RawBoxes,
    as_probabilities,
    grid_cells,
    to_corners,
)
from quantkit.tasks.detection.detection import Detection
from quantkit.tasks.task import Example, UnsupportedOutputsError
from quantkit.utils.arrays import Array, Feed

YOLOV5_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)


def make_decoder(outputs: Feed, size: ImageSize, anchors: Sequence[float]) -> Decoder:
    expected = "[1, boxes, 5 + classes], or a [1, 3 x (5 + classes), h, w] for each six --anchors"
    first = next(iter(outputs.values()))
    if first.ndim == 3:
        if first.shape[1] <= first.shape[2] or first.shape[2] < 6:
            raise UnsupportedOutputsError(expected)
        return lambda arrays: _yolov5_rows(next(iter(arrays.values()))[0])
    heads = sorted(outputs, key=lambda name: -outputs[name].size)
    anchor_sizes = np.array(anchors or YOLOV5_ANCHORS)
    if len(anchor_sizes) != 6 * len(heads) or not all(_is_head(a, first) for a in outputs.values()):
        raise UnsupportedOutputsError(expected)
    activate = as_probabilities(*outputs.values())

    def decode(arrays: Feed) -> RawBoxes:
        levels = []
        for name, anchor in zip(heads, anchor_sizes.reshape(-1, 3, 1, 2), strict=True):
            head = activate(arrays[name][0])
            if head.ndim == 3:
                head = np.moveaxis(head.reshape(3, -1, *head.shape[1:]), 1, -1)
            rows, (height, width) = head.reshape(3, -1, head.shape[-1]).copy(), head.shape[1:3]
            rows[..., :2] = (rows[..., :2] * 2 - 0.5 + grid_cells(width, height)) * (
                size[0] / width
            )
            rows[..., 2:4] = (rows[..., 2:4] * 2) ** 2 * anchor
            levels.append(rows.reshape(-1, rows.shape[-1]))
        return _yolov5_rows(np.concatenate(levels))

    return decode


def _is_head(array: Array, first: Array) -> bool:
    if array.ndim == first.ndim == 5:
        return bool(array.shape[1] == 3 and array.shape[4] == first.shape[4] > 5)
    return array.ndim == 4 and array.shape[1] == first.shape[1] > 15 and array.shape[1] % 3 == 0


def _yolov5_rows(rows: Array) -> RawBoxes:
    return to_corners(rows[:, :4]), rows[:, 4:5] * rows[:, 5:]


class YoloV5(Detection):
    name = "yolov5"

    def __init__(self, example: Example) -> None:
        super().__init__(example, make_decoder)

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        # The shapes identify the model only if it has several heads.
        return len(example.outputs) > 2
