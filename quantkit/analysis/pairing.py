"""Compare the task metrics of two reports, resample by resample.

Reports on the same samples use the same bootstrap resamples, so their sampling noise cancels.
"""

import numpy as np

from quantkit.analysis.records.report import SampleCounts
from quantkit.tasks.results import MetricLoss, TaskLoss
from quantkit.tasks.scoring import interval
from quantkit.utils.arrays import Array


def same_samples(first: SampleCounts, second: SampleCounts) -> bool:
    """Compare the samples by content, or by name if a report is of version 0.1.0."""
    if first.content_fingerprint and second.content_fingerprint:
        return first.content_fingerprint == second.content_fingerprint
    return first.fingerprint == second.fingerprint


def same_metric(first: TaskLoss, second: TaskLoss) -> bool:
    """Return whether both measure the same thing, against the same kind of ground truth."""
    one, other = first.metrics[0], second.metrics[0]
    # A report of version 0.1.0 has no resamples, and does not say whether lower is better.
    knows_direction = bool(one.resampled_drop and other.resampled_drop)
    return (one.name, first.against) == (other.name, second.against) and not (
        knows_direction and one.lower_is_better != other.lower_is_better
    )


def drops(metric: MetricLoss) -> Array:
    """Return the drop on the samples, and then on each resample."""
    return np.array([metric.drop, *metric.resampled_drop], float)


def badness(metric: MetricLoss) -> Array:
    """Return the quantized model's values like `drops`, with the sign for which higher is worse."""
    floats = np.array([metric.float_value, *metric.resampled_float], float)
    return np.asarray(drops(metric) + (floats if metric.lower_is_better else -floats))


def paired_interval(new: Array, old: Array) -> tuple[float, float] | tuple[None, None]:
    """Return the 95% interval of `new` minus `old`. There is none unless both have resamples."""
    return interval(new[1:] - old[1:]) if len(new) == len(old) else (None, None)
