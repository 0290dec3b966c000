"""What changed from run A to run B, in figures and in words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import tomli

from quantkit.engine.losses import NamedPart
from quantkit.errors import QuantkitError
from quantkit.files.paths import real_path
from quantkit.formatting import count_text, listed
from quantkit.recipe.files import recipe_text
from quantkit.report.baseline import (
    badness,
    float_models_differ,
    paired_interval,
    same_metric,
    same_samples,
)
from quantkit.report.decision import run_decision
from quantkit.report.grades import metric_fault, worst_output
from quantkit.run.exports import StoredExport, exports_in, left_to_the_cpu, most_memory
from quantkit.run.folder import QUANTIZED_MODEL, QUANTIZED_WEIGHTS
from quantkit.run.reading import model_folders
from quantkit.run.records.common import NodeState
from quantkit.run.records.report import BY_VARIATION, OutputLoss, Report
from quantkit.run.records.results import (
    LayerChange,
    MetricChange,
    OutputChange,
    OverviewRow,
    PartChange,
    PrecisionChange,
    RunDiff,
    RunSummary,
    SettingChange,
)
from quantkit.run.stored import StoredRun, read_run, read_samples_file
from quantkit.tasks.results import MetricLoss


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Row = TypeVar("Row", bound=_Named)


@dataclass(frozen=True)
class _Pair(Generic[Row]):
    """The rows of one name. A run that lacks it has None."""

    name: str
    a: Row | None
    b: Row | None


def diff(folder_a: Path, folder_b: Path) -> RunDiff:
    a, b = read_run(folder_a), read_run(folder_b)
    reports = (a.report, b.report) if a.report and b.report else None
    metrics = list(metric_changes(*reports)) if reports else []
    return RunDiff(
        summary=_summary(a, b, metrics),
        notes=[*_notes(a, b), *about_exports([a, b])],
        runs=[run_summary(a), run_summary(b)],
        settings=setting_changes(a, b),
        metrics=metrics,
        outputs=list(_output_changes(*reports)) if reports else [],
        precision=list(_precision_changes(*reports)) if reports else [],
        layers=_layer_changes(*reports) if reports else [],
    )


def run_summary(run: StoredRun) -> RunSummary:
    models = model_folders(run.folder).values() or [run.folder]
    files = (model / name for model in models for name in (QUANTIZED_MODEL, QUANTIZED_WEIGHTS))
    size = sum(file.stat().st_size for file in files if file.exists())
    size += run.encodings.decode.float_bytes if run.encodings.decode else 0
    decided = dict(run_decision(run.folder, run.recipe, run.report))
    summary = RunSummary(
        **decided, folder=str(run.folder), quantized_bytes=size, target=run.encodings.target.name
    )
    figures = _of_report(run.report) if run.report else {}
    with suppress(QuantkitError):  # `about_exports` tells of it.
        figures |= _of_exports(_exports(run))
    return summary.model_copy(update=figures)


def _of_report(report: Report) -> dict[str, object]:
    return {
        "grade": report.grade,
        "samples": report.samples.report,
        "float_layers": len(report.float_layers()),
        "share_in_8_bits": report.share_in_8_bits,
        "overhead": float(sum(rewrite.overhead for rewrite in report.priced_rewrites)),
        "cpu_operators": report.placement.cpu_operators if report.placement else None,
    }


def _exports(run: StoredRun) -> list[StoredExport]:
    return exports_in(run.folder, run.encodings.model_sha256, run.encodings.target.name)


def _of_exports(exports: Sequence[StoredExport]) -> dict[str, object]:
    figures: dict[str, object] = {}
    on_cpu, export = left_to_the_cpu(exports), most_memory(exports)
    if on_cpu is not None:
        figures["cpu_operators"] = len(on_cpu)
    if export:
        figures["memory_bytes"] = export.memory_bytes
        figures["npu_cycles"] = export.contract.estimates.get("npu_cycles")
        figures["estimated_by"] = export.contract.estimated_by
    return figures


def metric_changes(a: Report, b: Report) -> Iterator[MetricChange]:
    is_same_metric = bool(a.task and b.task and same_metric(a.task, b.task))
    for pair in _paired(a.task.metrics if a.task else [], b.task.metrics if b.task else []):
        old, new = pair.a, pair.b
        row = MetricChange(
            name=pair.name,
            float_a=old.float_value if old else None,
            float_b=new.float_value if new else None,
            a=old.quantized_value if old else None,
            b=new.quantized_value if new else None,
            against_a=a.task.against if a.task and old else None,
            against_b=b.task.against if b.task and new else None,
        )
        if old and new and is_same_metric:
            row = row.model_copy(update={"change": change(row.a, row.b)})
            if same_samples(a.samples, b.samples):
                row = _with_interval(row, old, new)
        yield row


def _with_interval(row: MetricChange, old: MetricLoss, new: MetricLoss) -> MetricChange:
    low, high = paired_interval(badness(new), badness(old))
    if low is None or high is None or row.change is None:
        return row
    result = "worse" if low > 0 else "better" if high < 0 else "unclear"
    low, high = (low, high) if new.lower_is_better else (0 - high, 0 - low)
    return row.model_copy(update={"change_low": low, "change_high": high, "result": result})


def _output_changes(a: Report, b: Report) -> Iterator[OutputChange]:
    for pair in _paired(a.outputs, b.outputs):
        share_a = pair.a.equal_share if pair.a else None
        share_b = pair.b.equal_share if pair.b else None
        are_ids = share_a is not None or share_b is not None
        # An output that never varied has no figure that could show a loss.
        old = None if are_ids or not pair.a or pair.a.never_varied else pair.a
        new = None if are_ids or not pair.b or pair.b.never_varied else pair.b
        parts = _paired(old.named_parts if old else [], new.named_parts if new else [])
        yield OutputChange(
            **dict(_sqnr_change(pair.name, old, new)),
            worst_a_db=old.worst.sqnr_db if old else None,
            worst_b_db=new.worst.sqnr_db if new else None,
            named_parts=[_sqnr_change(part.name, part.a, part.b) for part in parts],
            varying=_varying_change(old, new),
            equal_share_a=share_a,
            equal_share_b=share_b,
        )


def _sqnr_change(
    name: str, a: OutputLoss | NamedPart | None, b: OutputLoss | NamedPart | None
) -> PartChange:
    return _part_change(name, a.sqnr_db if a else None, b.sqnr_db if b else None)


def _varying_change(a: OutputLoss | None, b: OutputLoss | None) -> PartChange | None:
    if not any(output and output.is_mostly_offset for output in (a, b)):
        return None
    name = "what differs between samples"
    return _part_change(name, a.varying_db if a else None, b.varying_db if b else None)


def _part_change(name: str, a_db: float | None, b_db: float | None) -> PartChange:
    return PartChange(name=name, a_db=a_db, b_db=b_db, change_db=change(a_db, b_db))


def _precision_changes(a: Report, b: Report) -> Iterator[PrecisionChange]:
    """Yield the layers whose precision differs, then other nodes that only one run has in float."""
    for layer in _paired(a.layers, b.layers):
        if layer.a and layer.b and layer.a.precision != layer.b.precision:
            yield _precision_change(layer.a, layer.b)
    layers = {layer.name for layer in (*a.layers, *b.layers)}
    for node in _paired(a.float_nodes, b.float_nodes):
        if node.name not in layers and not (node.a and node.b):
            yield _precision_change(node.a, node.b)


def _precision_change(old: NodeState | None, new: NodeState | None) -> PrecisionChange:
    """A node that a report does not list is quantized, or a rewrite removed it."""
    nodes = [node for node in (old, new) if node]
    return PrecisionChange(
        name=nodes[0].name,
        op=nodes[0].op,
        a=old.precision if old else "not float",
        b=new.precision if new else "not float",
        reason=nodes[0].float_reason or nodes[-1].float_reason,
    )


def _layer_changes(a: Report, b: Report) -> list[LayerChange]:
    """Return the inputs and layers of both runs, ranked by the change in the error they cause."""
    rows = []
    for pair in _paired([*a.inputs, *a.layers], [*b.inputs, *b.layers]):
        if pair.a and pair.b and pair.a.effect_db != pair.b.effect_db:
            row = LayerChange(
                name=pair.name,
                effect_a_db=pair.a.effect_db,
                effect_b_db=pair.b.effect_db,
                change_db=change(pair.a.effect_db, pair.b.effect_db),
                share_a=pair.a.share,
                share_b=pair.b.share,
            )
            rows.append(row)
    # Not by the change in dB: a layer that goes from 80 to 60 dB still costs nothing.
    return sorted(rows, key=lambda row: -abs(_noise(row.effect_b_db) - _noise(row.effect_a_db)))


def _noise(sqnr_db: float | None) -> float:
    return 0 if sqnr_db is None else 10 ** (-sqnr_db / 10)


def change(old: float | None, new: float | None) -> float | None:
    return None if old is None or new is None else new - old


def _paired(a: Sequence[Row], b: Sequence[Row]) -> list[_Pair[Row]]:
    """Return each name of either list, with its row in both."""
    old, new = _by_name(a), _by_name(b)
    return [_Pair(row.name, old.get(key), new.get(key)) for key, row in (old | new).items()]


def _by_name(rows: Sequence[Row]) -> dict[tuple[str, int], Row]:
    """Some exporters give several nodes one name, so repeats are numbered."""
    numbered, seen = {}, Counter[str]()
    for row in rows:
        numbered[row.name, seen[row.name]] = row
        seen[row.name] += 1
    return numbered


def setting_changes(a: StoredRun, b: StoredRun) -> list[SettingChange]:
    """Return the options that differ, with paths as they are from the current folder."""
    old, new = (_settings(run, Path.cwd()) for run in (a, b))
    # A run that was moved, as CI does with a baseline, still has the same paths in its recipe.
    stored_old, stored_new = (_settings(run, real_path(run.folder)) for run in (a, b))
    return [
        SettingChange(name=name, a=old.get(name), b=new.get(name))
        for name in sorted(old | new)
        if old.get(name) != new.get(name) and stored_old.get(name) != stored_new.get(name)
    ]


def _settings(run: StoredRun, folder: Path) -> dict[str, str]:
    """Return each option as text, with its default if it was not given."""
    # `promoted` is not a choice of the user, but the result of a search.
    recipe = run.recipe.model_copy(update=dict(run.recipe) | {"promoted": None})
    return _flattened(tomli.loads(recipe_text(recipe, folder)))


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        name = ".".join(filter(None, [prefix, key]))
        if isinstance(value, Mapping):
            flat |= _flattened(value, name)
        elif value != []:
            flat[name] = _text(value)
    return flat


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


# The words


def _summary(a: StoredRun, b: StoredRun, metrics: Sequence[MetricChange]) -> str:
    """Say which of the two runs is better."""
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
    sentences = [_metric_sentence(metrics[0], a.report.samples.distinct), outputs]
    if metrics[0].against_b == "float":
        agreement = f"Without labels, {metrics[0].name} is only agreement with the float model."
        sentences.insert(1, agreement)
    return " ".join(sentences)


def _metric_sentence(metric: MetricChange, sample_count: int) -> str:
    figure = f"{metric.name} changes by {signed(metric.change, decimals(metric))}"
    if metric.result is None:
        return f"From A to B, {figure}; without an interval, that may be chance."
    verdict = f"B is {metric.result} than A"
    if metric.result == "unclear":
        samples = count_text(sample_count, "sample")
        verdict = f"The task metric shows no clear difference on {samples}"
    return f"{verdict}: {figure} (95% interval {interval_text(metric)})."


def signed(value: float | None, digits: int = 2) -> str:
    # Adding zero turns -0.0 into 0.0.
    return "-" if value is None else f"{round(value, digits) + 0.0:+.{digits}f}"


def interval_text(metric: MetricChange | OverviewRow) -> str:
    if metric.change_low is None:
        return "-"
    return " to ".join(signed(x, decimals(metric)) for x in (metric.change_low, metric.change_high))


def decimals(metric: MetricChange | OverviewRow) -> int:
    """The user's own metric may lie between 0 and 1."""
    if isinstance(metric, OverviewRow):
        values = [metric.float_value, metric.value]
    else:
        values = [metric.float_a, metric.float_b, metric.a, metric.b]
    return 4 if 0 < max(abs(value or 0) for value in values) <= 1 else 2


