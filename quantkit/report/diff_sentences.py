"""Say which of two runs is better, and what limits that conclusion."""

from collections.abc import Iterator, Sequence

from quantkit.analysis.grades import worst_output
from quantkit.analysis.metric import metric_fault
from quantkit.analysis.pairing import same_metric, same_samples
from quantkit.analysis.records.diff import MetricChange
from quantkit.analysis.records.report import BY_VARIATION, Report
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
    outputs = _worst_outputs(a.report, b.report)
    if not same_samples(a.report.samples, b.report.samples):
        return f"The runs were measured on different samples, so neither is shown better. {outputs}"
    if not metrics or metrics[0].change is None:
        return outputs
    sentences = [_metric_sentence(metrics[0], a.report.samples.different), outputs]
    if metrics[0].against_b == "float":
        agreement = f"Without labels, {metrics[0].name} is only agreement with the float model."
        sentences.insert(1, agreement)
    return " ".join(sentences)


def _metric_sentence(metric: MetricChange, sample_count: int) -> str:
    change = f"{metric.name} changes by {signed(metric.change)}"
    if metric.result is None:
        return f"From A to B, {change}; without an interval, that may be chance."
    verdict = f"B is {metric.result} than A"
    if metric.result == "unclear":
        samples = count_text(sample_count, "sample")
        verdict = f"The task metric shows no clear difference on {samples}"
    return f"{verdict}: {change} (95% interval {interval_text(metric)})."


def _worst_outputs(a: Report, b: Report) -> str:
    """Give the figures by which the two decisions judge the outputs."""
    old, new = _worst_level(a), _worst_level(b)
    if old.endswith(BY_VARIATION) and new.endswith(BY_VARIATION):
        old, new = (level.removesuffix(BY_VARIATION) for level in (old, new))
        return f"The worst output has {old} in A, and {new} in B,{BY_VARIATION}."
    return f"The worst output has {old} in A, and {new} in B."


def _worst_level(report: Report) -> str:
    measured = [output for output in report.outputs if not output.never_varied]
    if not measured:
        return "no figure"
    worst = worst_output(measured)
    if worst.is_judged_by_variation:
        return f"{worst.judged_db:.1f} dB{BY_VARIATION}"
    return worst.level_text


def notes(a: StoredRun, b: StoredRun) -> Iterator[str]:
    for label, report in (("A", a.report), ("B", b.report)):
        yield from _about_report(label, report) if report else ()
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


def _about_report(label: str, report: Report) -> Iterator[str]:
    if not report.samples.content_fingerprint:
        yield (
            f"{label} is of version 0.1.0, so there is no paired interval, and samples are "
            "compared by name only. Calibrate it again."
        )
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
