"""How large a loss is: the grades, with their bounds, and whether a metric can show a loss.

A task metric is better evidence than the SQNR, and labels are the best.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.run.records.report import Grade, OutputLoss, Report
from quantkit.tasks.results import TaskLoss


@dataclass(frozen=True)
class Bounds:
    """The worst figures that a grade allows."""

    sqnr_db: float
    drop: float  # in points, against labels
    relative_drop: float  # the same, as a fraction of the float model's score
    # In points, against the float model's predictions. Most changed answers are as good as before.
    disagreement: float


GRADES: dict[Grade, Bounds] = {
    "close": Bounds(25, 1, 0.03, 3),
    "fair": Bounds(12, 3, 0.07, 30),
    "damaged": Bounds(3, 20, 0.4, 70),
    "ruined": Bounds(-math.inf, math.inf, math.inf, math.inf),
}
FEW_CHANGED_ANSWERS = 15  # in percent of the float model's score
# A ruined model gets this many answers right by luck in under 2% of the runs.
FEWEST_SAMPLES_TO_OUTWEIGH = 8
# With fewer samples, one of them is worth more than the point that a small drop may be.
FEWEST_CONVINCING_SAMPLES = 100
# If no sample of n shows a loss, the 95% upper bound of its rate is 3/n: the "rule of three".
UNSEEN_POINTS = 300
LOWEST_POINTS = 5  # no model that is worth shipping scores less


def grade_of(outputs: Sequence[OutputLoss], task: TaskLoss | None, sample_count: int) -> Grade:
    """Return the grade of the SQNR or of the task metric, whichever is worse.

    But a model whose metric held is "fair" at worst, however much its logits moved.
    """
    if not outputs or not all(output.is_valid for output in outputs):
        return "ruined"
    by_sqnr = grade_of_output(worst_output(outputs))
    if task is None:
        return by_sqnr
    by_metric = grade_of_metric(task)
    if is_significant(task):
        beyond_chance = by_metric
    elif task.against == "labels" or task.program:  # No SQNR shows how a program's errors add up.
        beyond_chance = "close" if by_metric == "close" else "fair"
    else:
        beyond_chance = "close"
    if _metric_held(outputs, task, sample_count) or _judges_alone(task, sample_count):
        by_sqnr = min(by_sqnr, "fair", key=_badness)
    return max(by_sqnr, beyond_chance, key=_badness)


def _judges_alone(task: TaskLoss, sample_count: int) -> bool:
    """A program's answers are all that its user sees, whatever the tensors between its models."""
    has_evidence = sample_count >= FEWEST_SAMPLES_TO_OUTWEIGH and not metric_fault(task)
    return bool(task.program) and has_evidence


def _metric_held(outputs: Sequence[OutputLoss], task: TaskLoss, sample_count: int) -> bool:
    """Return whether the metric could have shown a large loss, and did not.

    Of several outputs, only a detector's metric is known to read them all.
    """
    if sample_count < FEWEST_SAMPLES_TO_OUTWEIGH or metric_fault(task) or task.is_similarity:
        return False
    reads_all_outputs = len(outputs) == 1 or task.is_detection
    if not task.program and (not reads_all_outputs or any(each.is_constant for each in outputs)):
        return False
    if task.against == "labels" and is_significant(task):
        return grade_of_metric(task) in ("close", "fair")
    return drop_in_percent(task) <= FEW_CHANGED_ANSWERS


def labels_show_small_loss(
    outputs: Sequence[OutputLoss], task: TaskLoss | None, sample_count: int
) -> bool:
    """Return whether even the upper end of the drop's interval is within the grade "close"."""
    if not (task and task.against == "labels"):
        return False
    metric = task.metrics[0]
    if metric.drop_high is None or not _metric_held(outputs, task, sample_count):
        return False
    has_enough = metric.is_in_db or (task.units or sample_count) >= FEWEST_CONVINCING_SAMPLES
    return has_enough and grade_of_drop(task, highest_drop(task, sample_count)) == "close"


def loses_little(report: Report) -> bool:
    """Return whether the measured loss, taken alone, is small enough to ship."""
    outputs, task, count = report.outputs, report.task, report.samples.distinct
    if not all(output.is_valid for output in report.worse_outputs()):
        return False
    return grade_of(outputs, task, count) == "close" or labels_show_small_loss(outputs, task, count)


def is_notable(task: TaskLoss | None) -> bool:
    """Return whether the drop is significant, and too large for the best grade."""
    return task is not None and is_significant(task) and grade_of_metric(task) != "close"


