"""Rows of finished detections, as from YOLOv10, YOLO26, RT-DETR and exports with `nms=True`.

A row is a box, its score, its class, and then any extras.
"""

from collections.abc import Callable
from functools import partial
from itertools import permutations

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.tasks.detection.boxes import (
    OBJECT_SCORE,
    SCORE_THRESHOLD,
    Detections,
    best_candidates,
    box_ious,
    sees_object,
    to_corners,
)
from quantkit.tasks.detection.heads.extras import find_extras
from quantkit.tasks.detection.heads.head import (
    TOLERANCE,
    Head,
    HeadExample,
    are_probabilities,
    require,
)
from quantkit.tasks.detection.heads.tables import Branch, packed_parts, value_tables
from quantkit.tasks.detection.labels.objects import LabelKind
from quantkit.tasks.metadata import DETR_HEAD
from quantkit.tasks.postprocessing import Postprocessing, ValueTable

SCORE, CLASS = 4, 5  # the columns behind the box
SAME_OBJECT_IOU = 0.5

BOX_AND_SCORE = {"boxes": range(4), "scores": range(4, 5)}
LARGEST_FRACTION = 2  # Boxes that stay below this are fractions of the input, not pixels.


class EndToEndRows(Head):
    """One output of [1, rows, 6 + extras]."""

    needs_nms = False

    def __init__(self, example: HeadExample) -> None:
        extras, example = find_extras(example)
        [(self._output, array), *others] = example.outputs.items()
        require(not others and array.ndim == 3 and array.size and array.shape[2] >= 6)
        rows = array[0].astype(float)
        scores, classes = rows[:, SCORE], rows[:, CLASS]
        require(are_probabilities(scores) and _are_classes(classes))
        self._extras = extras.fitted_to(rows[:, 6:])

        is_detr = example.metadata.head == DETR_HEAD
        self._has_centres = is_detr or example.kind is LabelKind.ORIENTED_BOXES
        self._scale = np.tile(example.size, 2) if is_detr else np.ones(4)
        found = self._boxes(rows[scores > SCORE_THRESHOLD])
        require(not len(found) or _are_pixel_boxes(found))

        self.class_count = len(example.metadata.names)
        self.keypoint_shape = self._extras.keypoint_shape
        self.is_evident = bool(len(found) and len(rows) > 1 and (np.diff(scores) <= 0).all())
        self._branches = [Branch.of_rows(self._output, array.shape)]
        self.parts = packed_parts(self._branches, BOX_AND_SCORE | self._extras.channels(6))

    def describe(self) -> Postprocessing:
        channels = BOX_AND_SCORE | {"classes": range(5, 6)} | self._extras.whole_channels(6)
        return Postprocessing(
            tables=value_tables(self._branches, channels, {}) + self._extras.prototype_tables(),
            box_format="xywh" if self._has_centres else "xyxy",
            coordinate_scale=self._scale[:2].tolist(),
        ).updated(**self._extras.decoded_formats())

    def decode(self, outputs: Feed) -> Detections:
        rows = _best_first(outputs[self._output][0].astype(float))
        classes, prototypes = _classes(rows), self._extras.prototypes(outputs)
        return Detections(self._boxes(rows), classes, rows[:, SCORE], rows[:, 6:], prototypes)

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        first, second = (outputs[self._output][0].astype(float) for outputs in (expected, actual))
        pairs = _paired_rows(first, second, self._boxes)[:, None]
        return {**expected, self._output: pairs[0]}, {**actual, self._output: pairs[1]}

    def _boxes(self, rows: Array) -> Array:
        boxes = rows[:, :4] * self._scale
        return to_corners(boxes) if self._has_centres else boxes


class DetrQueries(Head):
    """RT-DETR from Ultralytics 8.3 and older: [1, queries, 4 + classes], with a score for each."""

    needs_nms = False

    def __init__(self, example: HeadExample) -> None:
        require(example.metadata.head == DETR_HEAD and example.kind is LabelKind.BOXES)
        [(self._output, array), *others] = example.outputs.items()
        self.class_count = len(example.metadata.names)
        require(not others and self.class_count and array.shape[2:] == (4 + self.class_count,))
        rows = array[0]
        require(are_probabilities(rows))
        if self.class_count == 2:  # Finished rows are as wide, and are sorted.
            require(not _are_classes(rows[:, CLASS]) or (np.diff(rows[:, SCORE]) > 0).any())
        self._scale, self.is_evident = np.tile(example.size, 2), True
        self._branches = [Branch.of_rows(self._output, array.shape)]
        self._channels = {"boxes": range(4), "scores": range(4, array.shape[2])}
        self.parts = packed_parts(self._branches, self._channels)

    def describe(self) -> Postprocessing:
        return Postprocessing(
            tables=value_tables(self._branches, self._channels, {}),
            box_format="xywh",
            coordinate_scale=self._scale[:2].tolist(),
            best_class_only=True,
        )

    def decode(self, outputs: Feed) -> Detections:
        rows = _best_first(self._rows(outputs))
        return Detections(self._boxes(rows), _classes(rows), rows[:, SCORE])

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        pairs = _paired_rows(self._rows(expected), self._rows(actual), self._boxes)
        is_class = pairs[..., CLASS, None] == np.arange(self.class_count)
        first, second = np.dstack([pairs[..., :4], pairs[..., SCORE, None] * is_class])[:, None]
        return {**expected, self._output: first}, {**actual, self._output: second}

    def _rows(self, outputs: Feed) -> Array:
        """Return [rows, 6], with the best class of each query."""
        boxes, scores = np.hsplit(outputs[self._output][0].astype(float), [4])
        return np.column_stack([boxes, scores.max(axis=1), scores.argmax(axis=1)])

    def _boxes(self, rows: Array) -> Array:
        return to_corners(rows[:, :4] * self._scale)


