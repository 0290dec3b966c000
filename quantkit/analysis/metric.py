"""Decide whether a task metric can show a loss at all."""

from quantkit.analysis.records.report import Report
from quantkit.errors import QuantkitError
from quantkit.tasks.results import TaskLoss

# If no sample of n shows a loss, the 95% upper bound of its rate is 3/n: the "rule of three".
UNSEEN_POINTS = 300
LOWEST_POINTS = 5  # no model that is worth shipping scores less


def task_of(report: Report) -> TaskLoss:
    if not report.task:
        raise QuantkitError("the report has no task metric to limit. Calibrate with --task.")
    return report.task


def is_significant(task: TaskLoss) -> bool:
    """Return whether the samples show a drop in the first metric: its interval is above 0."""
    return (task.metrics[0].drop_low or 0) > 0


def highest_drop(task: TaskLoss, sample_count: int) -> float:
    """Return the upper end of the drop's interval. Where no sample changed, that has no width."""
    metric = task.metrics[0]
    high = max(metric.drop_high or 0, metric.drop or 0)
    if task.is_in_points and metric.drop_low == metric.drop_high:
        return high + UNSEEN_POINTS * metric.point / sample_count
    return high


def sample_worth(report: Report) -> float:
    """Return by how much one sample can change the first metric, or 0 if that has no bound."""
    task, count = task_of(report), report.samples.different
    if task.is_in_points:
        return 0 if task.metrics[0].is_in_db else 100 / count
    # The user's own metric has a known scale only if each sample is either right or wrong.
    scores = report.sample_scores
    values = {value for each in scores for value in (each.float_value, each.quantized_value)}
    return next((right / count for right in (1, 100) if right in values <= {0, right}), 0)


def metric_fault(task: TaskLoss) -> str | None:
    """Return the reason why a ruined model would show no drop in the task's first metric."""
    metric = task.metrics[0]
    value, chance = metric.float_value, metric.chance_value
    if value is None or metric.drop is None:
        return "not a number"
    if task.is_in_points:
        if value >= LOWEST_POINTS and metric.beats_chance is not False:
            return None
        guess = f", and guessing scores {chance:.1f}" if chance else ""
        return (
            f"unknown, because the float model itself scores only {value:.1f}{guess} "
            "(check the labels and the preprocessing, or give more samples)"
        )
    direction = "remove --lower-is-better" if metric.lower_is_better else "give --lower-is-better"
    if metric.beats_chance is False:
        return (
            f"unknown, because the float model scores {value:.3g} and random outputs score "
            f"{'infinity' if chance is None else format(chance, '.3g')} "
            f"(check the metric and the labels, or {direction})"
        )
    if metric.beats_chance is None and task.against == "float" and metric.drop < 0:
        return f"unknown, because the metric gets better as the outputs change ({direction})"
    return None
