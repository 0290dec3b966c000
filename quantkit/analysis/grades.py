"""The one-line verdict of a report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.analysis.records.report import Grade, OutputLoss
from quantkit.tasks.results import TaskLoss


@dataclass(frozen=True)
class Bounds:
    """The worst figures that a grade allows."""

    sqnr_db: float
    drop: float  # in points, against labels
    relative_drop: float  # the same, as a fraction of the float model's score
    # In points, against the float model's predictions. Most changed answers are as good as before.
    disagreement: float
    sentence: str


GRADES: dict[Grade, Bounds] = {
    "close": Bounds(25, 1, 0.03, 3, "The quantized model is close to float."),
    "fair": Bounds(12, 3, 0.07, 30, "The quantized model has lost a little accuracy."),
    "damaged": Bounds(
        3, 20, 0.4, 70, "The quantized model is damaged; expect it to lose accuracy."
    ),
    "ruined": Bounds(
        -math.inf, math.inf, math.inf, math.inf, "The quantized model is ruined; do not deploy it."
    ),
}
# With fewer samples, a drop of 3 points may show in none of them.
FEWEST_CONVINCING_SAMPLES = 100


def summarize(
    outputs: Sequence[OutputLoss], task: TaskLoss | None, sample_count: int
) -> tuple[Grade, str]:
    """Return the report's grade, and the sentences that explain it."""
    if not outputs:
        return "ruined", "The model has no numeric output to measure."
    for output in (output for output in outputs if not output.is_valid):
        return "ruined", f"The quantized model cannot be compared with float. {invalidity(output)}."
    worst = min(outputs, key=_rank)
    drop = (task.metrics[0].drop or 0) if task and is_significant(task) else 0
    grade = next(
        name
        for name, bounds in GRADES.items()
        if _is_within(bounds, worst) and (not task or _allows(bounds, task, drop))
    )
    if grade != "close" and task and _labels_show_little_loss(task, sample_count):
        grade = "fair"  # The error lies where the task ignores it, as in cells without an object.
    sentences = [GRADES[grade].sentence, _error_sentence(worst, len(outputs))]
    if task and task.against == "labels":
        sentences += _drop_sentences(task, GRADES[grade])
    return grade, " ".join(sentences)


def is_significant(task: TaskLoss) -> bool:
    """Return whether the samples show a drop in the first metric: its interval is above 0."""
    return (task.metrics[0].drop_low or 0) > 0


def is_notable(task: TaskLoss | None) -> bool:
    """Return whether the drop is significant, and too large for the best grade."""
    if not (task and is_significant(task)):
        return False
    return not _allows(GRADES["close"], task, task.metrics[0].drop or 0)


def is_healthy(grade: Grade, task: TaskLoss | None) -> bool:
    """Return whether nothing shows that the model loses accuracy on its task."""
    has_lost = is_notable(task) and bool(task and task.against == "labels")
    return grade in ("close", "fair") and not has_lost


def invalidity(output: OutputLoss) -> str:
    """Say why an output has no valid figures."""
    if output.non_finite_share:
        share = f"{output.non_finite_share:.2%}"
        return f"Output {output.name!r} is NaN or infinite in {share} of its values"
    return f"Output {output.name!r} changed its shape, or is no longer finite"


def _labels_show_little_loss(task: TaskLoss, sample_count: int) -> bool:
    """Return whether even the upper end of the drop's interval is within the grade "fair"."""
    metric = task.metrics[0]
    if task.against != "labels" or not metric.beats_chance or metric.drop_high is None:
        return False
    is_within = _allows(GRADES["fair"], task, metric.drop_high)
    return is_within and sample_count >= FEWEST_CONVINCING_SAMPLES


def _rank(output: OutputLoss) -> tuple[int, float]:
    """The output that decides the grade sorts first."""
    return sum(_is_within(bounds, output) for bounds in GRADES.values()), output.judged_db


def _is_within(bounds: Bounds, output: OutputLoss) -> bool:
    if output.equal_share is not None:
        return 100 * (1 - output.equal_share) <= bounds.disagreement + 1e-9
    return output.judged_db >= bounds.sqnr_db


def _allows(bounds: Bounds, task: TaskLoss, drop: float) -> bool:
    metric = task.metrics[0]
    score = abs(metric.float_value or 0)
    if not task.is_in_points:  # Only its distance from chance gives such a metric a scale.
        score = abs((metric.float_value or 0) - (metric.chance_value or 0))
    fraction = drop / score if score else 0
    if task.against == "float":
        return 100 * fraction <= bounds.disagreement
    return fraction <= bounds.relative_drop and (
        drop <= bounds.drop * metric.point or not task.is_in_points
    )


def _error_sentence(output: OutputLoss, count: int) -> str:
    is_by_variation = output.judged_db < output.worst_db
    place = repr(output.name) if is_by_variation else output.worst_place
    location = f"its worst output, {place}," if count > 1 else place
    if output.equal_share is not None:
        return f"The ids in {location} are {output.equal_share:.1%} equal to the float model's."
    signal = "what differs between samples" if is_by_variation else "the signal"
    return f"The error in {location} is {10 ** (-output.judged_db / 20):.1%} of {signal}."


def _drop_sentences(task: TaskLoss, bounds: Bounds) -> list[str]:
    metric = task.metrics[0]
    if is_significant(task):
        unit = f" {metric.unit}" * task.is_in_points
        return [
            f"Its {metric.name} drops by {metric.drop:.3g}{unit}, from {metric.float_value:.3g}."
        ]
    if metric.drop_high is None or _allows(bounds, task, metric.drop_high):
        return []
    return [
        f"There are not enough samples to tell whether its {metric.name} drops: the drop may be "
        f"as large as {metric.drop_high:.3g}."
    ]
