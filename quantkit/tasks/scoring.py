"""Score both models on a task, with a paired bootstrap interval for the drop."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.recipe.registry import BUILT_IN_TASKS
from quantkit.tasks.results import Answer, ClassLoss, MetricLoss, TaskLoss, interval
from quantkit.tasks.task import Task

RESAMPLES = 400


class Scoring:
    """Collects both models' scores sample by sample, and computes the task's metrics from them."""

    def __init__(self, task: Task, labels: Mapping[str, Any] | None) -> None:
        self.task, self._labels = task, labels
        self._float_scores: list[Any] = []
        self._quantized_scores: list[Any] = []
        self._useless_scores: list[Any] = []

    def add(self, sample: Sample, float_answer: Any, quantized_answer: Any) -> dict[str, float]:
        """Score one sample. Return both models' values of the first metric on it alone."""
        task, placement = self.task, sample.placement()
        float_answer = task.for_sample(float_answer, sample)
        quantized_answer = task.for_sample(quantized_answer, sample)
        truth = self._labels[sample.name] if self._labels else task.as_truth(float_answer)
        with located(sample.name):
            self._float_scores.append(task.score_sample(float_answer, truth, placement))
            self._quantized_scores.append(task.score_sample(quantized_answer, truth, placement))
        useless = task.useless_prediction(float_answer)
        if useless is not None:
            self._useless_scores.append(self._useless_score(useless, truth, placement))
        return {
            "float_value": task.sample_value(self._float_scores[-1]),
            "quantized_value": task.sample_value(self._quantized_scores[-1]),
        }

    def true_answer(self, sample: Sample) -> Answer | None:
        if not self._labels:
            return None
        return self.task.show_label(self._labels[sample.name], sample.placement())

    def _useless_score(self, useless: Any, truth: Any, placement: Placement | None) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self.task.score_sample(useless, truth, placement)
        except QuantkitError:  # The user's own metric may reject nonsense.
            return dict.fromkeys(self._float_scores[-1], np.nan)

    def result(self, digests: Sequence[str] = ()) -> TaskLoss:
        """Compute the metrics. Both models use the same resamples, so sampling noise cancels.

        With the samples' `digests`, the resamples do not depend on the order of the list.
        """
        repeats = bootstrap_repeats(len(self._float_scores))
        if digests:
            repeats = repeats[:, np.argsort(np.argsort(digests, kind="stable"))]
        before = self.task.metrics(self._float_scores, repeats)
        after = self.task.metrics(self._quantized_scores, repeats)
        self._useless_scores += self.task.shuffled(self._float_scores)
        if self._useless_scores:
            chance = self.task.metrics(self._useless_scores, repeats)
        else:
            chance = {name: np.full(len(repeats), self.task.chance_value(name)) for name in before}
        return TaskLoss(
            name=self.task.name,
            against="labels" if self._labels else "float",
            metrics=[self._loss(name, before[name], after[name], chance[name]) for name in before],
            classes=sorted(self._classes(), key=lambda loss: -(loss.drop or 0)),
            postprocessing=self.task.postprocessing(),
            units=self.task.unit_count(self._float_scores),
        )

    def _classes(self) -> Iterator[ClassLoss]:
        after = self.task.by_class(self._quantized_scores)
        for index, before in self.task.by_class(self._float_scores).items():
            yield ClassLoss(
                index=index,
                name=self.task.class_name(index),
                count=before.size,
                float_value=before.value,
                quantized_value=after[index].value,
                drop=before.value - after[index].value,
            )

    def _loss(self, name: str, before: Array, after: Array, chance: Array) -> MetricLoss:
        """Each array holds the value on the samples, and then one for each resample."""
        lower_is_better = self.task.is_error(name)
        sign = -1 if lower_is_better else 1
        drops = sign * (before - after)
        low, high = interval(drops[1:])
        return MetricLoss(
            name=name,
            float_value=before[0],
            quantized_value=after[0],
            drop=drops[0],
            drop_low=low,
            drop_high=high,
            lower_is_better=lower_is_better,
            is_in_db=name in self.task.decibel_metrics,
            is_in_points=self.task.name in BUILT_IN_TASKS,
            chance_value=chance[0],
            beats_chance=self._beats_chance(sign * (before - chance), chance[0]),
            resampled_float=_stored(before[1:]),
            resampled_drop=_stored(drops[1:]),
        )

    def _beats_chance(self, leads: Array, chance: float) -> bool | None:
        """Return whether the float model's lead over `chance` is more than sampling noise."""
        if np.isnan(chance):
            return None
        # On a few samples the bootstrap is coarse. A known rate of guessing allows a z-test too.
        variance = np.inf if self._useless_scores else chance * (100 - chance)
        is_far = leads[0] > 2 * np.sqrt(variance / len(self._float_scores))
        least_lead, _ = interval(leads[1:])
        return bool(is_far or (least_lead or 0) > 0)


def bootstrap_repeats(count: int) -> Array:
    """Return how often each sample counts: once in the first row, then a row for each resample."""
    resamples = np.random.RandomState(0).multinomial(count, np.ones(count) / count, RESAMPLES)
    return np.vstack([np.ones(count), resamples])


def _stored(values: Array) -> list[float]:
    return [float(f"{value:.7g}") for value in values]
