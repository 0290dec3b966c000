"""One pass over the report's samples measures each output, the task metric and each sample."""

import base64
import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.analysis.channel_slices import ErrorSums
from quantkit.analysis.records.report import OutputLoss, SampleLoss, TimeSlice
from quantkit.data.sample import Sample
from quantkit.data.samples import Samples
from quantkit.quant.encoding import Encoding
from quantkit.simulate.runner import Runner
from quantkit.tasks.results import Answer, TaskLoss
from quantkit.tasks.scoring import Scoring
from quantkit.utils.arrays import Array, Feed, numeric
from quantkit.utils.difference import Difference

WORST_SAMPLES = 4
MOST_TIME_SLICES = 50

Counts = dict[str, int]  # of values, by output


@dataclass(frozen=True)
class Measured:
    """The parts of the report that come from running both models on the report's samples."""

    outputs: list[OutputLoss]
    task: TaskLoss | None
    worst_samples: list[SampleLoss]
    over_time: list[TimeSlice]


def measure_outputs(
    reference: Runner,
    quantized: Runner,
    output_encodings: Mapping[str, Encoding],
    samples: Samples,
    scoring: Scoring | None,
    digests: Sequence[str] = (),
) -> Measured:
    """Run both models on the samples. `output_encodings` covers only the quantized outputs."""

    task = scoring.task if scoring else None

    def compare(feed: Feed) -> tuple[dict[str, ErrorSums], Counts, Counts, list[Any]]:
        expected, actual = reference.run(feed), quantized.run(feed)
        return (
            {name: ErrorSums.of(a, actual[name]) for name, a in numeric(expected).items()},
            {name: encoding.clipped(expected[name]) for name, encoding in output_encodings.items()},
            {name: _non_finite(a, actual[name]) for name, a in numeric(expected).items()},
            [task.predict(outputs) for outputs in (expected, actual)] if task else [],
        )

    totals: dict[str, ErrorSums] = defaultdict(ErrorSums)
    clipped: Counter[str] = Counter()
    non_finite: Counter[str] = Counter()
    last_step = max(sample.step for sample in samples.items)
    span = 1 + last_step // MOST_TIME_SLICES
    time_slices: dict[tuple[str, int], Difference] = defaultdict(Difference)
    worst: list[tuple[float, int, Sequence[Any]]] = []
    for index, (all_sums, *counts, answers) in enumerate(samples.spread(compare, "Measuring")):
        clipped.update(counts[0])
        non_finite.update(counts[1])
        for name, sums in all_sums.items():
            totals[name] += sums
            time_slices[name, samples.items[index].step // span * span] += sums.whole
        if scoring:
            scoring.add(samples.items[index], *answers)
        sqnr = np.mean(
            [np.nan_to_num(t.whole.sqnr_db, nan=-np.inf) for t in all_sums.values()] or 0
        )
        worst = heapq.nsmallest(WORST_SAMPLES, [*worst, (float(sqnr), index, answers)])
    outputs = [
        OutputLoss(
            **dict(total.loss(name)),
            clipped_share=clipped[name] / max(total.whole.count, 1),
            non_finite_share=non_finite[name] / max(total.whole.count, 1),
            scale=output_encodings[name].scale if name in output_encodings else None,
            zero_point=output_encodings[name].zero_point if name in output_encodings else None,
        )
        for name, total in totals.items()
    ]
    shown = [_sample_loss(samples.items[i], sqnr, answers, scoring) for sqnr, i, answers in worst]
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
    return Measured(outputs, scoring.result(digests) if scoring else None, shown, over_time)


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
    )
