"""The gate: check a report against limits, and join the checks with the decision."""

import math
from collections.abc import Collection, Iterator, Sequence

from quantkit.engine.losses import Limited, with_limits
from quantkit.errors import QuantkitError, suggestion
from quantkit.formatting import count_text, hyphenated, listed, size_text, tally
from quantkit.recipe import Limits
from quantkit.report.grades import highest_drop, metric_fault
from quantkit.run.exports import StoredExport, left_to_the_cpu, most_memory
from quantkit.run.records.common import Check, Decided, Reason
from quantkit.run.records.report import OutputLoss, Report
from quantkit.tasks.results import TaskLoss

# The reasons that a user may waive, each with its option.
WAIVERS = {
    "assumed-preprocessing": "allow_assumed_preprocessing",
    "calibration-samples": "allow_calibration_samples",
    "silent-outputs": "allow_silent_outputs",
}

ROUNDING = 1e-9  # A figure that equals its limit meets it, whatever its last bits are.


class Verdict(Decided):
    """The result of the gate. It is true in a condition if every check passed."""

    passed: bool
    checks: list[Check]
    overridden: Sequence[str] = ()  # the kinds of the reasons that an option waived
    warnings: Sequence[str] = ()

    def __bool__(self) -> bool:
        return self.passed


def verdict_of(decided: Decided, checks: Sequence[Check], limits: Limits) -> Verdict:
    """Put a check in front for each reason under which no limit can be met."""
    waived = [reason for reason in decided.blockers if _is_waived(reason, limits)]
    blockers = [reason for reason in decided.blockers if reason not in waived]
    if any(reason.decision == "not measured" for reason in blockers):
        checks = [each.model_copy(update={"passed": False, "judged": False}) for each in checks]
    checks = [*map(_as_check, blockers), *checks]
    return Verdict(
        decision=decided.decision,
        reasons=decided.reasons,
        passed=all(check.passed for check in checks),
        checks=checks,
        overridden=list(dict.fromkeys(reason.kind for reason in waived)),
    )


def why_unjudged(verdict: Verdict) -> str | None:
    """Say what is missing, if the run has neither passed nor been shown to fail."""
    unjudged = [check for check in verdict.checks if not check.judged]
    if verdict or any(check.judged and not check.passed for check in verdict.checks):
        return None
    missing = [check.found for check in unjudged if check.name == "not measured"]
    if missing:
        return f"not measured. {' '.join(missing)}"
    return " ".join(f"the {check.name} cannot be judged: {check.found}." for check in unjudged)


def waiver_flag(kind: str) -> str:
    return f"--{hyphenated(WAIVERS[kind])}"


def _is_waived(reason: Reason, limits: Limits) -> bool:
    return reason.kind in WAIVERS and getattr(limits, WAIVERS[reason.kind])


def _as_check(reason: Reason) -> Check:
    waiver = f"Or give {waiver_flag(reason.kind)}." if reason.kind in WAIVERS else ""
    return Check(
        name=reason.decision,
        passed=False,
        judged=reason.decision == "do not ship",
        found=" ".join(filter(None, [reason.text, reason.fix, waiver])),
        limit="",
    )


# The limits


def check_output_names(limits: Limits, outputs: Collection[str], parts: Collection[str]) -> None:
    """Raise an error if a limit names neither an output of the model nor a part of one."""
    known = list(dict.fromkeys([*outputs, *parts]))
    for name in (*limits.min_sqnr, *limits.min_cosine):
        if name and name not in known:
            kinds = "outputs and parts" if parts else "outputs"
            hint = suggestion(name, known) or f" The {kinds} are {known}."
            raise QuantkitError(f"a limit is for {name!r}, which is not an output.{hint}")


