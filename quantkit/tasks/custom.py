"""The user's own metric: `function(outputs, truth)` returns the score of one sample."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.task import Task
from quantkit.tasks.text_labels import read_texts
from quantkit.utils.arrays import Array, Feed, numeric

POOLED_PER_SAMPLE, LARGEST_POOL = 16, 2**14  # values of one output


class Custom(Task):
    """A task whose metric is the mean of the user's function over the samples."""

    def __init__(self, function: Callable[[Feed, Any], float], lower_is_better: bool) -> None:
        self._function, self.lower_is_better = function, lower_is_better
        self._random = np.random.RandomState(0)
        self._pools: dict[str, Array] = {}
        self.name = getattr(function, "__name__", "custom")

    def predict(self, outputs: Feed) -> Feed:
        return outputs

    def useless_prediction(self, prediction: Feed) -> Feed:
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
