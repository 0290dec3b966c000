"""One pass over the report's samples: the loss of each output, of the task, and of each sample."""

import base64
import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.analysis.report import Answer, OutputLoss, SampleLoss, TaskLoss
from quantkit.analysis.runs import Tally
from quantkit.analysis.tasks.scoring import Scoring
from quantkit.arithmetic import Encoding
from quantkit.arrays import Feed, numeric
from quantkit.data.sample import Sample
from quantkit.data.samples import Samples
from quantkit.runtime import Session

WORST_SAMPLES = 4


@dataclass(frozen=True)
class Measured:
    outputs: list[OutputLoss]
    task: TaskLoss | None
    worst_samples: list[SampleLoss]


def measure_outputs(
    reference: Session,
    quantized: Session,
    rounded: Mapping[str, Encoding],
    samples: Samples,
    scoring: Scoring | None,
) -> Measured:
    """`rounded` has the encodings of the outputs that have one."""

    def compare(feed: Feed) -> tuple[dict[str, Tally], dict[str, int], list[Any]]:
        expected, actual = reference.run(feed), quantized.run(feed)
        return (
            {name: Tally.of(a, actual[name]) for name, a in numeric(expected).items()},
            {name: encoding.clipped(expected[name]) for name, encoding in rounded.items()},
            [scoring.task.answer(outputs) for outputs in (expected, actual)] if scoring else [],
        )

    totals: dict[str, Tally] = defaultdict(Tally)
    clipped: Counter[str] = Counter()
    worst: list[tuple[float, int, Sequence[Any]]] = []
    for index, (tallies, counts, answers) in enumerate(samples.map(compare, "Measuring")):
        clipped.update(counts)
        for name, tally in tallies.items():
            totals[name] += tally
        if scoring:
            scoring.add(samples.items[index], *answers)
        sqnr = np.mean([np.nan_to_num(t.whole.sqnr_db, nan=-np.inf) for t in tallies.values()] or 0)
        worst = heapq.nsmallest(WORST_SAMPLES, [*worst, (float(sqnr), index, answers)])
    outputs = [
        OutputLoss(
            **dict(total.loss(name)),
            clipped_share=clipped[name] / max(total.whole.count, 1),
            scale=rounded[name].scale if name in rounded else None,
            zero_point=rounded[name].zero_point if name in rounded else None,
        )
        for name, total in totals.items()
    ]
    shown = [_sample_loss(samples.items[i], sqnr, answers, scoring) for sqnr, i, answers in worst]
    return Measured(outputs, scoring.result() if scoring else None, shown)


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
