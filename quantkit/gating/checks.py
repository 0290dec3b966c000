"""Check a report against limits, or against an earlier report."""

from collections.abc import Collection, Iterator

from quantkit.analysis.records.common import Check
from quantkit.analysis.records.report import OutputLoss, Report
from quantkit.errors import QuantkitError, suggestion
from quantkit.recipe import Limits
from quantkit.tasks.results import MetricLoss
from quantkit.utils.records import or_lowest
from quantkit.utils.units import size_text

# Two equally good runs differ by about this much, because quantization noise is random.
BASELINE_SLACK_DB = 0.5


def check_output_names(limits: Limits, outputs: Collection[str]) -> None:
    """Raise an error if a limit names an output that the model does not have."""
    for name in (*limits.min_sqnr, *limits.min_cosine):
        if name and name not in outputs:
            hint = suggestion(name, outputs) or f" The outputs are {list(outputs)}."
            raise QuantkitError(f"a limit is for {name!r}, which is not an output.{hint}")


def check_limits(report: Report, limits: Limits) -> list[Check]:
    """Return one check for each limit, and for each output where the limit is per output."""
    check_output_names(limits, [output.name for output in report.outputs])
    if (limits.min_sqnr or limits.min_cosine) and not report.outputs:
        raise QuantkitError("the report measures no output. Give a model with numeric outputs.")
    checks = []
    for output in report.worse_outputs():
        if (minimum := limits.min_sqnr.get(output.name, limits.min_sqnr.get(""))) is not None:
            checks.append(_sqnr_check(output, minimum, f"{minimum:g} dB or more"))
        if (minimum := limits.min_cosine.get(output.name, limits.min_cosine.get(""))) is not None:
            cosine = min(or_lowest(part.cosine) for part in output.parts)
            name, limit = f"cosine of {output.name!r}", f"{minimum:g} or more"
            checks.append(
                Check(name=name, passed=cosine >= minimum, found=f"{cosine:.5f}", limit=limit)
            )
    if limits.max_drop is not None:
        checks.append(
            _drop_check(
                _first_metric(report), limits.max_drop, f"{limits.max_drop:g} points at most"
            )
        )
    if (maximum := limits.max_size) is not None:
        size, limit = report.sizes.quantized_bytes, f"{size_text(maximum)} at most"
        checks.append(
            Check(name="size", passed=size <= maximum, found=size_text(size), limit=limit)
        )
    if (maximum := limits.max_float_layers) is not None:
        count = sum(bool(layer.float_reason) for layer in report.layers)
        limit = f"{maximum} at most"
        checks.append(
            Check(name="layers in float", passed=count <= maximum, found=str(count), limit=limit)
        )
    return checks


def check_baseline(report: Report, baseline: Report) -> Iterator[Check]:
    """Yield the checks that the report is no worse than the baseline."""
    if report.samples.fingerprint != baseline.samples.fingerprint:
        raise QuantkitError(
            "the baseline was measured on other samples. Give both runs the same --eval-dataset."
        )
    baseline_outputs = {output.name: output for output in baseline.worse_outputs()}
    if baseline_outputs.keys() != {output.name for output in report.outputs}:
        raise QuantkitError(
            f"the baseline has other outputs, {list(baseline_outputs)}. Give a run of this model."
        )
    for output in report.worse_outputs():
        if (baseline_db := baseline_outputs[output.name].worst_db) == -float("inf"):
            raise QuantkitError(
                f"the baseline has no figure for {output.name!r}. Give a valid run."
            )
        yield _sqnr_check(
            output,
            baseline_db - BASELINE_SLACK_DB,
            f"the baseline's {baseline_db:.1f} dB, minus {BASELINE_SLACK_DB}",
        )
    if baseline.task:
        baseline_metric, metric = _first_metric(baseline), _first_metric(report)
        if (baseline_metric.name, baseline.task.against) != (
            metric.name,
            report.task and report.task.against,
        ):
            raise QuantkitError(
                "the baseline has another task metric. Give both the same --task and --labels."
            )
        if baseline_metric.drop_high is not None:
            limit = f"the baseline's interval, up to {baseline_metric.drop_high:.1f}"
            yield _drop_check(metric, baseline_metric.drop_high, limit)


def _first_metric(report: Report) -> MetricLoss:
    if not report.task:
        raise QuantkitError("the report has no task metric to limit. Calibrate with --task.")
    return report.task.metrics[0]


def _sqnr_check(output: OutputLoss, minimum: float, limit: str) -> Check:
    found = "not a number" if output.worst.sqnr_db is None else f"{output.worst_db:.1f} dB"
    return Check(
        name=f"SQNR of {output.worst_place}",
        passed=output.worst_db >= minimum,
        found=found,
        limit=limit,
    )


def _drop_check(metric: MetricLoss, maximum: float, limit: str) -> Check:
    passed = metric.drop is not None and metric.drop <= maximum + 1e-9
    return Check(name=f"drop in {metric.name}", passed=passed, found=metric.drop_text, limit=limit)
