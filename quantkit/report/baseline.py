"""Check that a report is no worse than an earlier one, the baseline.

Reports on the same samples use the same bootstrap resamples. Their task metrics are compared
resample by resample, so that the sampling noise cancels.
"""

import math
from collections.abc import Iterator

import numpy as np

from quantkit.arrays import Array
from quantkit.engine.losses import with_limits
from quantkit.errors import QuantkitError
from quantkit.files.structured import or_lowest
from quantkit.report.gate import sqnr_check, task_of
from quantkit.report.grades import metric_fault
from quantkit.run.records.common import Check
from quantkit.run.records.report import OutputLoss, Report, SampleCounts
from quantkit.tasks.results import MetricLoss, TaskLoss, interval

# Two equally good runs differ by about this much, because quantization noise is random.
SLACK_DB = 0.5
# A smooth metric shows even that difference as significant. So a loss is accepted up to this
# fraction of the baseline's drop, but not beyond these points.
SLACK_FRACTION, SLACK_POINTS = 0.12, 0.5
# A run that is this much worse fails, even if the samples are too few to prove it.
MOST_POINTS = 2


def check_baseline(report: Report, baseline: Report) -> Iterator[Check]:
    if not same_samples(report.samples, baseline.samples):
        raise QuantkitError(
            "the baseline was measured on other samples. Give both runs the same --eval-dataset."
        )
    if report.pipeline and baseline.task:  # Only the answers of a program count.
        yield from _metric_checks(task_of(report), baseline.task)
        return
    baseline_outputs = {output.name: output for output in baseline.worse_outputs()}
    if baseline_outputs.keys() != {output.name for output in report.outputs}:
        raise QuantkitError(
            f"the baseline has other outputs, {list(baseline_outputs)}. Give a run of this model."
        )
    for output in report.worse_outputs():
        old = baseline_outputs[output.name]
        if not old.is_valid:
            raise QuantkitError(
                f"the baseline has no figure for {output.name!r}. Give a valid run."
            )
        if output.id_count or old.id_count:
            yield _ids_check(output, old)
        else:
            yield from _sqnr_checks(output, old)
    if baseline.task:
        yield from _metric_checks(task_of(report), baseline.task)


def _sqnr_checks(output: OutputLoss, old: OutputLoss) -> Iterator[Check]:
    """Compare part with part. If only one run names them, compare what both have measured."""
    if {part.name for part in output.named_parts} != {part.name for part in old.named_parts}:
        output, old = (each.model_copy(update={"named_parts": []}) for each in (output, old))
    levels = {part.name: or_lowest(part.sqnr_db) for part in old.named_parts}
    levels[""] = old.apart_from_named().worst_db
    for limited in with_limits(output, {name: db - SLACK_DB for name, db in levels.items()}):
        limit = f"the baseline's {limited.minimum + SLACK_DB:.1f} dB, minus {SLACK_DB}"
        yield sqnr_check(output, limited, limit)


def _ids_check(output: OutputLoss, old: OutputLoss) -> Check:
    """Allow for chance: a count of changed ids varies by its square root."""
    if not (output.id_count and old.equal_share is not None):
        raise QuantkitError(
            f"only one of the runs compared {output.name!r} as class ids. The other took them "
            "for numbers. Calibrate the older run again."
        )
    changed = 1 - old.equal_share
    by_chance = 2 * math.sqrt(2 * max(changed, 1 / old.id_count) / old.id_count)
    slack = min(max(by_chance, SLACK_FRACTION * changed), MOST_POINTS / 100)
    limit = f"the baseline's {old.equal_share:.2%}, minus {slack:.2%}"
    [limited] = with_limits(output, {"": -20 * math.log10(changed + slack + 1e-9)})
    return sqnr_check(output, limited, limit)