def check_limits(
    report: Report, limits: Limits, exports: Sequence[StoredExport] = ()
) -> list[Check]:
    """Return one check for each limit, and for each output where the limit is per output."""
    parts = [part.name for output in report.outputs for part in output.named_parts]
    check_output_names(limits, [output.name for output in report.outputs], parts)
    if (limits.min_sqnr or limits.min_cosine) and not report.outputs:
        raise QuantkitError("the report measures no output. Give a model with numeric outputs.")
    checks = list(_output_checks(report, limits))
    if limits.max_drop is not None:
        checks.append(_drop_check(report, limits.max_drop))
    if limits.max_size is not None:
        checks.append(_size_check(report.sizes.quantized_bytes, limits.max_size))
    if limits.max_float_layers is not None:
        checks.append(_float_layers_check(report, limits.max_float_layers))
    if limits.max_cpu_operators is not None:
        checks.append(_cpu_operators_check(report, exports, limits.max_cpu_operators))
    if limits.max_sram is not None:
        checks.append(_memory_check(exports, limits.max_sram))
    if limits.min_samples is not None:
        checks.append(_samples_check(report.samples.distinct, limits.min_samples))
    return checks


def _output_checks(report: Report, limits: Limits) -> Iterator[Check]:
    for output in report.worse_outputs():
        for limited in with_limits(output, limits.min_sqnr):
            limit = f"{limited.minimum:g} dB or more"
            if output.id_count:
                share = 1 - 10 ** (-max(limited.minimum, 0) / 20)
                limit = f"{share:.2%} or more, for {limited.minimum:g} dB"
            yield sqnr_check(output, limited, limit)
        for limited in with_limits(output, limits.min_cosine):
            yield _cosine_check(output, limited)


def sqnr_check(output: OutputLoss, limited: Limited, limit: str) -> Check:
    if limited.part:
        place, found = f"{output.name!r}, {limited.part}", f"{limited.sqnr_db:.1f} dB"
    else:
        rest = output.apart_from_named()
        place, found = rest.worst_place, rest.level_text
    name = f"{'ids' if output.id_count else 'SQNR'} of {place}"
    is_met = limited.sqnr_db >= limited.minimum - ROUNDING
    return _output_check(output, name, is_met, found if output.is_valid else "not a number", limit)


def _cosine_check(output: OutputLoss, limited: Limited) -> Check:
    figure = "share of equal ids in" if output.id_count else "cosine of"
    place = f"{output.name!r}, {limited.part}" if limited.part else repr(output.name)
    is_met = limited.cosine >= limited.minimum - 1e-12
    found, limit = f"{limited.cosine:.5f}", f"{limited.minimum:g} or more"
    return _output_check(output, f"{figure} {place}", is_met, found, limit)


def _output_check(output: OutputLoss, name: str, is_met: bool, found: str, limit: str) -> Check:
    if output.is_constant:
        found += ", but it is the same for all samples"
    passed = is_met and output.is_valid and not output.is_constant
    return Check(name=name, passed=passed, found=found, limit=limit)


def _drop_check(report: Report, maximum: float) -> Check:
    task = task_of(report)
    metric, fault = task.metrics[0], metric_fault(task)
    unit = metric.unit.removesuffix("s") if maximum == 1 else metric.unit
    name, limit = f"drop in {metric.name}", f"{maximum:g} {unit} at most"
    if fault:
        return Check(name=name, passed=False, found=fault, limit=limit)
    is_surely_over = metric.drop_low is not None and metric.drop_low > maximum
    worth = _sample_worth(report)
    if worth > maximum + ROUNDING and not is_surely_over:
        count = report.samples.distinct
        found = (
            f"one sample in {count} is worth {worth:.3g}, which is over the limit of {maximum:g}. "
            "Give a larger --max-drop"
        )
        if maximum > 0:
            found += (
                f", or {math.ceil(worth * count / maximum - ROUNDING)} samples in --eval-dataset"
            )
        return Check(name=name, passed=False, judged=False, found=found, limit=limit)
    is_met = metric.drop is not None and metric.drop <= maximum + ROUNDING
    return Check(name=name, passed=is_met, found=metric.drop_text, limit=limit)


def task_of(report: Report) -> TaskLoss:
    if not report.task:
        raise QuantkitError("the report has no task metric to limit. Calibrate with --task.")
    return report.task


