"""The gate's warnings: what does not change the verdict, but limits what the verdict shows."""

import math
from collections.abc import Iterator

from quantkit.analysis.metric import highest_drop, sample_worth
from quantkit.analysis.records.report import Report
from quantkit.recipe import Limits
from quantkit.utils.units import count_text


def about_samples(report: Report) -> Iterator[str]:
    if not report.samples.compared_by_content:
        yield (
            "Only the names of samples could be compared, because the run or its statistics are of "
            "version 0.1.0. A copy of a calibration sample would not be noticed."
        )
    if skipped := report.skipped_samples:
        yield f"The run skipped {count_text(len(skipped), 'sample')}. The first: {skipped[0]}"
    if repeats := report.samples.report - report.samples.different:
        yield f"{repeats} of the report's {report.samples.report} samples repeat another one."


def about_drop(report: Report, limits: Limits) -> Iterator[str]:
    """Warn if the drop meets the limit, but the samples cannot exclude a larger one."""
    if limits.max_drop is None or not report.task:
        return
    metric, count, limit = report.task.metrics[0], report.samples.different, limits.max_drop
    if metric.drop is None or metric.drop_high is None or metric.drop > limit:
        return
    if sample_worth(report) > limit:  # Then the limit is not judged at all.
        return
    high = highest_drop(report.task, count)
    if high > limit:
        needed = ""
        if limit > metric.drop:  # An interval shrinks with the square root of the count, at worst.
            ratio = (high - metric.drop) / (limit - metric.drop)
            more = math.ceil(count * ratio ** (1 if metric.drop_low == metric.drop_high else 2))
            needed = f" About {more} would be needed."
        yield (
            f"Too few samples to show a drop of {limit:g} or less: with {count}, it may be as "
            f"large as {high:.3g}.{needed}"
        )


def about_baseline(report: Report, baseline: Report) -> Iterator[str]:
    if not (report.samples.content_fingerprint and baseline.samples.content_fingerprint):
        yield (
            "Only the names of the baseline's samples could be compared, and the test is not "
            "paired, because one of the runs is of version 0.1.0."
        )
    known = {layer.name for layer in baseline.float_layers()}
    if new := [layer.name for layer in report.float_layers() if layer.name not in known]:
        yield f"Newly in float since the baseline: {', '.join(map(repr, new))}."
    if report.source_sha256 and baseline.source_sha256:
        digests = (sorted(each.source_sha256.values()) for each in (report, baseline))
        if next(digests) != next(digests):
            yield "The baseline was made from another float model."
