"""The cosine between the quantized and the float embedding."""

import numpy as np

from quantkit.analysis.tasks.task import Task
from quantkit.arrays import Array, Feed
from quantkit.data.images import Placement
from quantkit.difference import Difference


class Embedding(Task):
    name = "embedding"

    def answer(self, outputs: Feed) -> Array:
        """The first output, as one vector a row of the batch."""
        values = next(iter(outputs.values()))
        return np.array(values).reshape(len(values) if values.ndim > 1 else 1, -1)

    def grade(self, answer: Array, truth: Array, at: Placement | None) -> dict[str, float]:
        cosines = [Difference.between(a, b).cosine for a, b in zip(truth, answer, strict=True)]
        return {"cosine": 100 * float(np.mean(cosines))}