def _metric_checks(task: TaskLoss, baseline: TaskLoss) -> Iterator[Check]:
    new, old = task.metrics[0], baseline.metrics[0]
    if not same_metric(task, baseline):
        raise QuantkitError(
            "the baseline has another task metric. Give both the same --task and --labels, or "
            "--no-labels if the baseline was compared with the float model."
        )
    name = f"drop in {new.name}"
    if fault := metric_fault(task):
        yield Check(name=name, passed=False, found=fault, limit="the baseline's")
    elif fault := metric_fault(baseline):
        raise QuantkitError(f"the baseline's {name} is {fault}. Give a valid run.")
    else:
        yield _paired_check(name, _drops(new), _drops(old), old, task.is_in_points)
        # If the float model changed, the same drop may still mean a worse result.
        if new.float_value != old.float_value and task.against == "labels":
            name = f"quantized {new.name}"
            yield _paired_check(name, badness(new), badness(old), old, task.is_in_points)


def _paired_check(
    name: str, new: Array, old: Array, baseline: MetricLoss, is_in_points: bool
) -> Check:
    """Fail if `new` is significantly higher than `old`, or higher by `MOST_POINTS`."""
    worse_by, drop = new[0] - old[0], baseline.drop or 0
    most, most_slack = baseline.point * MOST_POINTS, baseline.point * SLACK_POINTS
    style = ".2f" if is_in_points else ".3g"
    found = f"{abs(worse_by):{style}} {'worse' if worse_by > 0 else 'better'} than the baseline"
    low, high = paired_interval(new, old)
    if low is None or high is None:  # One of the reports has no resamples.
        is_significant = worse_by > (baseline.drop_high or 0) - drop + 1e-9
    else:
        slack = min(SLACK_FRACTION * abs(drop), most_slack if is_in_points else np.inf)
        is_significant = low > 0 and worse_by > slack
        found += f" (95% interval of the loss: {low + 0.0:{style}} to {high + 0.0:{style}})"
    passed, limit = not is_significant, "no significant loss"
    if is_in_points:
        passed = passed and not worse_by > most + 1e-9
        limit += f", and {most:g} {baseline.unit} at most"
    return Check(name=name, passed=passed, found=found, limit=limit)


def about_baseline(report: Report, baseline: Report) -> Iterator[str]:
    """Warn of what limits the comparison."""
    if not (report.samples.content_fingerprint and baseline.samples.content_fingerprint):
        yield (
            "Only the names of the baseline's samples could be compared, and the test is not "
            "paired, because one of the runs has no digests of its samples."
        )
    known = {layer.name for layer in baseline.float_layers()}
    if new := [layer.name for layer in report.float_layers() if layer.name not in known]:
        yield f"Newly in float since the baseline: {', '.join(map(repr, new))}."
    if float_models_differ(report, baseline):
        yield "The baseline was made from another float model."


def float_models_differ(first: Report, second: Report) -> bool:
    one, other = sorted(first.source_sha256.values()), sorted(second.source_sha256.values())
    return bool(one and other) and one != other


def same_samples(first: SampleCounts, second: SampleCounts) -> bool:
    """Compare the samples by content, or by name if a report does not know their content."""
    if first.content_fingerprint and second.content_fingerprint:
        return first.content_fingerprint == second.content_fingerprint
    return first.fingerprint == second.fingerprint


def same_metric(first: TaskLoss, second: TaskLoss) -> bool:
    """Return whether both measure the same thing, against the same kind of ground truth."""
    one, other = first.metrics[0], second.metrics[0]
    # A report without resamples does not say whether lower is better.
    knows_direction = bool(one.resampled_drop and other.resampled_drop)
    if knows_direction and one.lower_is_better != other.lower_is_better:
        return False
    return one.name == other.name and first.against == second.against


def _drops(metric: MetricLoss) -> Array:
    """Return the drop on the samples, and then on each resample."""
    return np.array([metric.drop, *metric.resampled_drop], float)


def badness(metric: MetricLoss) -> Array:
    """Return the quantized model's values like `_drops`, signed so that higher is worse."""
    floats = np.array([metric.float_value, *metric.resampled_float], float)
    return np.asarray(_drops(metric) + (floats if metric.lower_is_better else -floats))


def paired_interval(new: Array, old: Array) -> tuple[float, float] | tuple[None, None]:
    """Return the 95% interval of `new` minus `old`. There is none unless both have resamples."""
    return interval(new[1:] - old[1:]) if len(new) == len(old) else (None, None)
