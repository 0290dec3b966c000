"""Instance segmentation, measured by COCO mask mAP.

A mask is a mix of prototypes (YOLACT, Bolya et al. 2019), cropped to its box. Only the pixels
inside a box are ever computed.
"""

from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from quantkit.data.images import ImageSize, Placement
from quantkit.tasks.detection.average_precision import IOU_THRESHOLDS, match
from quantkit.tasks.detection.boxes import box_ious, intersection_areas
from quantkit.tasks.detection.detection import Detection, SampleMatches
from quantkit.tasks.detection.detections import Detections
from quantkit.tasks.detection.labels import LabelKind, Objects
from quantkit.tasks.mask_pictures import UNSEEN, encode_mask
from quantkit.tasks.results import Answer
from quantkit.utils.arrays import Array


@dataclass(frozen=True)
class CroppedMask:
    """A mask, which is empty outside its box."""

    box: Array  # in whole pixels of the image
    pixels: Array

    @classmethod
    def of(cls, mask: Array) -> Self:
        columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
        box = [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else [0] * 4
        return cls(np.array(box), mask[box[1] : box[3], box[0] : box[2]].copy())

    def within(self, box: Array) -> Array:
        """Return the pixels that also lie in another box."""
        left, top, right, bottom = (box - np.tile(self.box[:2], 2)).clip(0)
        return self.pixels[top:bottom, left:right]

    def draw(self, size: ImageSize) -> Array:
        mask = np.zeros(size[::-1], bool)
        mask[self.box[1] : self.box[3], self.box[0] : self.box[2]] = self.pixels
        return mask


def predicted_mask(found: Detections, index: int, placement: Placement) -> CroppedMask:
    """Return a detection's mask in the pixels of the image."""
    assert found.prototypes is not None
    assert found.extras is not None
    box = _pixel_boxes(found.boxes[[index]], placement)[0]
    (columns, x_weights), (rows, y_weights) = (
        _interpolation(np.arange(box[side], box[side + 2]), cells, placement, side)
        for side, cells in enumerate(found.prototypes.shape[:0:-1])
    )
    coefficients = found.extras[index].astype(np.float32)
    logits = np.tensordot(coefficients, found.prototypes[:, rows, columns], 1)
    return CroppedMask(box, y_weights @ logits @ x_weights.T > 0)


def _pixel_boxes(boxes: Array, placement: Placement) -> Array:
    pixels = np.ceil(np.nan_to_num(placement.to_image(boxes))).astype(int)
    return np.hstack([pixels[:, :2], np.maximum(pixels[:, :2], pixels[:, 2:])])


def _interpolation(pixels: Array, cells: int, at: Placement, side: int) -> tuple[slice, Array]:
    """Return the prototypes' cells under these pixels of one axis, and their linear weights."""
    on_canvas = (pixels + 0.5) * at.resized[side] / at.size[side] + at.corner[side]
    positions = (on_canvas * cells / at.canvas[side] - 0.5).clip(0, cells - 1).astype(np.float32)
    used = slice(int(positions.min(initial=cells)), min(int(positions.max(initial=0)) + 2, cells))
    return used, (1 - abs(positions[:, None] - np.arange(cells, dtype=np.float32)[used])).clip(0)


def mask_ious(found: Detections, truth: Objects, placement: Placement) -> Array:
    """Return the IoU of each detection with each object, or 0 where it cannot be a match."""
    masks = [
        mask if isinstance(mask, CroppedMask) else CroppedMask.of(mask.draw(placement.size))
        for mask in truth.masks or ()
    ]
    areas = np.array([np.count_nonzero(mask.pixels) for mask in masks])
    boxes = np.reshape([mask.box for mask in masks], (-1, 4))
    overlaps = intersection_areas(_pixel_boxes(found.boxes, placement), boxes)
    may_match = overlaps >= np.where(truth.crowds, 1, areas * IOU_THRESHOLDS[0])
    may_match &= found.classes[:, None] == truth.classes
    ious = np.zeros(may_match.shape)
    for row in np.flatnonzero(may_match.any(axis=1)).tolist():
        own = predicted_mask(found, row, placement)
        size = np.count_nonzero(own.pixels)
        for column in np.flatnonzero(may_match[row]):
            other = masks[column]
            common = overlaps[row, column] and np.count_nonzero(
                own.within(other.box) & other.within(own.box)
            )
            if union := size if truth.crowds[column] else size + areas[column] - common:
                ious[row, column] = common / union
            elif not truth.crowds[column]:  # The float model's own mask may be empty too.
                ious[row, column] = box_ious(own.box[None], other.box[None]).item()
    return ious


class InstanceSegmentation(Detection):
    kind = LabelKind.MASKS

    @property
    def _canvas(self) -> Placement:
        return Placement(self._size, self._size, self._size, (0, 0))

    def _masks(self, found: Detections) -> list[CroppedMask]:
        return [predicted_mask(found, index, self._canvas) for index in range(len(found.boxes))]

    def _as_objects(self, found: Detections) -> Objects:
        return replace(super()._as_objects(found), masks=self._masks(found))

    def _match(
        self, found: Detections, truth: Objects, placement: Placement | None
    ) -> SampleMatches:
        return {
            "mask ": match(mask_ious(found, truth, placement or self._canvas), found, truth),
            "box ": super()._match(found, truth, placement)[""],
        }

    def _draw(self, answer: Answer, found: Detections, placement: Placement) -> Answer:
        classes = np.full(self._size[::-1], UNSEEN)
        for mask, class_id in reversed(list(zip(self._masks(found), found.classes, strict=True))):
            classes[mask.draw(self._size)] = class_id  # The best one is on top.
        answer = answer.model_copy(update={"mask": encode_mask(classes, placement)})
        return super()._draw(answer, found, placement)

    def show_label(self, label: Objects, placement: Placement | None) -> Answer:
        answer = super().show_label(label, placement)
        if not (placement and label.masks):
            return answer
        classes = np.full(placement.size[::-1], UNSEEN)
        for mask, class_id in zip(label.masks, label.classes, strict=True):
            classes[mask.draw(placement.size)] = class_id
        return answer.model_copy(update={"mask": encode_mask(classes, None)})
