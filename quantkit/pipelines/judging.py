"""Score the answers of a quantized program against those of the float one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.data.inputs import load_function
from quantkit.errors import QuantkitError
from quantkit.files.paths import escaped
from quantkit.formatting import either
from quantkit.pipelines.cases import Case
from quantkit.recipe import Recipe
from quantkit.recipe.registry import PROGRAM_TASKS, resolve_entry
from quantkit.run.records.pipeline import ChangedAnswer
from quantkit.run.records.report import SampleScore
from quantkit.tasks.answers import AnswerMetric, PooledMetric, is_same
from quantkit.tasks.results import TaskLoss
from quantkit.tasks.scoring import Scoring
from quantkit.tasks.task import Task

MOST_CHANGED, LONGEST_ANSWER = 200, 2000  # that the report keeps; characters


@dataclass(frozen=True)
class Judged:
    """One quantized program's answers, and what they lose."""

    answers: Sequence[Any]
    loss: TaskLoss
    scores: list[SampleScore]


@dataclass(frozen=True)
class Judge:
    """The task, and the float program's answers to some samples."""

    task: Task
    cases: Sequence[Case]
    expected: Sequence[Any]
    digests: Sequence[str] = ()

    def judged(self, answers: Sequence[Any]) -> Judged:
        labels = {case.sample.name: case.label for case in self.cases if case.label is not None}
        if 0 < len(labels) < len(self.cases):
            raise QuantkitError("only some samples have a label. Give all or none.")
        scoring, scores = Scoring(self.task, labels or None), []
        for case, expected, actual in zip(self.cases, self.expected, answers, strict=True):
            values = scoring.add(case.sample, expected, actual)
            scores.append(SampleScore(name=case.sample.short_name, sqnr_db=None, **values))
        return Judged(answers, scoring.result(self.digests), scores)

    def changes(self, whole: Judged, alone: Mapping[str, Judged]) -> list[ChangedAnswer]:
        """Return the answers that changed, the largest loss first."""
        sign = -1 if self.task.lower_is_better else 1

        def gain(index: int) -> float:
            score = whole.scores[index]
            if score.quantized_value is None or score.float_value is None:
                return -math.inf
            return sign * (score.quantized_value - score.float_value)

        def changed(judged: Judged, index: int) -> bool:
            return not is_same(self.expected[index], judged.answers[index])

        indices = [index for index in range(len(self.cases)) if changed(whole, index)]
        return [
            ChangedAnswer(
                sample=self.cases[i].sample.short_name,
                float_answer=_text(self.expected[i]),
                quantized_answer=_text(whole.answers[i]),
                label=None if self.cases[i].label is None else _text(self.cases[i].label),
                changed_by=[name for name, judged in alone.items() if changed(judged, i)],
            )
            for i in sorted(indices, key=gain)
        ]


def named_task(recipe: Recipe) -> Task | None:
    if recipe.metric:
        return PooledMetric(load_function(recipe.metric), recipe.lower_is_better)
    if recipe.task is None:
        return None
    if callable(recipe.task) or ":" in recipe.task:
        return AnswerMetric(load_function(recipe.task), recipe.lower_is_better)
    if (name := recipe.task.strip().lower()) not in PROGRAM_TASKS:
        known = either([*PROGRAM_TASKS, "module:function"])
        raise QuantkitError(f"--task {name} cannot score a program. Give {known}, or --metric.")
    task: Task = resolve_entry(PROGRAM_TASKS[name])()
    return task


def task_for(answers: Sequence[Any]) -> Task:
    """Choose by the answers' type. Numbers with fractions would hardly ever be equal."""
    are_texts = all(isinstance(answer, str) for answer in answers)
    if not (are_texts or all(map(_is_discrete, answers))):
        raise QuantkitError(
            "the program's answers are neither texts nor whole numbers. Give --metric "
            "module:function to score them."
        )
    task: Task = resolve_entry(PROGRAM_TASKS["wer" if are_texts else "accuracy"])()
    return task


def _is_discrete(answer: Any) -> bool:
    if isinstance(answer, list | tuple):
        return all(map(_is_discrete, answer))
    return np.asarray(answer).dtype.kind in "biuU"


def _text(answer: Any) -> str:
    text = answer if isinstance(answer, str) else repr(answer)
    return escaped(text if len(text) <= LONGEST_ANSWER else f"{text[:LONGEST_ANSWER]}...")
