"""Embeddings, measured by the cosine similarity between the quantized and the float vector."""

import numpy as np

from quantkit.data.images import Placement
from quantkit.tasks.task import Example, Task
from quantkit.utils.arrays import Array, Feed
from quantkit.utils.difference import Difference


class Embedding(Task):
    name = "embedding"

    def __init__(self, example: Example) -> None:
        self._output = next(iter(example.outputs))

    def predict(self, outputs: Feed) -> Array:
        """Return the first output, as one vector for each row of the batch."""
        values = outputs[self._output]
        return np.array(values).reshape(len(values) if values.ndim > 1 else 1, -1)

    def score_sample(
        self, prediction: Array, truth: Array, placement: Placement | None
    ) -> dict[str, float]:
        cosines = [Difference.between(a, b).cosine for a, b in zip(truth, prediction, strict=True)]
        return {"cosine": 100 * float(np.mean(cosines))}
