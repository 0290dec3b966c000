"""The ground truth of one image, and what a task needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from typing_extensions import Self

from quantkit.tasks.detection.labels.masks import Mask
from quantkit.utils.arrays import Array


class LabelKind(Enum):
    """What a task needs to know of each object. Every kind includes the box."""

    BOXES = "boxes"
    MASKS = "masks"
    KEYPOINTS = "keypoints"
    ORIENTED_BOXES = "oriented boxes"


@dataclass(frozen=True)
class LabelSpec:
    """What the labels must fit: the model's classes, and the kind of its task."""

    classes: int
    names: Sequence[str]  # empty if they are unknown
    kind: LabelKind
    keypoint_shape: tuple[int, int] | None  # the number of keypoints, and of values in each


@dataclass(frozen=True)
class Objects:
    """The ground-truth objects of one image, in the image's pixels."""

    boxes: Array  # left, top, right, bottom
    classes: Array
    crowds: Array  # marks crowd regions, in which a detection is neither true nor false
    areas: Array | None = None  # COCO's `area`, if the file has it
    masks: Sequence[Mask] | None = None
    keypoints: Array | None = None  # objects x keypoints x (x, y, visibility); 0 is not labelled
    corners: Array | None = None  # of oriented boxes, as objects x 4 x (x, y)
    difficult: Array | bool = False  # marks Pascal VOC's objects that need not be found

    def scaled(self, x: float, y: float) -> Self:
        """Return the objects of the image after a resize. A mask can be drawn at any size."""
        return replace(
            self,
            boxes=self.boxes * (x, y, x, y),
            areas=None if self.areas is None else self.areas * (x * y),
            keypoints=None if self.keypoints is None else self.keypoints * (x, y, 1),
            corners=None if self.corners is None else self.corners * (x, y),
        )
