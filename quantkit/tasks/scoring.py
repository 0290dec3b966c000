"""Score both models on a task, with a paired bootstrap interval for the drop."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantkit.data.sample import Sample
from quantkit.errors import located
from quantkit.tasks.results import MetricLoss, TaskLoss
from quantkit.tasks.task import Task

RESAMPLES = 400


class Scoring:
    """Collects both models' scores sample by sample, and computes the task's metrics from them."""

    def __init__(self, task: Task, labels: Mapping[str, Any] | None) -> None:
        self.task, self._labels = task, labels
        self._sample_scores: tuple[list[Any], list[Any]] = ([], [])

    def add(self, sample: Sample, float_answer: Any, quantized_answer: Any) -> None:
        task, placement = self.task, sample.placement()
        truth = self._labels[sample.name] if self._labels else task.as_truth(float_answer)
        with located(sample.name):
            for sample_scores, prediction in zip(
                self._sample_scores, (float_answer, quantized_answer), strict=True
            ):
                sample_scores.append(task.score_sample(prediction, truth, placement))

    def result(self) -> TaskLoss:
        """Compute the metrics. Both models use the same resamples, so sampling noise cancels."""
        count = len(self._sample_scores[0])
        resamples = np.random.RandomState(0).multinomial(count, np.ones(count) / count, RESAMPLES)
        repeats = np.vstack([np.ones(count), resamples])
        before, after = (
            self.task.metrics(sample_scores, repeats) for sample_scores in self._sample_scores
        )
        metrics = []
        for name in before:
            drops = before[name] - after[name]
            defined = drops[1:][np.isfinite(drops[1:])]
            low, high = np.percentile(defined, [2.5, 97.5]) if defined.size else (None, None)
            values = {"float_value": before[name][0], "quantized_value": after[name][0]}
            metrics.append(
                MetricLoss(name=name, **values, drop=drops[0], drop_low=low, drop_high=high)
            )
        return TaskLoss(
            name=self.task.name, against="labels" if self._labels else "float", metrics=metrics
        )
