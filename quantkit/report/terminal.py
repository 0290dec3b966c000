"""Reports and inspections as text. Names are users' text, so nothing is read as markup."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from quantkit.analysis.inspection import Inspection
from quantkit.analysis.report import NodeState, Report, RewriteProof, SampleCounts, StepTrial
from quantkit.difference import EXACT_DB
from quantkit.units import count_text, shape_text, size_text

COLOURS = {"close": "green", "fair": "yellow", "damaged": "red", "ruined": "bold red"}


def show(view: RenderableType) -> None:
    console = Console()
    if console.is_terminal:
        console.print(view)
    else:
        print(as_text(view))


def as_text(view: RenderableType) -> str:
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(view)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def run_view(report: Report | None, model: Path) -> RenderableType:
    if report is None:
        return Text(f"Wrote {model}. Its accuracy was not measured.")
    outputs = [
        (
            out.name,
            _figure(out.sqnr_db, ".1f"),
            _figure(out.cosine, ".5f"),
            _figure(out.worst_error, ".3g"),
            f"{out.clipped_share:.3%}",
            _figure(out.zero_point, "d"),
            _figure(out.scale, ".6g"),
        )
        for out in report.outputs
    ]
    before, after = report.sizes.float_bytes, report.sizes.quantized_bytes
    facts = [
        ("Samples", _samples(report.samples)),
        *_layer_facts(report.layers, report.float_nodes),
        *(("Rewrite", _rewrite(rewrite)) for rewrite in report.rewrites),
        *(("Step", step_text(step)) for step in report.steps),
        ("Size", f"{size_text(before)} to {size_text(after)}"),
        ("Model", str(model)),
    ]
    return Group(
        Text(report.summary, COLOURS[report.grade]),
        "",
        _table(("output", "SQNR dB", "cosine", "worst error", "clipped", "zp", "scale"), outputs),
        "",
        _facts(facts),
    )


def inspection_view(found: Inspection) -> RenderableType:
    ports = [
        (
            f"{side} {port.name}",
            shape_text(port.shape),
            port.layout or "-",
            port.type or "-",
            port.quantized_type or "-",
            _figure(port.zero_point, "d"),
            _figure(port.scale, ".6g"),
        )
        for side, group in (("in ", found.inputs), ("out", found.outputs))
        for port in group
    ]
    largest = "sizes are dynamic; give --input-shape to check them"
    if found.largest_tensor_bytes is not None:
        largest = f"sound; the largest is {found.largest_tensor!r}, "
        largest += size_text(found.largest_tensor_bytes)
    facts = [
        ("Operators", ", ".join(f"{op} {count}" for op, count in found.operators.items())),
        ("Shapes", largest),
        *([("Target", found.target)] if found.target else []),
        *_layer_facts(found.layers, found.float_nodes),
    ]
    return Group(
        Text(f"{found.model}: {'quantized' if found.quantized else 'float'}, opset {found.opset}"),
        "",
        _table(("tensor", "shape", "layout", "type", "on chip", "zp", "scale"), ports),
        "",
        _facts(facts),
    )


def _samples(counts: SampleCounts) -> str:
    if counts.source == "calibration":
        return f"{counts.calibration}, for calibration and report alike, so the figures flatter"
    others = "held out" if counts.source == "held-out" else "of --eval-dataset"
    shared = f"; {counts.shared} of them are calibration samples too" if counts.shared else ""
    return f"{counts.calibration} for calibration, {counts.report} {others} for this report{shared}"


def _layer_facts(
    layers: Sequence[NodeState], floats: Sequence[NodeState]
) -> Iterator[tuple[str, str]]:
    yield "Layers", f"{sum(not layer.float_reason for layer in layers)} of {len(layers)} in 8 bits"
    by_reason = defaultdict(list)
    for node in floats:
        by_reason[node.float_reason].append(node)
    for reason, nodes in by_reason.items():
        ops = ", ".join(f"{n} {op}" for op, n in Counter(node.op for node in nodes).most_common())
        yield "In float", f"{ops} ({nodes[0].name!r}{', ...' * (len(nodes) > 1)}): {reason}"


def _rewrite(rewrite: RewriteProof) -> str:
    facts = [f"{rewrite.name} ({count_text(len(rewrite.changed), 'change')})"]
    if rewrite.sqnr_db == EXACT_DB:
        facts.append("outputs identical")
    elif rewrite.sqnr_db is not None:
        facts.append(f"outputs within {rewrite.worst_error:.1e} ({rewrite.sqnr_db:.0f} dB)")
    return ": ".join(filter(None, [*facts, rewrite.note, "" if rewrite.kept else "undone"]))


def step_text(trial: StepTrial) -> str:
    if trial.before_db is None or trial.after_db is None:
        return f"{trial.step}: not run ({trial.note})"
    change = f"{trial.before_db:.1f} to {trial.after_db:.1f} dB"
    note = f" ({trial.note})" if trial.note else ""
    return f"{trial.step}: {change}{note}, {'kept' if trial.kept else 'dropped'}"


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    figures = (Column(head, justify="right", no_wrap=True) for head in heads[1:])
    table = Table(
        Column(heads[0], overflow="fold"),
        *figures,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _facts(facts: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in facts:
        table.add_row(Text(label), Text(text))
    return table
