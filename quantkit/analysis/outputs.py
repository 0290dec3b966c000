"""One pass over the report's samples measures each output, the task metric and each sample."""

import base64
import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from typing_extensions import Self

from quantkit.analysis.channel_slices import ErrorSums
from quantkit.analysis.output_matching import OutputMatcher
from quantkit.analysis.records.report import OutputLoss, SampleLoss, SampleScore, TimeSlice
from quantkit.analysis.variation import OutputSummary, Variation
from quantkit.data.sample import Sample
from quantkit.data.samples import Samples
from quantkit.quant.encoding import Encoding
from quantkit.simulate.runner import Runner
from quantkit.tasks.results import Answer, TaskLoss
from quantkit.tasks.scoring import Scoring
from quantkit.utils.arrays import Array, Feed
from quantkit.utils.difference import Difference, mean_db

WORST_SAMPLES = 4
MOST_TIME_SLICES = 50


@dataclass(frozen=True)
class Measured:
    """The parts of the report that come from running both models on the report's samples."""

    outputs: list[OutputLoss]
    task: TaskLoss | None
    worst_samples: list[SampleLoss]
    sample_scores: list[SampleScore]
    over_time: list[TimeSlice]


def measure_outputs(
    reference: Runner,
    quantized: Runner,
    output_encodings: Mapping[str, Encoding],
    samples: Samples,
    scoring: Scoring | None,
    digests: Sequence[str],
    matcher: OutputMatcher,
) -> Measured:
    """Run both models on the samples. `output_encodings` covers only the quantized outputs."""
    task = matcher.task if scoring else None  # So `scoring` itself is not sent to the workers.

    def compare(feed: Feed) -> tuple[dict[str, _OutputResult], list[Any]]:
        expected, actual = reference.run(feed), quantized.run(feed)
        results = {
            name: _OutputResult.of(sums, expected[name], actual[name], output_encodings.get(name))
            for name, sums in matcher.sums(expected, actual).items()
        }
        return results, [task.predict(x) for x in (expected, actual)] if task else []

    totals: dict[str, _OutputTotal] = {}
    last_step = max(sample.step for sample in samples.items)
    span = 1 + last_step // MOST_TIME_SLICES
    time_slices: dict[tuple[str, int], Difference] = defaultdict(Difference)
    worst: list[tuple[float, int, Sequence[Any]]] = []
    scores = []
    for index, (results, answers) in enumerate(samples.spread(compare, "Measuring")):
        sample = samples.items[index]
        for name, result in results.items():
            totals.setdefault(name, _OutputTotal(Variation(result.summary))).add(result)
            time_slices[name, sample.step // span * span] += result.sums.whole
        values = scoring.add(sample, *answers) if scoring else {}
        sqnr = mean_db(result.sums.whole.sqnr_db for result in results.values())
        scores.append(SampleScore(name=sample.short_name, sqnr_db=sqnr, **values))
        worst = heapq.nsmallest(WORST_SAMPLES, [*worst, (sqnr, index, answers)])
    over_time = [
        TimeSlice(
            output=name,
            first_step=first,
            last_step=min(first + span - 1, last_step),
            sqnr_db=difference.sqnr_db,
        )
        for (name, first), difference in sorted(time_slices.items())
        if last_step
    ]
    are_objects = bool(matcher.task and matcher.task.lists_objects)
    return Measured(
        [total.loss(n, output_encodings.get(n), are_objects) for n, total in totals.items()],
        scoring.result(digests) if scoring else None,
        [_sample_loss(samples.items[i], sqnr, answers, scoring) for sqnr, i, answers in worst],
        scores,
        over_time,
    )


@dataclass(frozen=True)
class _OutputResult:
    """One output on one sample."""

    sums: ErrorSums
    summary: OutputSummary
    clipped: int
    non_finite: int

    @classmethod
    def of(cls, sums: ErrorSums, expected: Array, actual: Array, encoding: Encoding | None) -> Self:
        return cls(
            sums,
            OutputSummary.of(expected, actual),
            encoding.clipped(expected) if encoding else 0,
            _non_finite(expected, actual),
        )


@dataclass
class _OutputTotal:
    """One output on all samples so far."""

    variation: Variation
    sums: ErrorSums = field(default_factory=ErrorSums)
    clipped: int = 0
    non_finite: int = 0

    def add(self, result: _OutputResult) -> None:
        self.variation.add(result.summary)
        self.sums += result.sums
        self.clipped += result.clipped
        self.non_finite += result.non_finite

    def loss(self, name: str, encoding: Encoding | None, are_objects: bool) -> OutputLoss:
        """Sorted scores look alike in all samples, so their variation says nothing of objects."""
        count, are_ids = max(self.sums.whole.count, 1), self.sums.whole.of_ids
        varying_db = self.variation.varying_db(self.sums.whole.sqnr_db)
        return OutputLoss(
            **dict(self.sums.loss(name)),
            clipped_share=self.clipped / count,
            scale=encoding.scale if encoding else None,
            zero_point=encoding.zero_point if encoding else None,
            non_finite_share=self.non_finite / count,
            varying_db=None if are_ids or are_objects else varying_db,
            is_constant=self.variation.is_constant,
            never_varied=self.variation.never_varied,
            levels=None if are_ids else self.variation.levels,
        )


def _non_finite(expected: Array, actual: Array) -> int:
    """Count the values that are not finite, except for a mask that the float model has too."""
    wrong = ~np.isfinite(actual)
    if wrong.any() and expected.shape == actual.shape:
        wrong &= ~(np.isneginf(expected) & np.isneginf(actual))
    return int(wrong.sum())


def _sample_loss(
    sample: Sample, sqnr: float, answers: Sequence[Any], scoring: Scoring | None
) -> SampleLoss:
    shown = (
        [scoring.task.show(a, sample.placement()) for a in answers] if scoring else [Answer()] * 2
    )
    picture = sample.thumbnail()
    return SampleLoss(
        name=sample.short_name,
        sqnr_db=sqnr,
        thumbnail=base64.b64encode(picture).decode() if picture else None,
        float_answer=shown[0],
        quantized_answer=shown[1],
        true_answer=scoring.true_answer(sample) if scoring else None,
    )
