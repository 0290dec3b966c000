"""The interface that every decoder implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.data.images import ImageSize
from quantkit.graph.metadata import ModelMetadata
from quantkit.tasks.detection.detections import Detections
from quantkit.tasks.detection.labels import LabelKind
from quantkit.tasks.postprocessing import Postprocessing
from quantkit.tasks.task import OutputPart
from quantkit.utils.arrays import Feed


class WrongHeadError(Exception):
    """The outputs are not this head's. A message, if any, says what else they would need."""


@dataclass(frozen=True)
class HeadExample:
    """One image's float outputs, with the other facts that a decoder needs."""

    outputs: Feed
    size: ImageSize  # of the model's input
    kind: LabelKind
    channels_last: bool  # in the input, and so probably in feature maps
    anchors: Sequence[float]
    metadata: ModelMetadata
    accepts_noise: bool = False  # whether scores like an untrained model's are accepted


class Head(ABC):
    """The decoder of one form of outputs.

    The constructor takes a `HeadExample`, and raises `WrongHeadError` if it does not fit.
    """

    class_count = 0  # if the outputs or the metadata show it
    keypoint_shape: tuple[int, int] | None = None
    parts: Sequence[OutputPart] = ()
    needs_nms = True
    needs_floats = True  # whether no output may hold integers, or be empty
    is_evident = False  # whether the example has values that only this head gives

    @abstractmethod
    def __init__(self, example: HeadExample) -> None: ...

    @abstractmethod
    def decode(self, outputs: Feed) -> Detections:
        """Return one image's detections, before non-maximum suppression."""

    @abstractmethod
    def describe(self) -> Postprocessing:
        """Return what `decode` does, as data."""

    def object_cells(self, outputs: Feed) -> Feed:
        """As `Task.object_cells`, for one image."""
        return {}

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        """As `Task.aligned`, for one image."""
        return expected, actual


def require(condition: object) -> None:
    if not condition:
        raise WrongHeadError
