"""Top-1 and top-5."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.tasks.results import Answer
from quantkit.tasks.task import Example, MisfitError, Task, only_output
from quantkit.tasks.text_labels import read_classes
from quantkit.utils.arrays import Array, Feed

NEEDS = "one output of [batch, classes]"


class Classification(Task):
    name = "classification"

    def __init__(self, example: Example) -> None:
        self._output, scores = only_output(example.outputs, NEEDS)
        axes = [size for size in scores.shape[scores.ndim > 1 :] if size > 1]
        if len(axes) != 1:
            raise MisfitError(NEEDS)
        self._classes = axes[0]

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        return example.has_labels or example.ends_in_softmax  # Or else it may be an embedding.

    def answer(self, outputs: Feed) -> tuple[Array, Array]:
        """The five best classes of each row, and their scores. A tie goes to the first."""
        scores = outputs[self._output].reshape(-1, self._classes)
        best = np.argsort(-scores.astype(float), axis=1, kind="stable")[:, :5]
        return best, np.take_along_axis(scores, best, axis=1)

    def as_truth(self, answer: tuple[Array, Array]) -> Array:
        return answer[0][:, :1]

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, int] | None:
        return read_classes(path, samples, self._classes)

    def grade(
        self, answer: tuple[Array, Array], truth: Array | int, at: Placement | None
    ) -> dict[str, float]:
        hits = (answer[0] == truth) & np.isfinite(answer[1])
        top5 = {"top-5": 100 * hits.any(axis=1).mean()} if self._classes > 5 else {}
        return {"top-1": 100 * hits[:, 0].mean()} | top5

    def show(self, answer: tuple[Array, Array], at: Placement | None) -> Answer:
        pairs = zip(answer[0][0, :3], answer[1][0], strict=False)
        return Answer(text=", ".join(f"class {index}: {score:.3g}" for index, score in pairs))