def _worst_outputs(a: Report, b: Report) -> str:
    """Give the figures by which the two decisions judge the outputs."""
    old, new = _worst_measured(a), _worst_measured(b)
    if old and new and old.is_judged_by_variation and new.is_judged_by_variation:
        levels = f"{old.judged_db:.1f} dB in A, and {new.judged_db:.1f} dB in B"
        return f"The worst output has {levels},{BY_VARIATION}."
    return f"The worst output has {_level(old)} in A, and {_level(new)} in B."


def _worst_measured(report: Report) -> OutputLoss | None:
    measured = [output for output in report.outputs if not output.never_varied]
    return worst_output(measured) if measured else None


def _level(output: OutputLoss | None) -> str:
    if output is None:
        return "no figure"
    if output.is_judged_by_variation:
        return f"{output.judged_db:.1f} dB{BY_VARIATION}"
    return output.level_text


def _notes(a: StoredRun, b: StoredRun) -> Iterator[str]:
    """Say what limits the summary, and what else may explain a difference."""
    if a.report:
        yield from _about_report("A", a.report)
    if b.report:
        yield from _about_report("B", b.report)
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


def about_exports(runs: Sequence[StoredRun]) -> Iterator[str]:
    """Say which exports could not be read, and whether the others' cycles can be compared."""
    counters = set()
    for run in runs:
        try:
            export = most_memory(_exports(run))
        except QuantkitError as error:
            yield f"An export's figures are left out: {error}"
            continue
        if export and "npu_cycles" in export.contract.estimates:
            counters.add(export.contract.estimated_by)
    if len(counters) > 1:
        yield (
            "The cycles are estimates for different chips, each with its own clock rate and its "
            "toolchain's assumptions. They leave out what the CPU runs."
        )


