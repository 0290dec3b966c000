"""Rows of finished detections, as from YOLOv10, YOLO26, RT-DETR and exports with `nms=True`.

A row is a box, its score, its class, and then any extras.
"""

import numpy as np

from quantkit.tasks.detection.boxes import to_corners
from quantkit.tasks.detection.detections import SCORE_THRESHOLD, Detections, best_candidates
from quantkit.tasks.detection.heads.branches import Branch, Table, packed_parts, value_tables
from quantkit.tasks.detection.heads.extras import find_extras
from quantkit.tasks.detection.heads.head import Head, HeadExample, require
from quantkit.tasks.detection.heads.row_pairs import paired_rows
from quantkit.tasks.detection.heads.values import TOLERANCE, are_probabilities
from quantkit.tasks.detection.labels import LabelKind
from quantkit.tasks.postprocessing import Postprocessing
from quantkit.utils.arrays import Array, Feed

BOX_AND_SCORE = {"boxes": range(4), "scores": range(4, 5)}
LARGEST_FRACTION = 2  # Boxes that stay below this are fractions of the input, not pixels.


class EndToEndRows(Head):
    needs_nms = False

    def __init__(self, example: HeadExample) -> None:
        extras, example = find_extras(example)
        [(self._output, array), *others] = example.outputs.items()
        require(not others and array.ndim == 3 and array.size and array.shape[2] >= 6)
        rows = array[0].astype(float)
        scores, classes = rows[:, 4], rows[:, 5]
        require(are_probabilities(scores) and are_classes(classes))
        self._extras = extras.fitted_to(rows[:, 6:])

        is_detr = example.metadata.head == "RTDETRDecoder"
        self._has_centres = is_detr or example.kind is LabelKind.ORIENTED_BOXES
        self._scale = np.tile(example.size, 2) if is_detr else np.ones(4)
        found = self._boxes(rows[scores > SCORE_THRESHOLD])
        require(not len(found) or are_pixel_boxes(found))

        self.class_count = len(example.metadata.names)
        self.keypoint_shape = self._extras.keypoint_shape
        self.is_evident = bool(len(found) and len(rows) > 1 and (np.diff(scores) <= 0).all())
        self._branches = [Branch([Table(self._output, (2,), array.shape)])]
        self.parts = packed_parts(self._branches, BOX_AND_SCORE | self._extras.channels(6))

    def describe(self) -> Postprocessing:
        channels = BOX_AND_SCORE | {"classes": range(5, 6)} | self._extras.whole_channels(6)
        return Postprocessing(
            tables=value_tables(self._branches, channels, ()) + self._extras.prototype_tables(),
            box_format="xywh" if self._has_centres else "xyxy",
            coordinate_scale=self._scale[:2].tolist(),
        ).updated(**self._extras.decoded_formats())

    def decode(self, outputs: Feed) -> Detections:
        rows, classes = best_rows(outputs[self._output][0].astype(float))
        prototypes = self._extras.prototypes(outputs)
        return Detections(self._boxes(rows), classes, rows[:, 4], rows[:, 6:], prototypes)

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        first, second = (outputs[self._output][0].astype(float) for outputs in (expected, actual))
        pairs = paired_rows(first, second, self._boxes)[:, None]
        return {**expected, self._output: pairs[0]}, {**actual, self._output: pairs[1]}

    def _boxes(self, rows: Array) -> Array:
        boxes = rows[:, :4] * self._scale
        return to_corners(boxes) if self._has_centres else boxes


def are_classes(values: Array) -> bool:
    """Return whether all are whole numbers. Some exports mark an empty row with -1."""
    values = values.astype(float)
    return bool(((abs(values - values.round()) < TOLERANCE) & (values > -1 - TOLERANCE)).all())


def are_pixel_boxes(boxes: Array) -> bool:
    are_corners = (boxes[:, 2:] > boxes[:, :2]).all(axis=1).mean() > 0.9
    return bool(are_corners and boxes.max() > LARGEST_FRACTION)


def best_rows(rows: Array) -> tuple[Array, Array]:
    """Return the rows that hold a detection, best first, and their classes."""
    rows = rows[best_candidates(rows[:, 4:5])[0]]
    # A quantized class is no longer a whole number.
    return rows, np.nan_to_num(rows[:, 5]).round().clip(0, 2**31).astype(int)
