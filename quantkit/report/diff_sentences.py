"""Say which of two runs is better, and what limits that conclusion."""

from collections.abc import Iterator, Sequence

from quantkit.analysis.metric import metric_fault
from quantkit.analysis.pairing import same_metric, same_samples
from quantkit.analysis.records.diff import MetricChange
from quantkit.analysis.records.report import Report
from quantkit.run.folder import model_digest
from quantkit.run.stored import StoredRun, read_samples_file
from quantkit.utils.units import count_text, listed


def signed(change: float | None, digits: int = 2) -> str:
    # Adding zero turns -0.0 into 0.0.
    return "-" if change is None else f"{round(change, digits) + 0.0:+.{digits}f}"


def interval_text(metric: MetricChange) -> str:
    if metric.change_low is None:
        return "-"
    return f"{signed(metric.change_low)} to {signed(metric.change_high)}"


def summary(a: StoredRun, b: StoredRun, metrics: Sequence[MetricChange]) -> str:
    same_decode = a.encodings.decode == b.encodings.decode
    if same_decode and a.encodings.model_sha256 == b.encodings.model_sha256:
        return "The two runs wrote the same quantized model."
    if not (a.report and b.report):
        return "The quantized models differ. Only the settings and the size can be compared."
    old, new = (min(r.outputs, key=lambda out: out.worst_db) for r in (a.report, b.report))
    outputs = f"The worst output has {old.level_text} in A, and {new.level_text} in B."
    if not same_samples(a.report.samples, b.report.samples):
        return f"The runs were measured on different samples, so neither is shown better. {outputs}"
    if not metrics or (metric := metrics[0]).change is None:
        return outputs
    change = f"{metric.name} changes by {signed(metric.change)}"
    if metric.result is None:
        return f"From A to B, {change}; without an interval, that may be chance. {outputs}"
    verdict = f"B is {metric.result} than A"
    if metric.result == "unclear":
        samples = count_text(a.report.samples.different, "sample")
        verdict = f"The task metric shows no clear difference on {samples}"
    return f"{verdict}: {change} (95% interval {interval_text(metric)}). {outputs}"


def notes(a: StoredRun, b: StoredRun) -> Iterator[str]:
    yield from _about_run("A", a)
    yield from _about_run("B", b)
    if a.report and b.report:
        yield from _about_reports(a.report, b.report)
    old, new = (read_samples_file(run.folder) for run in (a, b))
    if old and new and sorted(old.calibration) != sorted(new.calibration):
        counts = f"{len(old.calibration)} in A, {len(new.calibration)} in B"
        yield f"The runs were calibrated on different samples ({counts})."
    before, after = a.encodings.target, b.encodings.target
    if before.name == after.name and before != after:
        keys = listed(key for key, value in before if value != getattr(after, key))
        yield f"Both targets are named {before.name}, but they differ in {keys}."


def _about_run(label: str, run: StoredRun) -> Iterator[str]:
    if not (report := run.report):
        yield f"{label} has no report. Calibrate it without --no-report to compare the accuracy."
        return
    if model_digest(run.folder) != report.model_sha256:
        yield f"{label}'s model was changed after the run, so its figures are of another file."
    if not report.samples.content_fingerprint:
        yield (
            f"{label} is of version 0.1.0, so there is no paired interval, and samples are "
            "compared by name only. Calibrate it again."
        )
    if report.samples.shared:
        yield f"{label} was measured on calibration samples, so its figures are optimistic."
    if report.task and (fault := metric_fault(report.task)):
        yield f"{label}'s drop in {report.task.metrics[0].name} is {fault}."


def _about_reports(a: Report, b: Report) -> Iterator[str]:
    if not (has_same_samples := same_samples(a.samples, b.samples)):
        yield (
            "The samples of the reports differ, so there is no paired interval, and any change "
            "may come from the samples. Give both runs the same --eval-dataset."
        )
    if a.task and b.task and same_metric(a.task, b.task):
        if has_same_samples and a.task.metrics[0].float_value != b.task.metrics[0].float_value:
            yield "The float scores differ, so the models, the preprocessing or the labels differ."
    elif a.task or b.task:
        yield (
            f"A has {_metric_name(a)}, and B has {_metric_name(b)}. "
            "Give both runs the same --task and --labels."
        )
    old, new = (sorted(report.source_sha256.values()) for report in (a, b))
    if old and new and old != new:
        yield "The runs were made from different float models."
    names_a, names_b = ({layer.name for layer in report.layers} for report in (a, b))
    for label, names in (("A", names_a - names_b), ("B", names_b - names_a)):
        if names:
            yield f"Layers that only {label} has are left out: {listed(sorted(names))}."


def _metric_name(report: Report) -> str:
    if not (task := report.task):
        return "no task metric"
    metric, truth = task.metrics[0], "labels" if task.against == "labels" else "the float model"
    return f"{metric.name} against {truth}" + " (lower is better)" * metric.lower_is_better