def _about_report(label: str, report: Report) -> Iterator[str]:
    if not report.samples.content_fingerprint:
        yield (
            f"{label} has no digests of its samples, so there is no paired interval, and samples "
            "are compared by name only. Calibrate it again."
        )
    fault = metric_fault(report.task) if report.task else None
    if report.task and fault:
        yield f"{label}'s drop in {report.task.metrics[0].name} is {fault}."


def _about_reports(a: Report, b: Report) -> Iterator[str]:
    has_same_samples = same_samples(a.samples, b.samples)
    if not has_same_samples:
        yield (
            "The samples of the reports differ, so there is no paired interval, and any change "
            "may come from the samples. Give both runs the same --eval-dataset."
        )
    if a.task and b.task and same_metric(a.task, b.task):
        if has_same_samples and a.task.metrics[0].float_value != b.task.metrics[0].float_value:
            yield "The float scores differ, so the models, the preprocessing or the labels differ."
    elif a.task or b.task:
        yield (
            f"A has {_metric_and_truth(a)}, and B has {_metric_and_truth(b)}. "
            "Give both runs the same --task and --labels."
        )
    if float_models_differ(a, b):
        yield "The runs were made from different float models."
    names_a, names_b = ({layer.name for layer in report.layers} for report in (a, b))
    if only_in_a := sorted(names_a - names_b):
        yield f"Layers that only A has are left out: {listed(only_in_a)}."
    if only_in_b := sorted(names_b - names_a):
        yield f"Layers that only B has are left out: {listed(only_in_b)}."


def _metric_and_truth(report: Report) -> str:
    if not report.task:
        return "no task metric"
    metric = report.task.metrics[0]
    truth = "labels" if report.task.against == "labels" else "the float model"
    direction = " (lower is better)" if metric.lower_is_better else ""
    return f"{metric.name} against {truth}{direction}"
