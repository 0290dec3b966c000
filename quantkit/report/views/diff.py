"""Show a diff or an overview in the terminal and as Markdown. The HTML page has the same tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from quantkit.formatting import printable, size_text
from quantkit.report.changes import change, decimals, interval_text, signed
from quantkit.report.views import terminal
from quantkit.report.views.ci import markdown_text
from quantkit.report.views.phrases import SHARE_IN_8_BITS, figure
from quantkit.run.records.results import (
    MetricChange,
    OutputChange,
    Overview,
    OverviewRow,
    PrecisionChange,
    RunDiff,
    RunSummary,
)

MOST_LAYERS = 8  # The HTML page and the JSON have all.


@dataclass(frozen=True)
class TextTable:
    """A titled table whose cells are plain text."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: bool = False  # whether the cells are words, not figures
    sortable: bool = True  # on the HTML page


def diff_view(diff: RunDiff | Overview) -> RenderableType:
    tables = [
        Group(Text(table.title, "bold"), terminal.table(table.headers, table.rows, table.words))
        for table in diff_tables(diff, MOST_LAYERS)
    ]
    facts = terminal.facts_view(_facts(diff))
    if isinstance(diff, Overview):
        return terminal.paragraphs(*tables, facts if diff.notes else None)
    return terminal.paragraphs(Text(printable(diff.summary)), facts, *tables)


def diff_markdown(diff: RunDiff | Overview) -> str:
    lines = ["### quantkit diff", ""]
    if isinstance(diff, RunDiff):
        lines += [markdown_text(diff.summary), ""]
    for label, texts in _facts(diff).items():
        lines += [f"- {label}: {markdown_text(text)}" for text in texts]
    for table in diff_tables(diff, MOST_LAYERS):
        alignment = "|---|" + ("---|" if table.words else "--:|") * (len(table.headers) - 1)
        lines += ["", f"#### {table.title}", "", _markdown_row(table.headers), alignment]
        lines += map(_markdown_row, table.rows)
    return "\n".join(lines) + "\n"


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(markdown_text, cells))} |"


def _facts(diff: RunDiff | Overview) -> dict[str, list[str]]:
    if isinstance(diff, Overview):
        return {"Note": diff.notes}
    a, b = (f"{run.folder}: {run.verdict}" for run in diff.runs)
    return {"A": [a], "B": [b], "Note": diff.notes}


def diff_tables(diff: RunDiff | Overview, most_layers: int | None = None) -> list[TextTable]:
    """Return the tables that have rows, with only the `most_layers` largest changes of layers."""
    if isinstance(diff, Overview):
        return _overview_tables(diff.runs)
    tables = (
        _settings(diff),
        _metrics(diff),
        _outputs(diff),
        _precision(diff.precision),
        _layers(diff, most_layers),
        _totals(diff),
    )
    return [table for table in tables if table.rows]


def _settings(diff: RunDiff) -> TextTable:
    rows = [[each.name, each.a or "-", each.b or "-"] for each in diff.settings]
    rows = rows or [["none", "", ""]]
    return TextTable("Settings that differ", ("option", "A", "B"), rows, words=True)


def _metrics(diff: RunDiff) -> TextTable:
    rows = []
    for metric in diff.metrics:
        digits = decimals(metric)
        values = [*_fixed(digits, metric.a, metric.b), signed(metric.change, digits)]
        floats = _fixed(digits, metric.float_a, metric.float_b)
        rows.append([_metric_name(metric), *values, interval_text(metric), *floats])
    headers = ("metric", "A", "B", "change", "95% interval", "float A", "float B")
    return TextTable("Task metrics", headers, rows)


def _fixed(digits: int, *values: float | None) -> list[str]:
    return [figure(value, f".{digits}f") for value in values]


def _metric_name(metric: MetricChange) -> str:
    truths = {"A": metric.against_a, "B": metric.against_b}
    unlabelled = [run for run, truth in truths.items() if truth == "float"]
    if not unlabelled:
        return metric.name
    where = f" in {unlabelled[0]}" if "labels" in truths.values() else ""
    return f"{metric.name} (agreement with float{where})"


def _outputs(diff: RunDiff) -> TextTable:
    rows = [row for output in diff.outputs for row in _output_rows(output)]
    return TextTable("SQNR of the outputs, in dB", ("output", "A", "B", "change"), rows)


def _output_rows(output: OutputChange) -> Iterator[list[str]]:
    a, b = output.equal_share_a, output.equal_share_b
    if a is not None or b is not None:
        points = None if a is None or b is None else 100 * (b - a)
        yield [f"{output.name}, equal ids", figure(a, ".2%"), figure(b, ".2%"), signed(points)]
        return
    yield _decibel_row(output.name, output.a_db, output.b_db)
    for part in filter(None, [*output.named_parts, output.varying]):
        yield _decibel_row(f"{output.name}, {part.name}", part.a_db, part.b_db)
    if (output.worst_a_db, output.worst_b_db) != (output.a_db, output.b_db):
        yield _decibel_row(f"{output.name}, worst slice", output.worst_a_db, output.worst_b_db)


