"""Object detection, measured by COCO mAP. A task is a family of models, with its forms of heads."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.data.datasets import is_yaml
from quantkit.data.images import ImageSize, Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.formatting import count_text
from quantkit.tasks.detection.average_precision import (
    Matches,
    average_precision,
    class_precisions,
    match,
)
from quantkit.tasks.detection.boxes import Detections, NmsSettings, box_ious, greedy_nms
from quantkit.tasks.detection.heads.end_to_end import DetrQueries, EndToEndRows, ThreeOutputs
from quantkit.tasks.detection.heads.head import Head, HeadExample, WrongHeadError
from quantkit.tasks.detection.heads.nanodet import NanoDetGrid
from quantkit.tasks.detection.heads.yolov5 import ObjectnessRows, YoloV5Raw, YoloXGrid
from quantkit.tasks.detection.heads.yolov8 import YoloV8Decoded, YoloV8Raw
from quantkit.tasks.detection.labels.objects import LabelKind, Objects
from quantkit.tasks.detection.labels.reading import read_objects
from quantkit.tasks.postprocessing import Postprocessing
from quantkit.tasks.results import Answer, Box
from quantkit.tasks.task import ClassScore, Example, OutputPart, Task, UnsupportedOutputsError

TRUTH_SCORE = 0.25  # without labels, float detections with this score or more are the ground truth
MOST_CLASSES = 100_000  # that labels may have, if the model's number is unknown

OTHER_FORMS = "or its raw or end-to-end form"


SampleMatches = Mapping[str, Matches]  # by the prefix of the metrics' names, the main one first


class Detection(Task):
    """Base class of the detection tasks. A prediction has `Detections` for each item of a batch."""

    heads: Sequence[type[Head]]  # the forms that the outputs may have
    expected_outputs: str
    kind = LabelKind.BOXES
    nms = NmsSettings(iou=0.6, most_detections=100)

    def __init__(self, example: Example) -> None:
        if example.image_size is None:
            raise UnsupportedOutputsError("an image input")
        self._size = example.image_size
        self._shapes = {name: array.shape for name, array in example.outputs.items()}
        self._head, self.fits_only_shapes = self._find_head(example, self._size)
        self.class_count, self.lists_objects = self._head.class_count, not self._head.needs_nms
        self.has_evidence = self._head.is_evident

    @property
    def decoder(self) -> Hashable:
        return type(self._head), self.kind

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        return True

    @np.errstate(all="ignore")
    def _find_head(self, example: Example, size: ImageSize) -> tuple[Head, bool]:
        """Return the first head that fits, and whether only its shapes do."""
        expected = self.expected_outputs
        are_floats = all(a.dtype.kind == "f" and a.size for a in example.outputs.values())
        heads = [head for head in self.heads if are_floats or not head.needs_floats]
        first_item = HeadExample(
            _items(example.outputs)[0],
            size,
            self.kind,
            example.layout.endswith("c"),
            example.anchors,
            example.metadata,
        )
        for accepts_noise, head in product((False, True), heads):
            try:
                return head(replace(first_item, accepts_noise=accepts_noise)), accepts_noise
            except WrongHeadError as error:
                expected = str(error) or expected
        raise UnsupportedOutputsError(expected)

    def _describe(self) -> Postprocessing:
        described, needs_nms = self._head.describe(), self._head.needs_nms
        return described.updated(
            tables=sorted(described.tables, key=lambda table: table.stride or math.inf),
            output_shapes=self._shapes,
            keypoint_shape=self._head.keypoint_shape,
            score_threshold=TRUTH_SCORE,
            needs_nms=needs_nms,
            nms_iou=self.nms.iou if needs_nms else None,
            max_detections=self.nms.most_detections if needs_nms else None,
        )

    def output_parts(self) -> Sequence[OutputPart]:
        return self._head.parts

    def object_cells(self, outputs: Feed) -> Feed:
        return _batch([self._head.object_cells(item) for item in _items(outputs)])

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        pairs = list(map(self._head.aligned, _items(expected), _items(actual)))
        return _batch([first for first, _ in pairs]), _batch([second for _, second in pairs])

    @np.errstate(all="ignore")  # A ruined model may give any value. It then scores nothing.
    def predict(self, outputs: Feed) -> list[Detections]:
        candidates = map(self._head.decode, _items(outputs))
        return [self._suppress(each) if self._head.needs_nms else each for each in candidates]

    def _suppress(self, candidates: Detections) -> Detections:
        return candidates.take(greedy_nms(candidates.boxes, candidates.classes, self.nms))

    @np.errstate(all="ignore")
    def as_truth(self, prediction: Sequence[Detections]) -> list[Objects]:
        return [self._as_objects(_confident(found)) for found in prediction]

    def _as_objects(self, found: Detections) -> Objects:
        return Objects(found.boxes, found.classes, np.zeros(len(found.boxes), bool))

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, Objects] | None:
        if not path:
            return None
        if not self.class_count and path.is_file() and not is_yaml(path):
            raise QuantkitError(
                f"{path}: its classes cannot be matched to the model's, because an end-to-end "
                "output does not show how many there are. Give --names."
            )
        classes, shape = self.class_count or MOST_CLASSES, self._head.keypoint_shape
        return read_objects(path, samples, classes, self.class_names, self.kind, shape)

    @np.errstate(all="ignore")
    def score_sample(
        self,
        prediction: Sequence[Detections],
        truth: Objects | Sequence[Objects],
        placement: Placement | None,
    ) -> SampleMatches:
        if isinstance(truth, Objects):
            return self._match(prediction[0], truth, placement)
        # The float model's answers are in pixels of the input. An image fills a batch with copies.
        count = 1 if placement else len(truth)
        items = [self._match(prediction[i], truth[i], None) for i in range(count)]
        return {name: Matches.joined([item[name] for item in items]) for name in items[0]}

    def _match(
        self, found: Detections, truth: Objects, placement: Placement | None
    ) -> SampleMatches:
        boxes = placement.to_image(found.boxes) if placement else found.boxes
        ious = box_ious(boxes, truth.boxes, truth.crowds)
        return {"": match(ious, found, truth, unscored=truth.difficult)}

    def metrics(self, sample_scores: Sequence[SampleMatches], repeats: Array) -> dict[str, Array]:
        values: dict[str, Array] = {}
        for prefix in sample_scores[0]:
            precisions = 100 * average_precision([each[prefix] for each in sample_scores], repeats)
            values |= {f"{prefix}mAP": precisions.mean(axis=1), f"{prefix}AP50": precisions[:, 0]}
        return values

    def by_class(self, sample_scores: Sequence[SampleMatches]) -> dict[int, ClassScore]:
        main = [next(iter(each.values())) for each in sample_scores]
        return {
            each.class_id: ClassScore(int(each.objects.item()), 100 * each.values.mean())
            for each in class_precisions(main, np.ones((1, len(main))))
        }

    @np.errstate(all="ignore")
    def show(self, prediction: Sequence[Detections], placement: Placement | None) -> Answer:
        found = _confident(prediction[0])
        text = count_text(len(found.boxes), "object")
        return self._draw(Answer(text=text), found, placement) if placement else Answer(text=text)

    def _draw(self, answer: Answer, found: Detections, placement: Placement) -> Answer:
        """Return the answer with what the report draws over the image."""
        corners = np.nan_to_num(placement.to_image(found.boxes) / (placement.size * 2)).round(4)
        names = dict(enumerate(self.class_names))
        boxes = [
            Box(corners=box, label=f"{names.get(class_id, class_id)}: {score:.2f}")
            for box, class_id, score in zip(
                corners.tolist(), found.classes, found.scores, strict=True
            )
        ]
        return answer.model_copy(update={"boxes": boxes})

    def show_label(self, label: Objects, placement: Placement | None) -> Answer:
        text = count_text(len(label.boxes), "object")
        if not placement:
            return Answer(text=text)
        boxes = [self._true_box(label, index, placement.size) for index in range(len(label.boxes))]
        return Answer(text=text, boxes=boxes)

    def _true_box(self, label: Objects, index: int, size: ImageSize) -> Box:
        class_id = label.classes[index]
        name = self.class_names[class_id] if class_id < len(self.class_names) else class_id
        return Box(
            corners=(label.boxes[index] / (size * 2)).round(4).tolist(),
            label=f"{name}{' (crowd)' if label.crowds[index] else ''}",
        )


class YoloV5(Detection):
    name = "yolov5"
    heads = (ObjectnessRows, YoloV5Raw)
    expected_outputs = (
        "[1, boxes, 5 + classes] with scores from 0 to 1, "
        "or a [1, 3 x (5 + classes), h, w] for each six --anchors"
    )


class YoloX(Detection):
    name = "yolox"
    heads = (YoloXGrid, ObjectnessRows)
    expected_outputs = "[1, cells, 5 + classes], or a [1, 5 + classes, h, w] for each stride"


class NanoDet(Detection):
    name = "nanodet"
    heads = (NanoDetGrid,)
    expected_outputs = (
        "[1, cells, classes + 32], or for each stride [cells, classes] and [cells, 32]"
    )


class EndToEnd(Detection):
    name = "end-to-end"
    heads = (DetrQueries, EndToEndRows, ThreeOutputs)
    expected_outputs = (
        "[1, boxes, 6]: left, top, right and bottom in pixels, score and class; "
        "or three outputs with such boxes, their scores and their classes"
    )


class Ultralytics(Detection):
    """The heads of YOLOv8, which YOLO11 and the later models share."""

    heads = (DetrQueries, EndToEndRows, YoloV8Decoded, YoloV8Raw)
    nms = NmsSettings(iou=0.7, most_detections=300)  # as in Ultralytics' `val`


class YoloV8(Ultralytics):
    name = "yolov8"
    expected_outputs = (
        f"one output of [1, 4 + classes, boxes] with scores from 0 to 1, {OTHER_FORMS}"
    )


def _confident(found: Detections) -> Detections:
    return found.take(found.scores >= TRUTH_SCORE)


def _items(outputs: Feed) -> list[Feed]:
    """Split a batch. An output of [cells, channels] has none."""
    batches = {array.shape[:1] for array in outputs.values()}
    if len(batches) != 1 or all(array.ndim < 3 for array in outputs.values()):
        return [outputs]
    items = range(max(batches.pop()[0], 1))
    return [{name: array[i : i + 1] for name, array in outputs.items()} for i in items]


def _batch(items: Sequence[Feed]) -> Feed:
    if len(items) == 1:
        return items[0]
    return {name: np.concatenate([item[name] for item in items]) for name in items[0]}
