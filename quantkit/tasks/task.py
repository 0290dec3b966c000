"""The interface that every task implements, and the helpers that several tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.data.images import Placement
from quantkit.data.inputs import Input
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.metadata import ModelMetadata
from quantkit.tasks.postprocessing import Postprocessing
from quantkit.tasks.results import Answer


class UnsupportedOutputsError(Exception):
    """The model's outputs do not fit a task. The message says which outputs the task needs."""


@dataclass(frozen=True)
class Example:
    """One sample's float outputs, with the other facts that a task needs about the model."""

    outputs: Feed
    layout: str = ""  # of the first image input, such as nchw
    image_size: tuple[int, int] | None = None  # the width and height of that input
    anchors: Sequence[float] = ()
    has_labels: bool = False
    ends_in_softmax: bool = False
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    inputs: Feed = field(default_factory=dict)  # from which the outputs were computed
    image_input: Input | None = None  # the first one, with its resolved preprocessing
    # The outputs that hold class ids, each with its number of classes, or 0 if that is unknown.
    class_counts: Mapping[str, int] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)  # the model's metadata, as text
    names: Path | None = None  # the file of --names
    output_range: Sequence[float] = ()
    more_outputs: Sequence[Feed] = ()  # of a few other samples


@dataclass(frozen=True)
class OutputPart:
    """The channels of an output that hold one kind of value, such as a detector's boxes."""

    output: str
    name: str
    axis: int  # of the output, counted from 0
    channels: Sequence[int]  # They may be interleaved with those of another part.
    only_at_objects: bool = False  # Training leaves its values arbitrary on the background.


class ClassScore(NamedTuple):
    """The task's first metric for one class alone."""

    size: int  # the number of its samples, objects or pixels in the ground truth
    value: float


