"""The user's own metric of one sample, as a task."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed, numeric
from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.recipe.registry import BUILT_IN_TASKS
from quantkit.tasks.labels import read_texts
from quantkit.tasks.task import Task

POOLED_PER_SAMPLE, LARGEST_POOL = 16, 2**14  # values of one output, from which chance is drawn


class OwnMetric(Task):
    """The user's own metric: the mean of `function(outputs, truth)` over the samples."""

    takes_any_label = True

    def __init__(self, function: Callable[[Any, Any], float], lower_is_better: bool) -> None:
        self.function, self.lower_is_better = function, lower_is_better
        self._random = np.random.RandomState(0)
        self._pools: dict[str, Array] = {}
        self.metric = getattr(function, "__name__", "custom")
        # A report knows the built-in tasks by their names, so a function must not take one.
        self.name = f"{self.metric}()" if self.metric in BUILT_IN_TASKS else self.metric

    def __getstate__(self) -> dict[str, Any]:
        """Workers only predict, so the user's function stays in the user's process."""
        return {**vars(self), "function": None}

    def predict(self, outputs: Feed) -> Feed:
        return outputs

    def useless_prediction(self, prediction: Feed) -> Feed | None:
        """Draw each value at random from those that its output has had so far.

        The function thus gets values of the type and range that it expects.
        """
        drawn = {}
        for name, array in numeric(prediction).items():
            if array.size:
                new = self._random.choice(array.ravel(), POOLED_PER_SAMPLE)
                pool = np.concatenate([new, self._pools.get(name, new[:0])])[:LARGEST_POOL]
                drawn[name], self._pools[name] = self._random.choice(pool, array.shape), pool
        return prediction | drawn

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, str] | None:
        return read_texts(path, samples)

    def given_label(self, value: Any) -> Any:
        return value

    def score_sample(
        self, prediction: Feed, truth: Any, placement: Placement | None
    ) -> dict[str, float]:
        try:
            return {self.metric: float(self.function(prediction, truth))}
        except Exception as error:  # The user's function may raise anything.
            raise QuantkitError(
                f"--task raised {type(error).__name__}: {error}. "
                "It must take (outputs, truth) and return a number."
            ) from error
