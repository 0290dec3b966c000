"""The outputs of YOLOv5 and YOLOX: rows of a box, its objectness and its class scores."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from quantkit.arrays import Array, Feed, Shape, numeric
from quantkit.errors import QuantkitError
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, declared_shape
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.tasks.detection.boxes import SCORE_THRESHOLD, Detections, best_candidates, to_corners
from quantkit.tasks.detection.heads.head import (
    BACKGROUND_SCORE,
    Activation,
    Head,
    HeadExample,
    are_noise,
    are_probabilities,
    are_scores,
    are_sizes,
    require,
)
from quantkit.tasks.detection.heads.tables import (
    Branch,
    Channels,
    Grid,
    find_branches,
    grid_of_cells,
    packed_parts,
    read_branches,
    value_tables,
)
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in

ANCHORS_PER_CELL = 3

# Those of COCO. They let two models be compared, but a firmware is never given a guess.
YOLOV5_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
LARGEST_OFFSET = 0.35  # of a typical box value from 0.5, which is the anchor on its cell

LARGEST_LOGARITHM = 8  # A larger size must be in pixels: as a logarithm, it is 3,000 strides.

KEY = "quantkit.anchors.v1"
ANY_SIDE = 256  # of an image whose size is free; the anchors do not depend on it


class ObjectnessRows(Head):
    """The decoded output of YOLOv5 and YOLOX."""

    def __init__(self, example: HeadExample) -> None:
        # Older exports of YOLOv5 add the raw heads as further outputs.
        [(self._output, array), *others] = example.outputs.items()
        require(array.ndim == 3 and array.shape[1] > array.shape[2] > 5)
        require(not others or sum(other.size for _, other in others) == array.size)
        rows = array[0].astype(np.float32)
        scores = rows[:, 4:]
        if example.accepts_noise:
            require(are_noise(scores))
        else:
            require(are_probabilities(scores) and are_sizes(rows[:, 2:4]))
            require(not _lacks_objectness(scores))
        self._activate = Activation.of(scores)

        self.class_count = rows.shape[1] - 5
        self._branches = [Branch.of_rows(self._output, array.shape)]
        self.parts = packed_parts(self._branches, _row_channels(rows.shape[1]))
        grid = grid_of_cells(example.size, len(rows) / ANCHORS_PER_CELL)
        self.is_evident = bool(grid and grid.is_followed_by(rows) and are_scores(rows[:, 4:5]))

    def describe(self) -> Postprocessing:
        tables = _row_tables(self._branches, self._activate)
        return Postprocessing(tables=tables, box_format="xywh", coordinate_scale=(1, 1))

    def decode(self, outputs: Feed) -> Detections:
        rows = outputs[self._output][0].astype(np.float32)
        best, classes, scores = best_candidates(_class_scores(self._activate(rows[:, 4:])))
        return Detections(to_corners(rows[best]), classes, scores)


class YoloV5Raw(Head):
    """YOLOv5's raw heads, with three anchors in each cell, before or after their Sigmoid.

    They name no parts. All their channels share one range, so none hides another, and the class
    scores alone would mostly show the error in cells that have no object.
    """

    def __init__(self, example: HeadExample) -> None:
        outputs, self._input_width = example.outputs, example.size[0]
        self._outputs = sorted(outputs, key=lambda name: -outputs[name].size)
        anchors = np.array(example.anchors or YOLOV5_ANCHORS)
        widths = {row_width(array.shape) for array in outputs.values()}
        require(len(anchors) == 2 * ANCHORS_PER_CELL * len(outputs))
        width = min(widths, default=0)
        require(len(widths) == 1 and width > 5)
        self._has_anchors = bool(example.anchors)
        self._shapes = [outputs[name].shape for name in self._outputs]
        self._anchors = anchors.reshape(-1, ANCHORS_PER_CELL, 2)
        rows = np.hstack(
            [_by_anchor(a).reshape(ANCHORS_PER_CELL, -1, width) for a in outputs.values()],
            dtype=np.float32,
        )
        self._activate = Activation.of(rows.reshape(-1, width))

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
            table_at = partial(
                ValueTable.at,
                output=name,
                needs_sigmoid=self._activate.is_sigmoid,
                columns=head.shape[2],
                stride=strides[-1],
            )
            for positions, anchor in zip(head, anchors.tolist(), strict=True):
                rows = positions.reshape(-1, head.shape[3])
                for holds, channels in _row_channels(head.shape[3]).items():
                    tables.append(table_at(rows[:, channels], holds=holds, anchor=anchor))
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
            scores.append(_class_scores(head[..., 4:]).reshape(-1, self.class_count))
        best, classes, values = best_candidates(np.concatenate(scores))
        return Detections(to_corners(np.concatenate(boxes)[best]), classes, values)


class YoloXGrid(Head):
    """YOLOX's raw head. A box is an offset from the cell, and the logarithm of the size."""

    def __init__(self, example: HeadExample) -> None:
        self._grid, self._branches = find_branches(example, cells_first=True)
        widths = [branch.width for branch in self._branches]
        require(sum(widths) > 5 and widths[:-1] in ([], [4, 1]))
        rows = read_branches(self._branches, example.outputs)
        require(np.percentile(rows[:, :4], 90) < LARGEST_LOGARITHM)
        require(not self._grid.is_followed_by(rows))
        require(are_probabilities(rows[:, 4:]) or are_scores(rows[:, 4:5]))
        self._activate = Activation.of(rows[:, 4:])
        scores = self._activate(rows[:, 4:])
        require(not _lacks_objectness(scores))

        self.class_count = rows.shape[1] - 5
        self.parts = packed_parts(self._branches, _row_channels(rows.shape[1]))
        # Centres stay near their cells. Only the objectness learns to be low on the background.
        self.is_evident = bool(
            (abs(np.median(rows[:, :2], axis=0) - 0.5) < 1).all()
            and rows[:, :2].min() < 0
            and are_scores(rows[:, 4:5])
            and are_probabilities(rows[:, 4:])
            and np.median(scores[:, 1:].max(axis=1)) > 10 * np.median(scores[:, 0])
        )

    def describe(self) -> Postprocessing:
        return Postprocessing(
            tables=_row_tables(self._branches, self._activate, self._grid),
            box_format="yolox",
            strides=self._grid.strides,
        )

    def decode(self, outputs: Feed) -> Detections:
        rows = read_branches(self._branches, outputs)
        cells, classes, scores = best_candidates(_class_scores(self._activate(rows[:, 4:])))
        centres = rows[cells, :2] + self._grid.cells[cells]
        sizes = np.exp(rows[cells, 2:4].clip(max=LARGEST_LOGARITHM))
        boxes = np.hstack([centres, sizes]) * self._grid.cell_strides[cells]
        return Detections(to_corners(boxes), classes, scores)


