"""YOLOv5's raw heads, with three anchors in each cell, before or after their Sigmoid.

They name no parts. All their channels share one range, so none hides another, and the class scores
alone would mostly show the error in cells that have no object.
"""

import numpy as np

from quantkit.tasks.detection.boxes import to_corners
from quantkit.tasks.detection.detections import Detections, best_candidates
from quantkit.tasks.detection.heads.head import Head, HeadExample, require
from quantkit.tasks.detection.heads.objectness_rows import ANCHORS_PER_CELL, row_channels
from quantkit.tasks.detection.heads.values import BACKGROUND_SCORE, activation, is_sigmoid
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in
from quantkit.utils.arrays import Array, Feed

# Those of COCO. They let two models be compared, but a firmware is never given a guess.
YOLOV5_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
LARGEST_OFFSET = 0.35  # of a typical box value from 0.5, which is the anchor on its cell


class YoloV5Raw(Head):
    def __init__(self, example: HeadExample) -> None:
        outputs, self._input_width = example.outputs, example.size[0]
        self._outputs = sorted(outputs, key=lambda name: -outputs[name].size)
        anchors = np.array(example.anchors or YOLOV5_ANCHORS)
        widths = {row_width(array.shape) for array in outputs.values()}
        require(len(anchors) == 2 * ANCHORS_PER_CELL * len(outputs))
        require(len(widths) == 1 and (width := widths.pop()) > 5)
        self._has_anchors = bool(example.anchors)
        self._shapes = [outputs[name].shape for name in self._outputs]
        self._anchors = anchors.reshape(-1, ANCHORS_PER_CELL, 2)
        rows = np.hstack(
            [_by_anchor(a).reshape(ANCHORS_PER_CELL, -1, width) for a in outputs.values()],
            dtype=np.float32,
        )
        self._activate = activation(rows.reshape(-1, width))

        self.class_count = width - 5
        # At every anchor, most cells see no object, and their boxes stay near the anchor.
        medians = self._activate(np.median(rows[..., :5], axis=1))
        self.is_evident = bool(
            (medians[:, 4] < BACKGROUND_SCORE).all()
            and (abs(medians[:, :4] - 0.5) < LARGEST_OFFSET).all()
        )

    def describe(self) -> Postprocessing:
        tables, strides = [], []
        for name, shape, anchors in zip(self._outputs, self._shapes, self._anchors, strict=True):
            head = _by_anchor(positions_in(shape))
            strides.append(round(self._input_width / head.shape[2]))
            tables += [
                ValueTable.at(
                    positions.reshape(-1, head.shape[3])[:, channels],
                    holds=holds,
                    output=name,
                    needs_sigmoid=is_sigmoid(self._activate),
                    columns=head.shape[2],
                    stride=strides[-1],
                    anchor=anchor.tolist(),
                )
                for positions, anchor in zip(head, anchors, strict=True)
                for holds, channels in row_channels(head.shape[3]).items()
            ]
        every_anchor = self._anchors.ravel().tolist()
        described = Postprocessing(
            tables=tables, box_format="yolov5", strides=strides, anchors=every_anchor
        )
        return described if self._has_anchors else described.without_anchors()

    def decode(self, outputs: Feed) -> Detections:
        boxes, scores = [], []
        for name, anchors in zip(self._outputs, self._anchors, strict=True):
            head = self._activate(_by_anchor(outputs[name]).astype(np.float32))
            cells = np.moveaxis(np.indices(head.shape[1:3])[::-1], 0, -1)
            centres = (head[..., :2] * 2 - 0.5 + cells) * (self._input_width / head.shape[2])
            sizes = (head[..., 2:4] * 2) ** 2 * anchors[:, None, None]
            boxes.append(np.concatenate([centres, sizes], axis=-1).reshape(-1, 4))
            scores.append((head[..., 4:5] * head[..., 5:]).reshape(-1, self.class_count))
        best, classes, values = best_candidates(np.concatenate(scores))
        return Detections(to_corners(np.concatenate(boxes)[best]), classes, values)


def row_width(shape: tuple[int, ...]) -> int:
    """Return the number of values of one anchor, or 0 if the shape is not a head's."""
    if len(shape) == 5 and shape[1] == ANCHORS_PER_CELL:
        return shape[4]
    is_map = len(shape) == 4 and shape[1] % ANCHORS_PER_CELL == 0
    return shape[1] // ANCHORS_PER_CELL if is_map else 0


def _by_anchor(array: Array) -> Array:
    """Return a head as [anchors, height, width, values]."""
    head: Array = array[0]
    if head.ndim == 4:
        return head
    return np.moveaxis(head.reshape(ANCHORS_PER_CELL, -1, *head.shape[1:]), 1, -1)
