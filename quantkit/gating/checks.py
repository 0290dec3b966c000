"""Check a report against limits."""

import math
from collections.abc import Collection, Iterator

from quantkit.analysis.limits import Limited, with_limits
from quantkit.analysis.metric import metric_fault, sample_worth, task_of
from quantkit.analysis.records.common import Check
from quantkit.analysis.records.report import OutputLoss, Report
from quantkit.errors import QuantkitError, suggestion
from quantkit.recipe import Limits
from quantkit.utils.units import listed, size_text


def check_output_names(limits: Limits, outputs: Collection[str], parts: Collection[str]) -> None:
    """Raise an error if a limit names neither an output of the model nor a part of one."""
    known = list(dict.fromkeys([*outputs, *parts]))
    for name in (*limits.min_sqnr, *limits.min_cosine):
        if name and name not in known:
            hint = (
                suggestion(name, known) or f" The outputs{' and parts' * bool(parts)} are {known}."
            )
            raise QuantkitError(f"a limit is for {name!r}, which is not an output.{hint}")


def check_limits(report: Report, limits: Limits) -> list[Check]:
    """Return one check for each limit, and for each output where the limit is per output."""
    parts = [part.name for output in report.outputs for part in output.named_parts]
    check_output_names(limits, [output.name for output in report.outputs], parts)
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


def sqnr_check(output: OutputLoss, limited: Limited, limit: str) -> Check:
    if limited.part:
        place, found = f"{output.name!r}, {limited.part}", f"{limited.sqnr_db:.1f} dB"
    else:
        rest = output.apart_from_named()
        place, found = rest.worst_place, rest.level_text
    name = f"{'ids' if output.id_count else 'SQNR'} of {place}"
    is_met = limited.sqnr_db >= limited.minimum - 1e-9
    return _output_check(output, name, is_met, found if output.is_valid else "not a number", limit)


def _output_checks(report: Report, limits: Limits) -> Iterator[Check]:
    for output in report.worse_outputs():
        for limited in with_limits(output, limits.min_sqnr):
            limit = f"{(minimum := limited.minimum):g} dB or more"
            if output.id_count:
                limit = f"{1 - 10 ** (-max(minimum, 0) / 20):.2%} or more, for {minimum:g} dB"
            yield sqnr_check(output, limited, limit)
        for limited in with_limits(output, limits.min_cosine):
            figure = "share of equal ids in" if output.id_count else "cosine of"
            name = f"{figure} {output.name!r}" + f", {limited.part}" * bool(limited.part)
            is_met, limit = (
                limited.cosine >= limited.minimum - 1e-12,
                f"{limited.minimum:g} or more",
            )
            yield _output_check(output, name, is_met, f"{limited.cosine:.5f}", limit)


def _output_check(output: OutputLoss, name: str, is_met: bool, found: str, limit: str) -> Check:
    return Check(
        name=name,
        passed=is_met and output.is_valid and not output.is_constant,
        found=found + ", but it is the same for all samples" * output.is_constant,
        limit=limit,
    )


def _drop_check(report: Report, maximum: float) -> Check:
    task = task_of(report)
    metric, fault = task.metrics[0], metric_fault(task)
    unit = metric.unit.removesuffix("s" if maximum == 1 else "")
    name, limit = f"drop in {metric.name}", f"{maximum:g} {unit} at most"
    is_over = metric.drop_low is not None and metric.drop_low > maximum
    if not (fault or is_over) and (worth := sample_worth(report)) > maximum + 1e-9:
        count = report.samples.different
        more = math.ceil(worth * count / maximum - 1e-9) if maximum > 0 else None
        found = (
            f"one sample in {count} is worth {worth:.3g}, which is over the limit of {maximum:g}. "
            f"Give a larger --max-drop" + (f", or {more} samples in --eval-dataset" if more else "")
        )
        return Check(name=name, passed=False, judged=False, found=found, limit=limit)
    is_met = not fault and metric.drop is not None and metric.drop <= maximum + 1e-9
    return Check(name=name, passed=is_met, found=fault or metric.drop_text, limit=limit)


def _float_layers_check(report: Report, maximum: int) -> Check:
    layers = report.float_layers()
    names = f" ({listed(layer.name for layer in layers)})" if layers else ""
    return Check(
        name="layers in float",
        passed=len(layers) <= maximum,
        found=f"{len(layers)}{names}",
        limit=f"{maximum} at most",
    )