class Task(ABC):
    """A way to score a model.

    The constructor takes an `Example`, and raises `UnsupportedOutputsError` if it does not fit.
    """

    name: str
    lower_is_better = False
    error_metrics: Sequence[str] = ()  # those for which lower is better, if it is not for all
    decibel_metrics: Sequence[str] = ()  # those that are in dB, and not in points
    reads_names = False  # whether the task itself reads --names, as something else than classes
    takes_any_label = False  # whether `given_label` also gets class numbers and texts
    lists_objects = False  # whether the outputs are lists, whose rows `aligned` pairs
    class_count = 0  # if the task has classes
    class_names: Sequence[str] = ()
    has_evidence = True  # False if the example's outputs may as well be another task's
    fits_only_shapes = False  # True if their values are not what a trained model gives

    @property
    def decoder(self) -> Hashable:
        """What reads the outputs. Tasks that share it give the same answers."""
        return self.name

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        """Return whether this task may be chosen without --task, if only it has evidence."""
        return False

    def output_parts(self) -> Sequence[OutputPart]:
        """Return the parts of the outputs that pack several kinds of value into one tensor."""
        return ()

    def object_cells(self, outputs: Feed) -> Feed:
        """Return a mask for each output that has a part `only_at_objects`. It may be broadcast."""
        return {}

    def aligned(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        """Return the two models' outputs so that they can be compared value by value."""
        return expected, actual

    def postprocessing(self) -> Postprocessing:
        """Describe what `predict` does, for a firmware that must do the same."""
        return self._describe().updated(
            task=self.name, class_count=self.class_count or None, class_names=self.class_names
        )

    def _describe(self) -> Postprocessing:
        return Postprocessing()

    @abstractmethod
    def predict(self, outputs: Feed) -> Any:
        """Decode one sample's outputs into a prediction."""

    def for_sample(self, prediction: Any, sample: Sample) -> Any:
        """Remove what only the sample shows not to count, such as padding."""
        return prediction

    def as_truth(self, prediction: Any) -> Any:
        """Turn the float model's prediction into ground truth, for use without labels."""
        return prediction

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, Any] | None:
        """Return each sample's ground truth by sample name, or None if there are no labels."""
        if path:
            raise QuantkitError(f"--task {self.name} uses no labels. Remove --labels.")
        return None

    def given_label(self, value: Any) -> Any:
        """Return the ground truth for a label from Python that is no class number and no text."""
        raise QuantkitError(f"--task {self.name} takes no such label. Give labels= a path.")

    @abstractmethod
    def score_sample(self, prediction: Any, truth: Any, placement: Placement | None) -> Any:
        """Compare one prediction with its ground truth, and return only what `metrics` needs."""

    def metrics(self, sample_scores: Sequence[Any], repeats: Array) -> dict[str, Array]:
        """Return each metric in points, with one value for each row of `repeats`.

        A row of `repeats` says how often each sample counts. By default, a sample's score is a dict
        of points by metric name, and the metric is their mean.
        """
        means = {}
        for name in sample_scores[0]:
            points = np.array([score[name] for score in sample_scores])
            means[name] = repeats @ points / repeats.sum(axis=1)
        return means

    def sample_value(self, score: Any) -> float:
        """Return the first metric of one sample alone. Without ground truth it has none."""
        with np.errstate(invalid="ignore"):
            first, *_ = self.metrics([score], np.ones((1, 1))).values()
        return float(first[0])

    def unit_count(self, sample_scores: Sequence[Any]) -> int | None:
        """Return how many words or the like the metric counts, if it does not count samples."""
        return None

    def shuffled(self, sample_scores: Sequence[Any]) -> list[Any]:
        """Return the scores with each answer moved to another sample, if that shows chance."""
        return []

    def by_class(self, sample_scores: Sequence[Any]) -> dict[int, ClassScore]:
        """Return the score of each class that the ground truth has."""
        return {}

    def class_name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else f"class {index}"

    def is_error(self, metric: str) -> bool:
        """Return whether a lower value of this metric is better."""
        return self.lower_is_better or metric in self.error_metrics

    def chance_value(self, metric: str) -> float:
        """Return what a model that knows nothing scores."""
        return 0

    def useless_prediction(self, prediction: Any) -> Any:
        """Return a random prediction like this one, if `chance_value` is not known in advance."""
        return None

    def show(self, prediction: Any, placement: Placement | None) -> Answer:
        """Describe a prediction for the report's list of worst samples."""
        return Answer()

    def show_label(self, label: Any, placement: Placement | None) -> Answer | None:
        """Describe a sample's ground truth likewise, if it can be shown."""
        return Answer(text=f"“{label}”") if isinstance(label, str) else None


def only_output(outputs: Feed, expected: str) -> tuple[str, Array]:
    """Return the name and value of the single output, or raise `UnsupportedOutputsError`."""
    if len(outputs) != 1:
        raise UnsupportedOutputsError(expected)
    return next(iter(outputs.items()))


def batch_size(example: Example) -> int:
    """Return the length of the first axis of the image input, or else of the first input."""
    if example.layout and "n" not in example.layout:
        return 1
    name = example.image_input.name if example.image_input else next(iter(example.inputs), "")
    return len(example.inputs[name]) if np.ndim(example.inputs.get(name, 0)) else 1


def without_copies(batch: Array, sample: Sample) -> Array:
    """Return the items of a prediction, without the copies that fill an image's batch."""
    return batch[:1] if all(part.is_image for part in sample.parts) else batch


def check_one_item(samples: Sequence[Sample], batch: int) -> None:
    """Refuse labels if a sample is a batch of different items, since it has only one label.

    An image passes, because its batch is filled with copies of it.
    """
    if batch > 1:
        arrays = (array for array in samples[0].load().values() if array.shape[:1] == (batch,))
        if any((array != array[0]).any() for array in arrays):
            raise QuantkitError(
                f"{samples[0].name}: is a batch of {batch} different items, but has one label. "
                "Give each item as an image, export the model with a batch of 1, or give no labels."
            )