class ThreeOutputs(Head):
    """Labels, boxes and scores, as from RT-DETR, D-FINE and torchvision.

    The three outputs may have any order and any names. A fourth may count the rows that are in use.
    """

    needs_nms = False
    needs_floats = False

    def __init__(self, example: HeadExample) -> None:
        outputs = example.outputs
        require(len(outputs) in (3, 4))
        orders = [order for order in permutations(outputs) if _fit(*(outputs[n] for n in order))]
        require(len(orders) == 1)
        self._boxes, self._scores, self._labels, *self._counts = orders[0]
        self._shapes = {name: array.shape for name, array in outputs.items()}
        rows = self._rows(outputs)
        found = rows[rows[:, SCORE] > SCORE_THRESHOLD, :4]
        require(not len(found) or _are_pixel_boxes(found))
        self.class_count = len(example.metadata.names)
        self.is_evident = bool(len(found))

    def describe(self) -> Postprocessing:
        cells = int(np.prod(self._shapes[self._scores]))
        table = partial(ValueTable, offset=0, cells=cells, channel_step=1)
        tables = [
            table(holds="boxes", output=self._boxes, cell_step=4, channels=4),
            table(holds="scores", output=self._scores, cell_step=1, channels=1),
            table(holds="classes", output=self._labels, cell_step=1, channels=1),
        ]
        for name in self._counts:
            tables.append(table(holds="count", output=name, cells=1, cell_step=0, channels=1))
        return Postprocessing(tables=tables, box_format="xyxy", coordinate_scale=(1, 1))

    def decode(self, outputs: Feed) -> Detections:
        rows = _best_first(self._rows(outputs))
        return Detections(rows[:, :4], _classes(rows), rows[:, SCORE])

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        pairs = _paired_rows(self._rows(expected), self._rows(actual), lambda rows: rows[:, :4])
        return self._with_rows(expected, pairs[0]), self._with_rows(actual, pairs[1])

    def _rows(self, outputs: Feed) -> Array:
        """Return [rows, 6], as an end-to-end head has them."""
        boxes, scores, labels = (outputs[n] for n in (self._boxes, self._scores, self._labels))
        rows = np.column_stack([boxes.reshape(-1, 4), scores.ravel(), labels.ravel()]).astype(float)
        for name in self._counts:
            rows[np.arange(len(rows)) >= np.round(outputs[name].item())] = 0
        return rows

    def _with_rows(self, outputs: Feed, rows: Array) -> Feed:
        batch = self._shapes[self._boxes][:-2]
        columns = {
            self._boxes: rows[:, :4],
            self._scores: rows[:, SCORE],
            self._labels: rows[:, CLASS],
        }
        return outputs | {name: each.reshape(batch + each.shape) for name, each in columns.items()}


def _fit(boxes: Array, scores: Array, labels: Array, count: Array | None = None) -> bool:
    """Return whether the outputs have the shapes and the values of these roles."""
    rows = boxes.shape[:-1]
    if boxes.shape[-1:] != (4,) or not rows or rows[:-1] not in ((), (1,)):
        return False
    if not {scores.shape, labels.shape} <= {rows, (*rows, 1)} or scores.dtype.kind != "f":
        return False
    if count is not None and not (count.size == 1 and _are_classes(count)):
        return False
    return are_probabilities(scores) and _are_classes(labels)


def _are_classes(values: Array) -> bool:
    """Return whether all are whole numbers. Some exports mark an empty row with -1."""
    values = values.astype(float)
    return bool(((abs(values - values.round()) < TOLERANCE) & (values > -1 - TOLERANCE)).all())


def _are_pixel_boxes(boxes: Array) -> bool:
    are_corners = (boxes[:, 2:] > boxes[:, :2]).all(axis=1).mean() > 0.9
    return bool(are_corners and boxes.max() > LARGEST_FRACTION)


def _best_first(rows: Array) -> Array:
    """Return the rows that hold a detection."""
    return np.asarray(rows[best_candidates(rows[:, SCORE, None]).rows])


def _classes(rows: Array) -> Array:
    """A quantized class is not a whole number."""
    return np.asarray(np.nan_to_num(rows[:, CLASS]).round().clip(0, 2**31), int)


def _paired_rows(first: Array, second: Array, boxes: Callable[[Array], Array]) -> Array:
    """Return [2, rows, values], where both have the same object in each row.

    Two models list the same objects in different orders. An object that one of them lacks has
    the background's score there, and no other error. Of a row without an object, only the score
    remains.
    """
    pairs = np.zeros((2, len(first) + len(second) + 1, first.shape[1]))  # It is never empty.
    if not np.isfinite(second).all():
        pairs[1] = np.nan
        return pairs
    backgrounds = [_background_score(rows) for rows in (first, second)]
    first, second = _best_first(first), _best_first(second)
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