def _sample_worth(report: Report) -> float:
    """Return by how much one sample can change the first metric, or 0 if that has no bound."""
    task, count = task_of(report), report.samples.distinct
    if task.is_in_points:
        return 0 if task.metrics[0].is_in_db else 100 / (task.units or count)
    # The user's own metric has a known scale only if each sample is either right or wrong.
    values = {score.float_value for score in report.sample_scores}
    values |= {score.quantized_value for score in report.sample_scores}
    for right in (1, 100):
        if values - {0} == {right}:
            return right / count
    return 0


def _size_check(size: int, maximum: int) -> Check:
    limit = f"{size_text(maximum)} at most"
    return Check(name="size", passed=size <= maximum, found=size_text(size), limit=limit)


def _samples_check(count: int, minimum: int) -> Check:
    limit = f"{minimum} or more"
    return Check(name="different samples", passed=count >= minimum, found=str(count), limit=limit)


def _float_layers_check(report: Report, maximum: int) -> Check:
    layers = report.float_layers()
    names = f" ({listed(layer.name for layer in layers)})" if layers else ""
    return Check(
        name="layers in float",
        passed=len(layers) <= maximum,
        found=f"{len(layers)}{names}",
        limit=f"{maximum} at most",
    )


def _cpu_operators_check(report: Report, exports: Sequence[StoredExport], maximum: int) -> Check:
    """What a toolchain really left to the CPU counts in place of the run's prediction."""
    name, limit = "number of operators on the CPU", f"{maximum} at most"
    placement, seen = report.placement, left_to_the_cpu(exports)
    if seen is not None:
        count, details = len(seen), ", ".join(filter(None, [tally(seen), "as the export found"]))
    elif placement and placement.npu:
        count, details = placement.cpu_operators, tally(each.op for each in placement.on_cpu)
    elif placement:
        count, details = placement.cpu_operators, f"{report.target} has no NPU"
    else:
        found = "the run does not say what runs where. Calibrate again, for a chip with an NPU"
        return Check(name=name, passed=False, judged=False, found=found, limit=limit)
    found = f"{count} ({details})" if details else str(count)
    return Check(name=name, passed=count <= maximum, found=found, limit=limit)


def _memory_check(exports: Sequence[StoredExport], maximum: int) -> Check:
    name, limit = "working memory", f"{size_text(maximum)} at most"
    export = most_memory(exports)
    if export and export.memory_bytes is not None:
        found = f"{size_text(export.memory_bytes)} by {export.contract.estimated_by}"
        return Check(name=name, passed=export.memory_bytes <= maximum, found=found, limit=limit)
    found = "the run has no export. Run `quantkit export`, or give its --out as --export"
    if exports:
        found = (
            "the export has no figure for it. Only Vela, TFLite Micro and RKNN's toolkit 2 give "
            "one, and only where they are installed"
        )
    return Check(name=name, passed=False, judged=False, found=found, limit=limit)


# The warnings: what does not change the verdict, but limits what the verdict shows.


def about_samples(report: Report) -> Iterator[str]:
    if not report.samples.compared_by_content:
        yield (
            "Only the names of samples could be compared, because the run or its statistics have "
            "no digests of them. A copy of a calibration sample would not be noticed."
        )
    if skipped := report.skipped_samples:
        yield f"The run skipped {count_text(len(skipped), 'sample')}. The first: {skipped[0]}"
    if repeats := report.samples.report - report.samples.distinct:
        yield f"{repeats} of the report's {report.samples.report} samples repeat another one."


def about_drop(report: Report, limits: Limits) -> Iterator[str]:
    """Warn if the drop meets the limit, but the samples cannot exclude a larger one."""
    if limits.max_drop is None or not report.task:
        return
    metric, count, limit = report.task.metrics[0], report.samples.distinct, limits.max_drop
    if metric.drop is None or metric.drop_high is None or metric.drop > limit + ROUNDING:
        return
    if _sample_worth(report) > limit + ROUNDING:  # Then the limit is not judged at all.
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
