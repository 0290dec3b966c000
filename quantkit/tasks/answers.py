"""Metrics of whole answers: a program's texts or labels, and the user's metric of all at once."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.data.array_files import as_array, is_tensor
from quantkit.data.images import Placement
from quantkit.errors import QuantkitError
from quantkit.tasks.own_metric import OwnMetric
from quantkit.tasks.task import Task
from quantkit.tasks.text_recognition import edit_distance


class _Errors(NamedTuple):
    edits: int
    length: int  # of the true text


class WordErrors(Task):
    """The edits that turn all answers into their labels, in percent of the labels' words."""

    name, metric, lower_is_better = "wer", "WER", True

    def predict(self, outputs: Feed) -> Any:
        return outputs

    def units(self, text: str) -> Sequence[str]:
        return text.split()

    def score_sample(self, prediction: Any, truth: Any, placement: Placement | None) -> _Errors:
        for what, value in (("the answer", prediction), ("its label", truth)):
            if not isinstance(value, str):
                raise QuantkitError(
                    f"{what} is a {type(value).__name__}, but --task {self.name} needs a text. "
                    "Give one, or give --metric."
                )
        ids: dict[str, int] = {}
        found, wanted = (
            [ids.setdefault(unit, len(ids)) for unit in self.units(text)]
            for text in (prediction, truth)
        )
        return _Errors(edit_distance(found, wanted), len(wanted))

    def metrics(self, sample_scores: Sequence[_Errors], repeats: Array) -> dict[str, Array]:
        edits, lengths = (repeats @ np.array(sample_scores)).T
        return {self.metric: 100 * edits / np.where(lengths > 0, lengths, np.nan)}

    def unit_count(self, sample_scores: Sequence[_Errors]) -> int:
        return sum(each.length for each in sample_scores)

    def chance_value(self, metric: str) -> float:
        return 100


class CharacterErrors(WordErrors):
    """The same for characters. White space counts as one blank."""

    name, metric = "cer", "CER"

    def units(self, text: str) -> Sequence[str]:
        return " ".join(text.split())


class Accuracy(Task):
    """The share of answers that equal their labels. A label from a file is compared as a text."""

    name = "accuracy"

    def predict(self, outputs: Feed) -> Any:
        return outputs

    def score_sample(
        self, prediction: Any, truth: Any, placement: Placement | None
    ) -> dict[str, float]:
        is_right = is_same(str(prediction) if isinstance(truth, str) else prediction, truth)
        return {self.name: 100.0 * is_right}


class PooledMetric(OwnMetric):
    """The user's `function(answers, labels)`, for metrics that are no mean, such as F1 or AUC."""

    def useless_prediction(self, prediction: Feed) -> None:
        return None

    def shuffled(self, sample_scores: Sequence[Any]) -> list[Any]:
        order = np.random.RandomState(0).permutation(len(sample_scores)).tolist()
        moved = dict(zip(order, [*order[1:], order[0]], strict=True))
        return [(sample_scores[moved[i]][0], truth) for i, (_, truth) in enumerate(sample_scores)]

    def score_sample(self, prediction: Any, truth: Any, placement: Placement | None) -> Any:
        return prediction, truth

    def sample_value(self, score: Any) -> float:
        return self._tried([score])

    def metrics(self, sample_scores: Sequence[Any], repeats: Array) -> dict[str, Array]:
        """A resample may lack a class, so only a failure on the samples themselves is an error."""
        rows = (
            [
                pair
                for pair, count in zip(sample_scores, row, strict=True)
                for _ in range(int(count))
            ]
            for row in repeats
        )
        try:
            whole = self._value(next(rows))
        except Exception as error:  # The user's function may raise anything.
            raise QuantkitError(
                f"--metric raised {type(error).__name__}: {error}. It must take (answers, labels) "
                "and return a number."
            ) from error
        return {self.metric: np.array([whole, *map(self._tried, rows)])}

    def _value(self, pairs: Sequence[Any]) -> float:
        answers, labels = map(list, zip(*pairs, strict=True))
        return float(self.function(answers, labels))

    def _tried(self, pairs: Sequence[Any]) -> float:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._value(pairs)
        except Exception:
            return np.nan


def is_same(first: Any, second: Any) -> bool:
    """Compare two answers, which may hold arrays at any depth."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, str) or isinstance(second, str):
        return isinstance(first, str) and isinstance(second, str) and first == second
    first, second = (as_array(each) if is_tensor(each) else each for each in (first, second))
    if type(first) is type(second) and getattr(first, "__dict__", None):
        return first is second or is_same(vars(first), vars(second))  # It may have no `==`.
    try:
        a, b = np.asarray(first), np.asarray(second)
        return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f"))
    except (ValueError, TypeError, RuntimeError):  # They cannot be compared value by value.
        return repr(first) == repr(second)
