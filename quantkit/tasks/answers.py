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


class _Scored(NamedTuple):
    answer: Any
    truth: Any
    value: dict[str, float]


class AnswerMetric(OwnMetric):
    """The user's `function(answer, label)` for a program. Chance is another sample's answer."""

    def useless_prediction(self, prediction: Feed) -> None:
        return None

    def chance_value(self, metric: str) -> float:
        return np.nan

    def score_sample(self, prediction: Any, truth: Any, placement: Placement | None) -> Any:
        return _Scored(prediction, truth, super().score_sample(prediction, truth, placement))

    def metrics(self, sample_scores: Sequence[_Scored], repeats: Array) -> dict[str, Array]:
        return super().metrics([each.value for each in sample_scores], repeats)

    def shuffled(self, sample_scores: Sequence[Any]) -> list[Any]:
        try:
            return [self.score_sample(*pair, None) for pair in _mismatched(sample_scores)]
        except QuantkitError:  # The function may need an answer of its label's size.
            return []


class Accuracy(AnswerMetric):
    """The share of answers that equal their labels. A label from a file is compared as a text."""

    def __init__(self) -> None:
        def accuracy(answer: Any, truth: Any) -> float:
            return 100.0 * is_same(str(answer) if isinstance(truth, str) else answer, truth)

        super().__init__(accuracy, lower_is_better=False)
        self.name = self.metric


class PooledMetric(AnswerMetric):
    """The user's `function(answers, labels)`, for metrics that are no mean, such as F1 or AUC."""

    def shuffled(self, sample_scores: Sequence[Any]) -> list[Any]:
        pairs = _mismatched(sample_scores)
        return [] if np.isnan(self._tried(pairs)) else pairs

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
                "and return a number. For samples without labels, `labels` are float's answers."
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


def _mismatched(scores: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Pair each truth with another sample's answer. A score starts with its answer and truth."""
    order = np.random.RandomState(0).permutation(len(scores)).tolist()
    moved = dict(zip(order, [*order[1:], order[0]], strict=True))
    return [(scores[moved[index]][0], score[1]) for index, score in enumerate(scores)]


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