def is_healthy(grade: Grade, task: TaskLoss | None) -> bool:
    """Return whether nothing shows that the model loses accuracy on its task."""
    has_lost = task is not None and task.against == "labels" and is_notable(task)
    return grade in ("close", "fair") and not has_lost


def worst_output(outputs: Sequence[OutputLoss]) -> OutputLoss:
    """Return the output with the worst grade, and among those the one with the lowest SQNR."""
    return min(outputs, key=lambda out: (-_badness(grade_of_output(out)), out.judged_db))


def grade_of_output(output: OutputLoss) -> Grade:
    if output.equal_share is None:
        return grade_of_sqnr(output.judged_db)
    changed = 100 * (1 - output.equal_share)
    return next(name for name, bounds in GRADES.items() if changed <= bounds.disagreement + 1e-9)


def grade_of_sqnr(sqnr_db: float) -> Grade:
    return next(name for name, bounds in GRADES.items() if sqnr_db >= bounds.sqnr_db)


def grade_of_metric(task: TaskLoss) -> Grade:
    return grade_of_drop(task, task.metrics[0].drop or 0)


def grade_of_drop(task: TaskLoss, drop: float) -> Grade:
    """Return the grade of this drop in the task's first metric."""
    return next(name for name, bounds in GRADES.items() if _allows(bounds, task, drop - 1e-9))


def drop_in_percent(task: TaskLoss) -> float:
    """Return the first metric's drop, in percent of the float model's score."""
    return 100 * _relative_drop(task, task.metrics[0].drop or 0)


def _relative_drop(task: TaskLoss, drop: float) -> float:
    """Return the drop as a fraction of the float model's score."""
    metric = task.metrics[0]
    score = abs(task.score(metric.float_value or 0))
    if not task.is_in_points:  # Only its distance from chance gives such a metric a scale.
        score = abs((metric.float_value or 0) - (metric.chance_value or 0))
    return drop / score if score else 0


def invalidity(output: OutputLoss) -> str:
    """Say why an output has no valid figures."""
    if output.non_finite_share:
        share = f"{output.non_finite_share:.2%}"
        return f"Output {output.name!r} is NaN or infinite in {share} of its values"
    return f"Output {output.name!r} changed its shape, or is no longer finite"


def _allows(bounds: Bounds, task: TaskLoss, drop: float) -> bool:
    fraction = _relative_drop(task, drop)
    if task.against == "float":
        return 100 * fraction <= bounds.disagreement
    is_few_points = drop <= bounds.drop * task.metrics[0].point or not task.is_in_points
    return fraction <= bounds.relative_drop and is_few_points


def _badness(grade: Grade) -> int:
    return list(GRADES).index(grade)


def is_significant(task: TaskLoss) -> bool:
    """Return whether the samples show a drop in the first metric: its interval is above 0."""
    return (task.metrics[0].drop_low or 0) > 0


def highest_drop(task: TaskLoss, sample_count: int) -> float:
    """Return the upper end of the drop's interval. Where no sample changed, that has no width."""
    metric = task.metrics[0]
    high = max(metric.drop_high or 0, metric.drop or 0)
    if task.is_in_points and metric.drop_low == metric.drop_high:
        return high + UNSEEN_POINTS * metric.point / (task.units or sample_count)
    return high


def metric_fault(task: TaskLoss) -> str | None:
    """Return the reason why a ruined model would show no drop in the task's first metric."""
    metric = task.metrics[0]
    value, chance = metric.float_value, metric.chance_value
    if value is None or metric.drop is None:
        return "not a number"
    if task.is_in_points:
        if task.score(value) >= LOWEST_POINTS and metric.beats_chance is not False:
            return None
        only = "" if metric.lower_is_better else "only "
        guess = f", and guessing scores {chance:.1f}" if chance else ""
        return (
            f"unknown, because the float model itself scores {only}{value:.1f}{guess} "
            "(check the labels and the preprocessing, or give more samples)"
        )
    direction = "remove --lower-is-better" if metric.lower_is_better else "give --lower-is-better"
    if metric.beats_chance is False:
        by_chance = "infinity" if chance is None else f"{chance:.3g}"
        return (
            f"unknown, because the float model scores {value:.3g} and random outputs score "
            f"{by_chance} (check the metric and the labels, or {direction})"
        )
    if metric.beats_chance is None and task.against == "float" and metric.drop < 0:
        return f"unknown, because the metric gets better as the outputs change ({direction})"
    if task.program and metric.drop > 0 and not _relative_drop(task, metric.drop):
        return "hard to weigh, because the float model scores 0, and chance is unknown"
    return None
