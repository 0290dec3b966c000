"""The user's own metric: `function(outputs, truth)` returns the score of one sample."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.task import Task
from quantkit.tasks.text_labels import read_texts
from quantkit.utils.arrays import Feed


class Custom(Task):
    """A task whose metric is the mean of the user's function over the samples."""

    def __init__(self, function: Callable[[Feed, Any], float]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", "custom")

    def predict(self, outputs: Feed) -> Feed:
        return outputs

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, str] | None:
        return read_texts(path, samples)

    def score_sample(
        self, prediction: Feed, truth: Any, placement: Placement | None
    ) -> dict[str, float]:
        try:
            return {self.name: float(self._function(prediction, truth))}
        except Exception as error:  # The user's function may raise anything.
            raise QuantkitError(
                f"--task raised {type(error).__name__}: {error}. "
                "It must take (outputs, truth) and return a number."
            ) from error
