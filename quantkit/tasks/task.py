"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.results import Answer
from quantkit.utils.arrays import Array, Feed


class MisfitError(Exception):
    """Raised by a task's constructor, with the outputs that it needs."""


@dataclass(frozen=True)
class Example:
    """One sample's float outputs, and what else a task needs to fit itself to the model."""

    outputs: Feed
    layout: str = ""  # of the first image input, such as nchw
    image_size: tuple[int, int] | None = None  # its width and height
    anchors: Sequence[float] = ()
    has_labels: bool = False
    ends_in_softmax: bool = False


class Task(ABC):
    """A way to score a model. The constructor takes an `Example`, or raises `MisfitError`."""

    name: str

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        """Whether to choose this task without --task, if it is the only one that fits."""
        return False

    @abstractmethod
    def answer(self, outputs: Feed) -> Any:
        """What the model says of one sample."""

    def as_truth(self, answer: Any) -> Any:
        """The float model's answer, standing in for a label."""
        return answer

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, Any] | None:
        """The truth for each sample, by its name; None if there is none."""
        if path:
            raise QuantkitError(f"--task {self.name} compares with float alone. Drop --labels.")
        return None

    @abstractmethod
    def grade(self, answer: Any, truth: Any, at: Placement | None) -> Any:
        """The little that `metrics` needs of one sample."""

    def metrics(self, grades: Sequence[Any], repeats: Array) -> dict[str, Array]:
        """Each metric in points, for each row of `repeats`, which says how often a sample counts.

        Unless a task says otherwise, a grade is a table of points, and they are averaged.
        """
        points = {name: np.array([grade[name] for grade in grades]) for name in grades[0]}
        return {name: repeats @ values / repeats.sum(axis=1) for name, values in points.items()}

    def show(self, answer: Any, at: Placement | None) -> Answer:
        return Answer()


def only_output(outputs: Feed, needs: str) -> tuple[str, Array]:
    if len(outputs) != 1:
        raise MisfitError(needs)
    return next(iter(outputs.items()))
