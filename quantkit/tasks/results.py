"""The results of a task: its metrics, and its prediction for one sample."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.files.structured import Measurement, Record
from quantkit.recipe.registry import BUILT_IN_TASKS, DETECTION_TASKS, SIMILARITY_TASKS
from quantkit.tasks.postprocessing import Postprocessing

DB_PER_POINT = 0.2  # Papers on restoration count a few tenths of a dB as a clear difference.


class MetricLoss(Record):
    """One metric of both models, and its drop with a 95% paired bootstrap interval, in points."""

    name: str
    float_value: Measurement
    quantized_value: Measurement
    drop: Measurement
    drop_low: Measurement
    drop_high: Measurement
    lower_is_better: bool = False  # if so, a rise of the value counts as a drop
    is_in_db: bool = False  # as PSNR is
    is_in_points: bool = True  # False for the user's own, whose scale is not known
    # What a model that knows nothing scores, and whether the float model is clearly better. They
    # are None if they are not known.
    chance_value: Measurement = None
    beats_chance: bool | None = None
    # The bootstrap's values. Two runs on the same samples use the same resamples, so their values
    # can be subtracted pair by pair.
    resampled_float: Sequence[Measurement] = ()
    resampled_drop: Sequence[Measurement] = ()

    @property
    def point(self) -> float:
        """The drop that is as serious as one point of accuracy."""
        return DB_PER_POINT if self.is_in_db else 1

    @property
    def unit(self) -> str:
        return "dB" if self.is_in_db else "points"

    def value_text(self, value: float | None) -> str:
        """Write a value of this metric. The user's own may lie between 0 and 1."""
        if value is None:
            return "-"
        if 0 < abs(value) < 1 or self._is_small:
            return f"{value:.{4 if self._is_small else 3}g}"
        return f"{value:.2f}" if self.is_in_db else f"{value:.1f}"

    @property
    def drop_text(self) -> str:
        if self.drop is None or self.drop_low is None or self.drop_high is None:
            return "not a number"
        figures = (self.drop, self.drop_low, self.drop_high)
        # Adding zero turns -0.0 into 0.0.
        drop, low, high = (
            f"{x + 0.0:.2g}" if self._is_small else f"{round(x, 2) + 0.0:.2f}" for x in figures
        )
        return f"{drop}{' dB' if self.is_in_db else ''} (95% interval {low} to {high})"

    @property
    def _is_small(self) -> bool:
        """Whether one decimal would hide a change in the user's own metric."""
        return not self.is_in_points and abs(self.float_value or 0) < 10


class ClassLoss(Record):
    """The task's first metric for one class alone."""

    index: int
    name: str  # from --names, or else the index
    count: int  # of its samples, objects or pixels in the ground truth
    float_value: Measurement
    quantized_value: Measurement
    drop: Measurement


class TaskLoss(Record):
    """All metrics of a task, and whether the ground truth was labels or the float model."""

    name: str
    against: Literal["labels", "float"]
    metrics: list[MetricLoss]  # the first is the one that --max-drop limits
    classes: Sequence[ClassLoss] = ()  # those in the ground truth, the largest drop first
    postprocessing: Postprocessing | None = None
    units: int | None = None  # the words or characters that it counts, if it counts no samples
    # If it scores the answers of a program: which of its models were quantized.
    program: Literal["all models", "this model"] | None = None

    @property
    def is_in_points(self) -> bool:
        """Whether the metrics have a known scale: 0 to 100, or dB. The user's own may have any."""
        return self.name in BUILT_IN_TASKS

    def score(self, value: float) -> float:
        """Return a value of the first metric so that 0 is useless, also for an error rate."""
        return 100 - value if self.is_in_points and self.metrics[0].lower_is_better else value

    @property
    def is_detection(self) -> bool:
        return self.name in DETECTION_TASKS

    @property
    def is_similarity(self) -> bool:
        """Whether the first metric compares values, as the SQNR does, and not answers."""
        return self.against == "float" and self.name in SIMILARITY_TASKS


Point = tuple[float, float]  # x and y, as fractions of the image


class Box(Record):
    """A detected object, as the report draws it."""

    corners: tuple[float, float, float, float]  # left, top, right, bottom, as in a `Point`
    label: str
    outline: Sequence[Point] = ()  # of an oriented box; `corners` then only encloses it
    keypoints: Sequence[Point | None] = ()  # None is one that the model does not see


class RankedClass(Record):
    """A class with its score, or with its share of the pixels."""

    label: str
    score: str


class Answer(Record):
    """A model's prediction for one sample, as the report shows it."""

    text: str = ""
    classes: Sequence[RankedClass] = ()  # the best first
    boxes: Sequence[Box] = ()
    mask: str | None = None  # the class of each pixel; see `encode_mask`
    mask_classes: Sequence[int] = ()  # the index of each of `classes` in the mask

    @classmethod
    def ranking(cls, scores: Iterable[tuple[str, str]], **fields: Any) -> Self:
        """Return the answer that lists these labels, each with its score."""
        classes = [RankedClass(label=label, score=score) for label, score in scores]
        text = ", ".join(f"{each.label}: {each.score}" for each in classes)
        return cls(text=text, classes=classes, **fields)


def interval(resampled: Array) -> tuple[float, float] | tuple[None, None]:
    """Return the 95% percentile interval of a bootstrap's values, without the undefined ones."""
    defined = resampled[np.isfinite(resampled)]
    if not defined.size:
        return None, None
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)