def _decibel_row(name: str, a: float | None, b: float | None) -> list[str]:
    return [name, figure(a), figure(b), signed(change(a, b), 1)]


def _precision(changes: Sequence[PrecisionChange]) -> TextTable:
    """Nodes that change alike share a row, since a transformer may have hundreds."""
    groups = defaultdict(list)
    for node in changes:
        groups[node.op, node.a, node.b, node.reason].append(node)
    rows = []
    for first, *others in groups.values():
        more = f" and {len(others)} more" if others else ""
        rows.append([f"{first.op} {first.name!r}{more}", first.a, first.b, first.reason or "-"])
    return TextTable("Changes of precision", ("nodes", "A", "B", "why in float"), rows, words=True)


def _layers(diff: RunDiff, most: int | None) -> TextTable:
    rows = []
    for layer in diff.layers[:most]:
        effects = _decibel_row(layer.name, layer.effect_a_db, layer.effect_b_db)
        rows.append([*effects, f"{layer.share_a:.0%}", f"{layer.share_b:.0%}"])
    order = "the largest change first"
    if len(rows) < len(diff.layers):
        order = f"the {len(rows)} largest changes of {len(diff.layers)}"
    headers = ("layer", "A", "B", "change", "share A", "share B")
    return TextTable(f"Effect of each layer on the outputs, in dB: {order}", headers, rows)


def _totals(diff: RunDiff) -> TextTable:
    a, b = map(_run_figures, diff.runs)
    rows = [[name, a[name], b[name]] for name in a]
    return TextTable("The runs as a whole", ("", "A", "B"), rows, sortable=False)


def _run_figures(run: RunSummary) -> dict[str, str]:
    overhead = "-" if run.overhead is None else f"{run.overhead:+.1f}%"
    return {
        "size": size_text(run.quantized_bytes),
        "layers in float": figure(run.float_layers, "d"),
        SHARE_IN_8_BITS: figure(run.share_in_8_bits, ".1%"),
        "estimated time that rewrites add": overhead,
        **_chip_figures(run),
        "samples of the report": figure(run.samples, "d"),
        "decision": run.decision or "-",
    }


def _chip_figures(run: RunSummary) -> dict[str, str]:
    return {
        "operators on the CPU": figure(run.cpu_operators, "d"),
        "working memory, by the export": _memory(run),
        "NPU cycles, by the export": figure(run.npu_cycles, ","),
    }


def _memory(run: RunSummary) -> str:
    return "-" if run.memory_bytes is None else size_text(run.memory_bytes)


# More than two runs


def _overview_tables(runs: Sequence[OverviewRow]) -> list[TextTable]:
    tables = (_side_by_side(runs), _changes_from_first(runs), _origins(runs))
    return [table for table in tables if table.rows]


def _side_by_side(runs: Sequence[OverviewRow]) -> TextTable:
    """The runs' metrics share one column only if they are the same."""
    metrics = {_first_metric(run) for run in runs if run.metric}
    metric = metrics.pop() if len(metrics) == 1 else None
    rows = []
    for run in runs:
        accuracy = _fixed(decimals(run), run.value) if metric else []
        accuracy += [figure(run.sqnr_db)]
        size = size_text(run.quantized_bytes)
        rows.append(
            [run.folder, run.decision or "-", *accuracy, size, *_chip_figures(run).values()]
        )
    names = ("run", "decision", metric, "SQNR dB", "size", "on CPU", "memory", "NPU cycles")
    return TextTable("The runs", list(filter(None, names)), rows, sortable=False)


def _first_metric(run: OverviewRow) -> str:
    return f"{run.metric} agreement" if run.against == "float" else str(run.metric)


def _changes_from_first(runs: Sequence[OverviewRow]) -> TextTable:
    rows = []
    for run in (run for run in runs if run.metric):
        digits = decimals(run)
        values = [*_fixed(digits, run.float_value, run.value), signed(run.change, digits)]
        rows.append(
            [run.folder, _first_metric(run), *values, interval_text(run), run.result or "-"]
        )
    headers = ("run", "metric", "float", "quantized", "change", "95% interval", "result")
    return TextTable("The task metric, and its change from the first run", headers, rows)


def _origins(runs: Sequence[OverviewRow]) -> TextTable:
    rows = []
    for run in runs:
        settings = ", ".join(f"{name} {value}" for name, value in run.settings.items() if value)
        rows.append([run.folder, settings or "-", run.estimated_by or "-"])
    headers = ("run", "settings that differ", "memory and cycles by")
    return TextTable("How they were made", headers, rows, words=True)
