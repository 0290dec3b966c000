"""Check a report against limits."""

from collections.abc import Collection, Iterator

from quantkit.analysis.grades import invalidity
from quantkit.analysis.records.common import Check
from quantkit.analysis.records.report import OutputLoss, Report
from quantkit.errors import QuantkitError, suggestion
from quantkit.gating.metric import metric_fault, task_of
from quantkit.recipe import Limits
from quantkit.utils.records import or_lowest
from quantkit.utils.units import listed, size_text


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
    checks = list(_output_checks(report, limits))
    if limits.max_drop is not None:
        checks.append(_drop_check(report, limits.max_drop))
    if (maximum := limits.max_size) is not None:
        size, limit = report.sizes.quantized_bytes, f"{size_text(maximum)} at most"
        checks.append(
            Check(name="size", passed=size <= maximum, found=size_text(size), limit=limit)
        )
    if (maximum := limits.max_float_layers) is not None:
        checks.append(_float_layers_check(report, maximum))
    if (minimum := limits.min_samples) is not None:
        count, limit = report.samples.different, f"{minimum} or more"
        checks.append(
            Check(name="different samples", passed=count >= minimum, found=str(count), limit=limit)
        )
    return checks


def with_preconditions(report: Report, checks: list[Check]) -> list[Check]:
    """Put a failed check in front for each fault under which no limit can be met."""
    failed = [
        Check(name="finite outputs", passed=False, found=invalidity(output), limit="all finite")
        for output in report.worse_outputs()
        if not output.is_valid
    ]
    if (counts := report.samples).skipped > counts.report:
        found = f"{counts.skipped} of {counts.skipped + counts.report} were skipped"
        failed.append(
            Check(name="evaluation samples", passed=False, found=found, limit="half at most")
        )
    return [*failed, *checks] if checks else []


def sqnr_check(output: OutputLoss, minimum: float, limit: str) -> Check:
    found = output.level_text if output.is_valid else "not a number"
    found += ", but it is the same for all samples" * output.is_constant
    return Check(
        name=f"{'ids' if output.id_count else 'SQNR'} of {output.worst_place}",
        passed=output.is_valid and not output.is_constant and output.worst_db >= minimum,
        found=found,
        limit=limit,
    )


def _output_checks(report: Report, limits: Limits) -> Iterator[Check]:
    for output in report.worse_outputs():
        if (minimum := limits.min_sqnr.get(output.name, limits.min_sqnr.get(""))) is not None:
            limit = f"{minimum:g} dB or more"
            if output.id_count:
                limit = f"{1 - 10 ** (-max(minimum, 0) / 20):.2%} or more, for {minimum:g} dB"
            yield sqnr_check(output, minimum - 1e-9, limit)
        if (minimum := limits.min_cosine.get(output.name, limits.min_cosine.get(""))) is not None:
            cosine = min(or_lowest(part.cosine) for part in output.parts)
            figure = "share of equal ids in" if output.id_count else "cosine of"
            name, limit = f"{figure} {output.name!r}", f"{minimum:g} or more"
            passed = output.is_valid and not output.is_constant and cosine >= minimum - 1e-12
            found = f"{cosine:.5f}" + ", but it is the same for all samples" * output.is_constant
            yield Check(name=name, passed=passed, found=found, limit=limit)


def _drop_check(report: Report, maximum: float) -> Check:
    task = task_of(report)
    metric, fault = task.metrics[0], metric_fault(task)
    return Check(
        name=f"drop in {metric.name}",
        passed=not fault and metric.drop is not None and metric.drop <= maximum + 1e-9,
        found=fault or metric.drop_text,
        limit=f"{maximum:g} {metric.unit} at most",
    )


def _float_layers_check(report: Report, maximum: int) -> Check:
    layers = report.float_layers()
    names = f" ({listed(layer.name for layer in layers)})" if layers else ""
    return Check(
        name="layers in float",
        passed=len(layers) <= maximum,
        found=f"{len(layers)}{names}",
        limit=f"{maximum} at most",
    )
