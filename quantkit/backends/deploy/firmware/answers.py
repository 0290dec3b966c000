"""The answer that deploy.c must find in one sample's outputs, by the code behind the report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.backends.deploy.c_text import c_array, c_macros, c_numbers
from quantkit.backends.deploy.firmware.steps import Steps
from quantkit.data.images import Placement
from quantkit.tasks.detection.boxes import Detections
from quantkit.tasks.detection.heads.head import sigmoid
from quantkit.tasks.detection.oriented_boxes import turned_corners
from quantkit.tasks.detection.task import Detection
from quantkit.tasks.postprocessing import ValueTable, positions_in
from quantkit.tasks.text_recognition import collapse

MOST_CLASSES, MOST_BOXES = 5, 10


@dataclass(frozen=True)
class GoldenAnswer:
    """The C that defines an answer, and the elements of each buffer on which it depends."""

    sections: Sequence[str] = ()
    positions: dict[str, list[Array]] = field(default_factory=dict)  # by the port's name


class _Tables:
    """Reads the tables in one sample's buffers, and notes the elements that matter."""

    def __init__(self, steps: Steps, buffers: Feed) -> None:
        self.positions: dict[str, list[Array]] = defaultdict(list)
        self._ports = dict(zip(steps.described.output_shapes, steps.table_ports, strict=True))
        self._buffers, self._reads_model = buffers, steps.described.reads == "model"

    def read(self, table: ValueTable) -> Array:
        port = self._ports[table.output]
        values = port.dequantized(self._buffers[port.name].ravel()[self._places(table)])
        return sigmoid(values) if table.needs_sigmoid else values

    def keep(self, table: ValueTable, chosen: Any) -> None:
        self.positions[self._ports[table.output].name].append(self._places(table)[chosen].ravel())

    def _places(self, table: ValueTable) -> Array:
        port, places = self._ports[table.output], table.positions()
        if self._reads_model:
            places = port.in_model_layout(positions_in(port.shape)).ravel()[places]
        return places


@np.errstate(all="ignore")
def golden_answer(
    steps: Steps, buffers: Feed, detector: Detection | None, placement: Placement | None
) -> GoldenAnswer:
    """`buffers` are those of the table ports. A `detector` must take these ports' tensors."""
    if not steps.answer or (steps.answer == "boxes" and not detector):
        return GoldenAnswer()
    tables = _Tables(steps, buffers)
    if steps.answer == "boxes" and detector:
        tensors = {p.model_name: p.to_model(buffers[p.name]) for p in steps.table_ports}
        sections = _boxes(steps, tables, detector.predict(tensors)[0], placement)
    else:
        sections = _text(steps, tables) if steps.answer == "ctc" else _classes(steps, tables)
    return GoldenAnswer(sections, tables.positions)


def _count(count: int) -> str:
    return c_macros("QUANTKIT_GOLDEN", {"has_answer": True, "answers": count})


def _classes(steps: Steps, tables: _Tables) -> list[str]:
    [table] = steps.described.tables
    [values] = tables.read(table)
    tables.keep(table, 0)
    if table.holds == "classes":
        rows = [[round(values[0]), 1.0]]
    else:
        shares = np.exp(values - values.max())
        scores = shares / shares.sum() if steps.needs_softmax else values
        best = np.argsort(-values, kind="stable")[:MOST_CLASSES]
        rows = [[class_id, float(scores[class_id])] for class_id in best]
    return [_count(len(rows)), c_array("quantkit_class", "golden_answer[]", rows)]


def _text(steps: Steps, tables: _Tables) -> list[str]:
    described = steps.described
    [table] = described.tables
    values = tables.read(table)
    best = values.argmax(axis=1)
    tables.keep(table, (np.arange(table.cells), best))
    path = np.rint(values[:, 0]) if table.holds == "classes" else best
    line = collapse(path.astype(np.int32), described.blank_class or 0)
    sections = [_count(len(line)), c_numbers("golden_answer", line)]
    if described.class_names:
        text = "".join(described.class_names[index] for index in line) + "\0"
        content = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
        sections.append(c_numbers("golden_text", content))
    return sections


def _boxes(
    steps: Steps, tables: _Tables, found: Detections, placement: Placement | None
) -> list[str]:
    threshold, best = steps.described.score_threshold or 0.0, float(found.scores.max(initial=0))
    if 0 < best < threshold:  # An answer without boxes would test little.
        threshold = float(np.float32(best / 2))
    found = found.take(np.flatnonzero(found.scores >= threshold)[:MOST_BOXES])
    lowest = found.scores[-1] if len(found.scores) == MOST_BOXES else threshold
    for group, table in enumerate(steps.tables("scores")):
        scores = tables.read(table).max(axis=1)
        for objectness in steps.tables("objectness")[group : group + 1]:
            scores = scores * tables.read(objectness)[:, 0]
        for holds in {each.holds for each in steps.described.tables} - {"mask prototypes", "count"}:
            tables.keep(steps.tables(holds)[group], scores >= 0.999 * lowest)
    rows = box_rows(steps, found, placement)
    return [
        _count(len(rows)),
        c_macros("QUANTKIT_GOLDEN", {"threshold": threshold, "capacity": MOST_BOXES}),
        c_array("quantkit_box", "golden_answer[]", rows or [[0]]),
    ]


def box_rows(steps: Steps, found: Detections, placement: Placement | None) -> list[list[Any]]:
    """Return the fields of each `quantkit_box`."""
    described = steps.described

    def in_image(points: Array) -> Array:
        if not placement:
            return points
        moved = placement.points_to_image(points)
        return moved if described.angle_format else moved.clip(0, placement.size)

    boxes = in_image(found.boxes.reshape(-1, 2, 2)).reshape(-1, 4)
    columns = [*boxes.T, found.scores, found.classes]
    if found.extras is not None and described.angle_format:
        columns += [found.extras[:, 0], in_image(turned_corners(found.boxes, found.extras))]
    elif found.extras is not None and described.keypoint_shape:
        keypoints = found.extras.reshape(-1, *described.keypoint_shape)
        scores = keypoints[..., 2] if keypoints.shape[2] > 2 else np.ones(keypoints.shape[:2])
        columns.append(np.dstack([in_image(keypoints[..., :2]), scores]))
    elif found.extras is not None and steps.tables("mask coefficients"):
        columns.append(found.extras)
    return [list(row) for row in zip(*(column.tolist() for column in columns), strict=True)]