def row_width(shape: tuple[int, ...]) -> int:
    """Return the number of values of one anchor, or 0 if the shape is not a head's."""
    if len(shape) == 5 and shape[1] == ANCHORS_PER_CELL:
        return shape[4]
    is_map = len(shape) == 4 and shape[1] % ANCHORS_PER_CELL == 0
    return shape[1] // ANCHORS_PER_CELL if is_map else 0


def with_anchors(whole: Network, cut: Network) -> Network:
    """Return the network that was cut from `whole`, with the anchors of its heads as metadata."""
    anchors = anchors_behind(whole, list(cut.outputs))
    return cut.with_metadata(KEY, json.dumps(anchors)) if anchors else cut


def stored_anchors(network: Network) -> Sequence[float]:
    return json.loads(network.metadata[KEY]) if KEY in network.metadata else ()


def anchors_behind(network: Network, heads: Sequence[str]) -> Sequence[float]:
    """Return the anchors, finest grid first, or none if no decode of YOLOv5's follows the heads.

    A head that is 1/2 after its Sigmoid gives each anchor's own box, in the middle of its cell.
    """
    shapes = {name: _any_shape(declared_shape(value)) for name, value in network.inputs.items()}
    with suppress(QuantkitError):  # Other models may not run at this size, or from these tensors.
        tensors = trace(network, shapes).tensors
        widths = {row_width(tensors[name].sizes or ()) for name in heads}
        width = min(widths)
        if len(widths) > 1 or width <= 5:
            return ()
        decode = _from(network, {name: tensors[name].declared(name) for name in heads})
        session = Session(decode, optimize=False)
        counts = sorted((tensors[name].size // width for name in heads), reverse=True)
        for value in (0, 0.5):  # before or after the Sigmoid
            feed = {
                n: np.full(tensors[n].sizes or (), value, tensors[n].dtype) for n in session.inputs
            }
            for rows in numeric(session.run(feed)).values():
                if rows.shape == (1, sum(counts), width) and np.allclose(rows[..., 4], 0.5):
                    return _anchors_of(rows[0], counts)
    return ()


def _row_channels(width: int) -> Channels:
    return {"boxes": range(4), "objectness": [4], "scores": range(5, width)}


def _row_tables(
    branches: Sequence[Branch], activate: Activation, grid: Grid | None = None
) -> list[ValueTable]:
    channels = _row_channels(sum(branch.width for branch in branches))
    return value_tables(branches, channels, {"objectness": activate, "scores": activate}, grid)


def _class_scores(scores: Array) -> Array:
    """Multiply the scores of the classes by the objectness, which is the first channel."""
    return np.asarray(scores[..., :1] * scores[..., 1:])


def _lacks_objectness(scores: Array) -> bool:
    """Return whether the first of these channels is just one more class, as in YOLOv8.

    A head with objectness never learns to lower its class scores on the background.
    """
    objectness, best_scores = scores[:, 0], scores[:, 1:].max(axis=1)
    highest = max(objectness.max(), best_scores.max())
    never_agree = (objectness * best_scores).max() < highest / 10
    return bool(
        never_agree and highest > SCORE_THRESHOLD and np.median(best_scores) < SCORE_THRESHOLD
    )


def _by_anchor(array: Array) -> Array:
    """Return a head as [anchors, height, width, values]."""
    head: Array = array[0]
    if head.ndim == 4:
        return head
    return np.moveaxis(head.reshape(ANCHORS_PER_CELL, -1, *head.shape[1:]), 1, -1)


def _any_shape(shape: Shape | None) -> Shape:
    free = (1, 3, ANY_SIDE, ANY_SIDE)
    return tuple(size or other for size, other in zip(shape or free, free, strict=False))


def _from(network: Network, inputs: Mapping[str, onnx.ValueInfoProto]) -> Network:
    """Return the network with these tensors as further inputs."""
    nodes = [node for node in network.nodes if inputs.keys().isdisjoint(node.outputs)]
    return without_dead_code(replace(network, nodes=nodes, inputs={**network.inputs, **inputs}))


def _anchors_of(rows: Array, counts: Sequence[int]) -> Sequence[float]:
    """`counts` are the rows of each head, from the finest. The decode may start at either end."""
    for step in (1, -1):
        heads = np.split(rows[:, 2:4], np.cumsum(counts[::step])[:-1])[::step]
        sizes = [head.reshape(ANCHORS_PER_CELL, -1, 2) for head in heads]
        is_in_pixels = rows[:, :2].max() > 1
        if is_in_pixels and all(np.allclose(each, each[:, :1]) for each in sizes):
            return [round(float(size), 4) for each in sizes for size in each[:, 0].ravel()]
    return ()
