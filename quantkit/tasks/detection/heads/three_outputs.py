"""Finished detections as labels, boxes and scores, as from RT-DETR, D-FINE and torchvision.

The three outputs may have any order and any names. A fourth may count the rows that are in use.
"""

from itertools import permutations

import numpy as np

from quantkit.tasks.detection.detections import SCORE_THRESHOLD, Detections
from quantkit.tasks.detection.heads.end_to_end import are_classes, are_pixel_boxes, best_rows
from quantkit.tasks.detection.heads.head import Head, HeadExample, require
from quantkit.tasks.detection.heads.row_pairs import CLASS, SCORE, paired_rows
from quantkit.tasks.detection.heads.values import are_probabilities
from quantkit.tasks.postprocessing import Postprocessing, ValueTable
from quantkit.utils.arrays import Array, Feed


class ThreeOutputs(Head):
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
        require(not len(found) or are_pixel_boxes(found))
        self.class_count = len(example.metadata.names)
        self.is_evident = bool(len(found))

    def describe(self) -> Postprocessing:
        cells = int(np.prod(self._shapes[self._scores]))
        widths = {"boxes": 4, "scores": 1, "classes": 1}
        names = (self._boxes, self._scores, self._labels)
        places = {"offset": 0, "cells": cells, "channel_step": 1}
        tables = [
            ValueTable(holds=holds, output=name, cell_step=width, channels=width, **places)
            for name, (holds, width) in zip(names, widths.items(), strict=True)
        ]
        return Postprocessing(tables=tables, box_format="xyxy", coordinate_scale=(1, 1))

    def decode(self, outputs: Feed) -> Detections:
        rows, classes = best_rows(self._rows(outputs))
        return Detections(rows[:, :4], classes, rows[:, SCORE])

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        pairs = paired_rows(self._rows(expected), self._rows(actual), lambda rows: rows[:, :4])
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
    if count is not None and not (count.size == 1 and are_classes(count)):
        return False
    return are_probabilities(scores) and are_classes(labels)
