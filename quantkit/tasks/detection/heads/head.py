"""The interface of a head's decoder, and the tests that tell from its values what an output holds.

The tests take arrays of [cells, channels].
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from typing_extensions import Self

from quantkit.arrays import Array, Feed
from quantkit.data.images import ImageSize
from quantkit.tasks.detection.boxes import Detections
from quantkit.tasks.detection.labels.objects import LabelKind
from quantkit.tasks.metadata import ModelMetadata
from quantkit.tasks.postprocessing import Postprocessing
from quantkit.tasks.task import OutputPart

TOLERANCE = 0.01  # An approximated Sigmoid may leave its range by a little.
BACKGROUND_SCORE = 0.1
MEDIAN_CELLS = 500  # are enough to estimate a median
BEST_CELLS, LEAST_SINGLE_PEAKS = 16, 0.7
DFL_WIDTH = 64  # YOLOv8's four sides of 16 bins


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


@dataclass(frozen=True)
class Activation:
    """What turns a head's scores into probabilities. A model may end before its Sigmoid."""

    is_sigmoid: bool

    @classmethod
    def of(cls, scores: Array) -> Self:
        return cls(is_sigmoid=not are_probabilities(scores))

    def __call__(self, scores: Array) -> Array:
        return np.asarray(sigmoid(scores) if self.is_sigmoid else scores)


def require(condition: object) -> None:
    if not condition:
        raise WrongHeadError


def probability_channels(values: Array) -> Array:
    """Return for each channel whether it stays between 0 and 1."""
    return np.asarray((values.min(axis=0) >= -TOLERANCE) & (values.max(axis=0) <= 1 + TOLERANCE))


def sigmoid(logits: Array) -> Array:
    """Most heads need nothing else from `scipy.special`, which is slow to import."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits)))


def background_channels(values: Array) -> Array:
    """Return for each channel whether it is a low score in most cells, as a trained head's is."""
    medians = np.median(values[:: 1 + len(values) // MEDIAN_CELLS], axis=0)
    scores = np.where(probability_channels(values), medians, sigmoid(medians))
    return np.asarray(scores < BACKGROUND_SCORE)


def leading(flags: Array) -> int:
    """Return the number of true flags before the first false one."""
    return int(np.cumprod(flags).sum())


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= -TOLERANCE and values.max(initial=0) <= 1 + TOLERANCE)


def are_scores(values: Array) -> bool:
    """Return whether all channels are a trained head's scores, before or after their Sigmoid."""
    is_uniform = len(set(probability_channels(values))) == 1
    return bool(is_uniform and background_channels(values).all() and np.ptp(values) > 0)


def are_noise(scores: Array) -> bool:
    """Return whether no channel is a probability. A mix would show a wrong split of channels."""
    return not probability_channels(scores).any()


def are_sizes(values: Array) -> bool:
    return not (values < -TOLERANCE).any()


def are_distributions(logits: Array, scores: Array) -> bool:
    """Return whether the logits are DFL's, whose two likeliest bins are neighbours."""
    best_cells = np.argsort(-scores.max(axis=1), kind="stable")[:BEST_CELLS]
    sides = logits[best_cells].reshape(-1, logits.shape[1] // 4)
    second, first = np.argsort(sides, axis=1)[:, -2:].T
    has_single_peak = (abs(first - second) == 1) & (np.ptp(sides, axis=1) > 0)
    return bool(has_single_peak.mean() >= LEAST_SINGLE_PEAKS)


def expected_distances(logits: Array) -> Array:
    """Return the mean of each side's distribution (DFL, Li et al. 2020), in strides."""
    bins = logits.shape[1] // 4
    return np.asarray(scipy.special.softmax(logits.reshape(-1, 4, bins), axis=-1) @ np.arange(bins))
