"""Measure each output of the quantized model against the float model's."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from quantkit.analysis.report import Grade, OutputLoss
from quantkit.arithmetic import Encodings
from quantkit.arrays import Feed
from quantkit.data.samples import Samples
from quantkit.difference import Difference
from quantkit.runtime import Session

# The least SQNR of the worst output, in dB, for each grade.
GRADES: tuple[tuple[float, Grade, str], ...] = (
    (30, "close", "The quantized model is close to float."),
    (15, "fair", "The quantized model has lost a little; check your task's metric."),
    (5, "damaged", "The quantized model is damaged; expect it to lose accuracy."),
    (-math.inf, "ruined", "The quantized model is ruined; do not deploy it."),
)


def measure_outputs(
    reference: Session, quantized: Session, encodings: Encodings, samples: Samples
) -> list[OutputLoss]:
    rounded = encodings.only(reference.outputs).tensors

    def compare(feed: Feed) -> tuple[dict[str, Difference], dict[str, int]]:
        expected, actual = reference.run(feed), quantized.run(feed)
        arrays = {name: value for name, value in expected.items() if _is_numeric(value)}
        return (
            {name: Difference.between(value, actual[name]) for name, value in arrays.items()},
            {name: encoding.clipped(expected[name]) for name, encoding in rounded.items()},
        )

    totals: dict[str, Difference] = defaultdict(Difference)
    clipped: Counter[str] = Counter()
    for differences, counts in samples.map(compare, "Measuring"):
        clipped.update(counts)
        for name, difference in differences.items():
            totals[name] += difference
    return [
        OutputLoss(
            name=name,
            sqnr_db=finite(total.sqnr_db),
            cosine=finite(total.cosine if math.isfinite(total.noise) else None),
            worst_error=finite(total.worst),
            clipped_share=clipped[name] / max(total.count, 1),
            scale=rounded[name].scale if name in rounded else None,
            zero_point=rounded[name].zero_point if name in rounded else None,
        )
        for name, total in totals.items()
    ]


def summarize(outputs: Sequence[OutputLoss]) -> tuple[Grade, str]:
    """The grade of the worst output, and a plain sentence or two."""
    measured = {out.name: out.sqnr_db for out in outputs if out.sqnr_db is not None}
    if lost := [out.name for out in outputs if out.name not in measured]:
        cause = f"Output {lost[0]!r} changed its shape, or is no longer finite."
        return "ruined", f"The quantized model cannot be compared with float. {cause}"
    if not measured:
        return "ruined", "The model has no numeric output to measure."
    name, sqnr = min(measured.items(), key=lambda item: item[1])
    _, grade, sentence = next(row for row in GRADES if sqnr >= row[0])
    which = f"its worst output, {name!r}," if len(outputs) > 1 else repr(name)
    return grade, f"{sentence} The error in {which} is {10 ** (-sqnr / 20):.1%} of the signal."


def finite(figure: float | None) -> float | None:
    return figure if figure is not None and math.isfinite(figure) else None


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
