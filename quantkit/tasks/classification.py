"""Classification, measured by top-1 and top-5 accuracy."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.tasks.results import Answer
from quantkit.tasks.task import Example, Task, UnsupportedOutputsError, only_output
from quantkit.tasks.text_labels import read_classes
from quantkit.utils.arrays import Array, Feed

EXPECTED_OUTPUTS = "one output of [batch, classes]"


class Classification(Task):
    """Top-1 and top-5 accuracy of a model with one output of class scores."""

    name = "classification"

    def __init__(self, example: Example) -> None:
        self._output, scores = only_output(example.outputs, EXPECTED_OUTPUTS)
        axes = [size for size in scores.shape[scores.ndim > 1 :] if size > 1]
        if len(axes) != 1:
            raise UnsupportedOutputsError(EXPECTED_OUTPUTS)
        self._classes = axes[0]

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        # Without labels or a Softmax, the output may be an embedding.
        return example.has_labels or example.ends_in_softmax

    def predict(self, outputs: Feed) -> tuple[Array, Array]:
        """Return each row's five best classes and their scores. The lower index wins a tie."""
        scores = outputs[self._output].reshape(-1, self._classes)
        best = np.argsort(-scores.astype(float), axis=1, kind="stable")[:, :5]
        return best, np.take_along_axis(scores, best, axis=1)

    def as_truth(self, prediction: tuple[Array, Array]) -> Array:
        return prediction[0][:, :1]

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, int] | None:
        return read_classes(path, samples, self._classes)

    def score_sample(
        self, prediction: tuple[Array, Array], truth: Array | int, placement: Placement | None
    ) -> dict[str, float]:
        hits = (prediction[0] == truth) & np.isfinite(prediction[1])
        top5 = {"top-5": 100 * hits.any(axis=1).mean()} if self._classes > 5 else {}
        return {"top-1": 100 * hits[:, 0].mean()} | top5

    def chance_value(self, metric: str) -> float:
        return 100 * (5 if metric == "top-5" else 1) / int(self._classes)

    def show(self, prediction: tuple[Array, Array], placement: Placement | None) -> Answer:
        pairs = zip(prediction[0][0, :3], prediction[1][0], strict=False)
        return Answer(text=", ".join(f"class {index}: {score:.3g}" for index, score in pairs))
