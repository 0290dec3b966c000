"""The outputs of YOLOv8, raw or decoded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, permutations

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.tasks.detection.boxes import (
    Detections,
    best_candidates,
    rotate,
    sees_object,
    to_corners,
)
from quantkit.tasks.detection.heads.extras import Extras, find_extras
from quantkit.tasks.detection.heads.head import (
    DFL_WIDTH,
    TOLERANCE,
    Activation,
    Head,
    HeadExample,
    are_distributions,
    are_noise,
    are_probabilities,
    are_scores,
    are_sizes,
    background_channels,
    expected_distances,
    leading,
    probability_channels,
    require,
    sigmoid,
)
from quantkit.tasks.detection.heads.tables import (
    Branch,
    Grid,
    Table,
    find_branches,
    grid_of_cells,
    packed_parts,
    read_branches,
    value_tables,
)
from quantkit.tasks.detection.labels.objects import LabelKind
from quantkit.tasks.postprocessing import Postprocessing, ValueTable
from quantkit.tasks.task import OutputPart

MOST_BRANCHES = 4  # boxes, scores, their sum, and the extras

SPLIT_DFL_WIDTH = 68  # YOLOv6 and PP-YOLOE have 17 bins
PLAIN_WIDTH = 4  # YOLO26 predicts the distances themselves

LARGEST_FRACTION = 4  # Boxes that stay below this are fractions of the input, as in TFLite.


@dataclass(frozen=True)
class Layout:
    """Branches in the order in which their channels are a box, its scores and its extras."""

    branches: Sequence[Branch]
    box_width: int
    class_count: int
    unused: Branch | None  # rknn_model_zoo adds the sum of the scores, to skip cells quickly

    @property
    def extras_start(self) -> int:
        return self.box_width + self.class_count

    @property
    def channels(self) -> dict[str, range]:
        return {"boxes": range(self.box_width), "scores": range(self.box_width, self.extras_start)}

    def read(self, outputs: Feed) -> list[Array]:
        """Return the boxes, the scores and the extras, each as [cells, channels]."""
        ends = [self.box_width, self.extras_start]
        return np.split(read_branches(self.branches, outputs), ends, axis=1)

    def explains(self, outputs: Feed) -> bool:
        """Return whether the sum of the scores, if the head has one, is the unused branch."""
        scores = self.read(outputs)[1]
        sums = [
            branch
            for branch in (*self.branches[2:], self.unused)
            if branch and branch.width == 1 and _is_sum(branch.read(outputs), scores)
        ]
        return self.unused in sums if self.unused else not sums

    def parts(self, extras: Extras) -> list[OutputPart]:
        parts = packed_parts(self.branches, self.channels | extras.channels(self.extras_start))
        return [replace(part, only_at_objects=part.name not in self.channels) for part in parts]

    def tables(
        self, extras: Extras, activations: Mapping[str, Activation], grid: Grid | None = None
    ) -> list[ValueTable]:
        channels = self.channels | extras.whole_channels(self.extras_start)
        return value_tables(self.branches, channels, activations, grid) + extras.prototype_tables()

    def object_cells(self, outputs: Feed, activate: Activation) -> Feed:
        """Mark the cells with an object in the outputs that hold the extras."""
        _, scores, extras = self.read(outputs)
        cells = sees_object(activate(scores.max(axis=1)))
        return self.branches[-1].by_output(cells, outputs) if extras.size else {}


class YoloV8Raw(Head):
    """YOLOv8's head before its decode: raw for each stride, or split as in rknn_model_zoo.

    Each cell predicts the distances from its centre to the sides of a box, in strides.
    """

    def __init__(self, example: HeadExample) -> None:
        extras, example = find_extras(example)
        self._grid, branches = find_branches(example, cells_first=False)
        named = len(example.metadata.names)

        def fits(layout: Layout, boxes: Array, scores: Array) -> bool:
            is_split = layout.branches[0].width == layout.box_width
            if layout.box_width == PLAIN_WIDTH:
                are_distances = np.median(boxes) >= 0 and not are_probabilities(boxes)
                fills_rest = extras.width is not None and are_scores(scores)
                is_certain = is_split or fills_rest or layout.class_count == named
                return bool(are_distances and is_certain and not self._grid.is_followed_by(boxes))
            return is_split or layout.box_width == DFL_WIDTH

        widths = DFL_WIDTH, SPLIT_DFL_WIDTH, PLAIN_WIDTH
        self._layout = _find_layout(example, branches, extras, widths, fits)
        boxes, scores, rest = self._layout.read(example.outputs)
        self._has_dfl = self._layout.box_width != PLAIN_WIDTH
        if scores.shape[1] != named:
            # In a trained head, a class is not mistaken for an angle, nor keypoints for classes.
            require(example.kind is not LabelKind.ORIENTED_BOXES or not are_scores(rest))
            count = leading(background_channels(scores))
            if self._has_dfl and 0 < count < scores.shape[1]:
                require(not are_distributions(boxes, scores[:, :count]))
        self._activate, self._activate_angle = Activation.of(scores), Activation.of(rest)
        # rknn_model_zoo's pose model decodes its keypoints, but not its boxes.
        self._has_decoded_keypoints = rest.shape[1] > 1 and self._grid.is_followed_by(rest)
        self._extras = extras.fitted_to(rest, self._has_decoded_keypoints)

        self.class_count, self.keypoint_shape = scores.shape[1], self._extras.keypoint_shape
        self.parts = self._layout.parts(self._extras)
        self.needs_nms = not example.metadata.end2end
        has_own_extras = {
            LabelKind.KEYPOINTS: self._has_decoded_keypoints,
            LabelKind.ORIENTED_BOXES: bool(rest.size and not are_scores(rest)),
        }.get(example.kind, True)
        self.is_evident = (
            self._has_dfl
            and has_own_extras
            and are_scores(scores)
            and are_distributions(boxes, scores)
            and self._layout.explains(example.outputs)
        )

    def describe(self) -> Postprocessing:
        formats, activations = self._extras.decoded_formats(), {"scores": self._activate}
        if self.keypoint_shape and not self._has_decoded_keypoints:
            formats["keypoint_format"] = "yolov8" if self._has_dfl else "yolo26"
        if formats["angle_format"] and self._has_dfl:
            formats["angle_format"] = "yolov8"
            activations["angles"] = self._activate_angle
        return Postprocessing(
            tables=self._layout.tables(self._extras, activations, self._grid),
            box_format="distances",
            dfl_bins=self._layout.box_width // 4 if self._has_dfl else None,
            cell_origin=0.5,
            strides=self._grid.strides,
        ).updated(**formats)

    def object_cells(self, outputs: Feed) -> Feed:
        return self._layout.object_cells(outputs, self._activate)

    def decode(self, outputs: Feed) -> Detections:
        boxes, scores, extras = self._layout.read(outputs)
        cells, classes, scores = best_candidates(self._activate(scores))
        distances = expected_distances(boxes[cells]) if self._has_dfl else boxes[cells]
        boxes, extras = self._grid.around(cells, distances, 0.5), extras[cells]
        if self.keypoint_shape and not self._has_decoded_keypoints:
            extras = self._keypoints(cells, extras.reshape(-1, *self.keypoint_shape))
        if self._extras.kind is LabelKind.ORIENTED_BOXES:
            extras = (self._activate_angle(extras) - 0.25) * np.pi if self._has_dfl else extras
            # The box turns about the centre of its cell, which moves the box's own centre.
            offsets = (distances[:, 2:] - distances[:, :2]) / 2 * self._grid.cell_strides[cells]
            boxes += np.tile(rotate(offsets, extras[:, 0]) - offsets, 2)
        return Detections(boxes, classes, scores, extras, self._extras.prototypes(outputs))

    def _keypoints(self, cells: Array, raw: Array) -> Array:
        offsets = 2 * raw[..., :2] if self._has_dfl else raw[..., :2] + 0.5
        points = (offsets + self._grid.cells[cells, None]) * self._grid.cell_strides[cells, None]
        keypoints = np.dstack([points, sigmoid(raw[..., 2:])])
        return keypoints.reshape(len(raw), raw.shape[1] * raw.shape[2])


class YoloV8Decoded(Head):
    """The usual output, [1, 4 + classes + extras, boxes], whole or cut before its last Concat."""

    def __init__(self, example: HeadExample) -> None:
        extras, example = find_extras(example)
        shapes = {name: array.shape for name, array in example.outputs.items()}
        require(all(len(shape) in (3, 4) and 0 not in shape for shape in shapes.values()))
        require(len({(shape[0], shape[-1]) for shape in shapes.values()}) == 1)
        branches = [
            Branch([Table(name, tuple(range(1, len(shape) - 1)), shape)])
            for name, shape in shapes.items()
        ]
        count = branches[0].tables[0].shape[-1]
        grid = grid_of_cells(example.size, count)
        require((grid and grid.is_fine) or count > sum(branch.width for branch in branches))

        def follows_grid(points: Array) -> bool:
            return bool(grid and points.shape[1] > 1 and grid.is_followed_by(points))

        def fits(layout: Layout, boxes: Array, scores: Array) -> bool:
            if example.accepts_noise and len(branches) == 1:
                return are_noise(scores) or layout.class_count == len(example.metadata.names)
            if follows_grid(boxes):
                return not layout.unused and (are_probabilities(scores) or are_scores(scores))
            # On a grid, four channels of their own may also be raw distances.
            may_be_raw = layout.unused or (grid and len(branches) > 1)
            return not may_be_raw and are_probabilities(scores) and are_sizes(boxes[:, 2:])

        self._layout = _find_layout(example, branches, extras, [4], fits)
        boxes, scores, rest = self._layout.read(example.outputs)
        self._extras, self._activate = extras.fitted_to(rest), Activation.of(scores)
        self._has_corners = follows_grid(boxes[:, 2:])  # as in an end-to-end head before its TopK
        is_fraction = follows_grid(boxes) and boxes.max() < LARGEST_FRACTION
        self._strides = grid.strides if grid and follows_grid(boxes) else None
        self._scale = np.array(example.size if is_fraction else (1, 1))

        self.class_count, self.keypoint_shape = scores.shape[1], self._extras.keypoint_shape
        self.parts = self._layout.parts(self._extras)
        self.needs_nms = not example.metadata.end2end
        is_as_exported = example.metadata.task == "pose" and len(branches) == 1
        if example.kind is LabelKind.KEYPOINTS and not is_as_exported:
            # Raw keypoints, or the coefficients of masks, would be taken for positions.
            require(follows_grid(rest) or not follows_grid(boxes))
        has_own_extras = not rest.size or not are_scores(rest)  # An angle may be one more class.
        self.is_evident = follows_grid(boxes) and are_scores(scores) and has_own_extras

    def describe(self) -> Postprocessing:
        return Postprocessing(
            tables=self._layout.tables(self._extras, {"scores": self._activate}),
            box_format="xyxy" if self._has_corners else "xywh",
            coordinate_scale=self._scale.tolist(),
            strides=self._strides,
        ).updated(**self._extras.decoded_formats())

    def object_cells(self, outputs: Feed) -> Feed:
        return self._layout.object_cells(outputs, self._activate)

    def decode(self, outputs: Feed) -> Detections:
        boxes, scores, extras = self._layout.read(outputs)
        rows, classes, scores = best_candidates(self._activate(scores))
        boxes, extras = boxes[rows] * np.tile(self._scale, 2), extras[rows]
        if shape := self.keypoint_shape:
            extras = extras * np.tile([*self._scale, 1][: shape[1]], shape[0])
        corners = boxes if self._has_corners else to_corners(boxes)
        return Detections(corners, classes, scores, extras, self._extras.prototypes(outputs))


def _find_layout(
    example: HeadExample,
    branches: Sequence[Branch],
    extras: Extras,
    box_widths: Sequence[int],
    fits: Callable[[Layout, Array, Array], bool],
) -> Layout:
    """Return the likeliest layout whose boxes and scores `fits` accepts.

    If the values do not decide, the order of the outputs and of `box_widths` does.
    """
    require(len(branches) <= MOST_BRANCHES)
    layouts = _layouts(example.outputs, branches, extras.width, box_widths)
    fitting = [layout for layout in layouts if fits(layout, *layout.read(example.outputs)[:2])]
    require(fitting)

    def rank(layout: Layout) -> tuple[int, ...]:
        _, scores, _ = layout.read(example.outputs)
        return (
            layout.class_count == len(example.metadata.names),
            layout.class_count if are_scores(scores) else 0,
            are_probabilities(scores),
            layout.explains(example.outputs),
        )

    return max(fitting, key=rank)


def _layouts(
    outputs: Feed, branches: Sequence[Branch], extra_width: int | None, box_widths: Sequence[int]
) -> Iterator[Layout]:
    """Yield each layout in which no branch ends inside the box, the scores or the extras."""
    narrow = [branch for branch in reversed(branches) if branch.width == 1 and len(branches) > 2]
    may_be_sums = [branch for branch in narrow if are_probabilities(branch.read(outputs))]
    for unused in (None, *may_be_sums):
        for order in permutations(branch for branch in branches if branch is not unused):
            *inner_ends, width = accumulate(branch.width for branch in order)
            for box_width in box_widths:
                if extra_width is not None:
                    end = width - extra_width
                elif inner_ends and inner_ends[-1] > box_width:
                    end = inner_ends[-1]
                else:
                    end = box_width + _score_count(read_branches(order, outputs)[:, box_width:])
                has_extras = end < width or extra_width is not None
                if box_width < end and has_extras and set(inner_ends) <= {box_width, end}:
                    yield Layout(order, box_width, end - box_width, unused)


def _score_count(values: Array) -> int:
    """Count the class scores in front of keypoints."""
    return leading(probability_channels(values)) or leading(background_channels(values))


def _is_sum(values: Array, scores: Array) -> bool:
    return bool(np.allclose(values[:, 0], scores.sum(axis=1).clip(0, 1), atol=TOLERANCE))
