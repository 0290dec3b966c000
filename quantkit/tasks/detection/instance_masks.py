"""Instance segmentation, measured by COCO mask mAP.

A mask is a mix of prototypes (YOLACT, Bolya et al. 2019), cropped to its box. Only the pixels
inside a box are ever computed.
"""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.data.images import ImageSize, Placement
from quantkit.tasks.detection.average_precision import IOU_THRESHOLDS, match
from quantkit.tasks.detection.boxes import box_ious
from quantkit.tasks.detection.detection import Detection, SampleMatches
from quantkit.tasks.detection.detections import Detections
from quantkit.tasks.detection.labels import LabelKind, Objects
from quantkit.tasks.mask_pictures import UNSEEN, encode_mask
from quantkit.tasks.results import Answer
from quantkit.utils.arrays import Array

Window = tuple[slice, slice]  # the rows and the columns of a box


@dataclass(frozen=True)
class PredictedMasks:
    """The masks of one image's detections, in the pixels of the image."""

    found: Detections
    placement: Placement

    def window(self, index: int) -> Window:
        box = self.placement.to_image(self.found.boxes[index])
        left, top, right, bottom = np.ceil(np.nan_to_num(box)).astype(int)
        return slice(top, max(top, bottom)), slice(left, max(left, right))

    def pixels(self, index: int) -> Array:
        """Return the mask inside its window."""
        assert self.found.prototypes is not None
        assert self.found.extras is not None
        logits = np.tensordot(self.found.extras[index], self.found.prototypes, 1)
        for axis, span in enumerate(self.window(index)):
            logits = self._resize(logits, axis, np.arange(span.start, span.stop))
        return np.asarray(logits > 0)

    def _resize(self, logits: Array, axis: int, pixels: Array) -> Array:
        """Interpolate along one axis, at the centres of these pixels of the image."""
        at, side, last = self.placement, 1 - axis, logits.shape[axis] - 1
        on_canvas = (pixels + 0.5) * at.resized[side] / at.size[side] + at.corner[side]
        positions = (on_canvas * (last + 1) / at.canvas[side] - 0.5).clip(0, last)
        before = positions.astype(int)
        weights = np.expand_dims(positions - before, side).astype(np.float32)
        low, high = logits.take(before, axis), logits.take(np.minimum(before + 1, last), axis)
        return np.asarray(low + (high - low) * weights)


@dataclass(frozen=True)
class FloatMask:
    """One of the float model's masks, as ground truth."""

    masks: PredictedMasks
    index: int

    def draw(self, size: ImageSize) -> Array:
        mask = np.zeros(size[::-1], bool)
        mask[self.masks.window(self.index)] = self.masks.pixels(self.index)
        return mask


def mask_ious(masks: PredictedMasks, truth: Objects) -> Array:
    """Return the IoU of each detection with each object, or 0 where it cannot be a match."""
    ious = np.zeros((len(masks.found.boxes), len(truth.boxes)))
    windows = [masks.window(index) for index in range(len(ious))]
    for column, true_mask in enumerate(truth.masks or ()):
        expected = true_mask.draw(masks.placement.size)
        area, is_crowd = np.count_nonzero(expected), truth.crowds[column]
        for row in np.flatnonzero(masks.found.classes == truth.classes[column]).tolist():
            inside = expected[windows[row]]
            if np.count_nonzero(inside) < (1 if is_crowd else area * IOU_THRESHOLDS[0]):
                continue
            pixels = masks.pixels(row)
            common, size = np.count_nonzero(pixels & inside), np.count_nonzero(pixels)
            if union := size if is_crowd else size + area - common:
                ious[row, column] = common / union
            elif isinstance(true_mask, FloatMask):  # Both models give this box an empty mask.
                ious[row, column] = box_ious(masks.found.boxes[[row]], truth.boxes[[column]]).item()
    return ious


class InstanceSegmentation(Detection):
    kind = LabelKind.MASKS

    def _on_canvas(self, found: Detections) -> PredictedMasks:
        return PredictedMasks(found, Placement(self._size, self._size, self._size, (0, 0)))

    def _as_objects(self, found: Detections) -> Objects:
        masks = [FloatMask(self._on_canvas(found), index) for index in range(len(found.boxes))]
        return replace(super()._as_objects(found), masks=masks)

    def _match(
        self, found: Detections, truth: Objects, placement: Placement | None
    ) -> SampleMatches:
        masks = PredictedMasks(found, placement) if placement else self._on_canvas(found)
        return {
            "mask ": match(mask_ious(masks, truth), found, truth),
            "box ": super()._match(found, truth, placement)[""],
        }

    def _draw(self, answer: Answer, found: Detections, placement: Placement) -> Answer:
        masks, classes = self._on_canvas(found), np.full(self._size[::-1], UNSEEN)
        for index in reversed(range(len(found.boxes))):  # The best one is on top.
            classes[masks.window(index)][masks.pixels(index)] = found.classes[index]
        answer = answer.model_copy(update={"mask": encode_mask(classes, placement)})
        return super()._draw(answer, found, placement)
