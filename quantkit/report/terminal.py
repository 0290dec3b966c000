"""Show results as terminal text. Names come from the user, so none is parsed as markup."""

from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from quantkit.analysis.records.common import Check, Finding, NodeState, TensorLoss
from quantkit.analysis.records.comparison import Comparison
from quantkit.analysis.records.decision import Decided
from quantkit.analysis.records.inspection import Inspection, Port
from quantkit.analysis.records.report import OutputLoss
from quantkit.gating.verdict import Verdict
from quantkit.report import layout, phrases
from quantkit.report.phrases import figure
from quantkit.utils.units import count_text, printable, shape_text, size_text

COLOURS = {
    None: "",
    "ship": "green",
    "check first": "yellow",
    "not measured": "yellow",
    "do not ship": "bold red",
}
NEIGHBOURS = 3  # tensors shown on each side of the divergence


def show(view: RenderableType) -> None:
    console = Console()
    if console.is_terminal:
        console.print(view, crop=False)
    else:
        print(as_text(view))


def as_text(view: RenderableType) -> str:
    """Render a view as plain text, 100 columns wide and without colour."""
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(view, crop=False)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def decision_view(decided: Decided, text: str | None = None) -> RenderableType:
    return Text(printable(text or decided.verdict), COLOURS[decided.decision])


def verdict_view(verdict: Verdict) -> RenderableType:
    limits = [check for check in verdict.checks if check.limit]
    return layout.paragraphs(
        decision_view(verdict, phrases.gate_decision(verdict)),
        Group(checks_view(limits), f"The gate {'passed' if verdict else 'failed'}."),
    )


def checks_view(checks: Sequence[Check]) -> RenderableType:
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for check in checks:
        table.add_row(Text(check.result, "green" if check.passed else "bold red"), Text(str(check)))
    return table


def comparison_view(comparison: Comparison) -> RenderableType:
    names = [gap.name for gap in comparison.tensors]
    has_inner = len(comparison.tensors) > len(comparison.outputs)
    index = names.index(comparison.parting) if comparison.parting and has_inner else None
    nearby = (
        []
        if index is None
        else comparison.tensors[max(index - NEIGHBOURS, 0) : index + NEIGHBOURS + 1]
    )
    headers = ("SQNR dB", "cosine", "worst error", "made by")
    tables = [
        layout.table((title, *headers), [row for gap in gaps for row in loss_rows(gap, gap.op)])
        for title, gaps in (("around the divergence", nearby), ("output", comparison.outputs))
        if gaps
    ]
    samples = count_text(comparison.samples, "sample")
    scope = f"Compared {count_text(len(names), 'tensor')} on {samples}."
    return layout.paragraphs(
        Text(comparison.summary),
        *(
            [decision_view(comparison, f"The run: {comparison.verdict}")]
            if comparison.decision
            else []
        ),
        *findings_view(comparison.findings),
        *tables,
        checks_view(comparison.checks) if comparison.checks else Text(scope),
    )


def inspection_view(inspection: Inspection) -> RenderableType:
    ports = [
        (
            f"{side} {port.name}",
            shape_text(port.shape),
            port.layout or "-",
            port.type or "-",
            port.quantized_type or "-",
            figure(port.zero_point, "d"),
            figure(port.scale, ".6g"),
        )
        for side, group in (("in ", inspection.inputs), ("out", inspection.outputs))
        for port in group
    ]
    kind = "quantized" if inspection.quantized else "float"
    largest = "sizes are dynamic; give --input-shape to check them"
    if inspection.largest_tensor_bytes is not None:
        largest = f"valid; the largest is {inspection.largest_tensor!r}, "
        largest += size_text(inspection.largest_tensor_bytes)
    facts = [
        ("Operators", ", ".join(f"{op} {count}" for op, count in inspection.operators.items())),
        ("Shapes", largest),
        *([("Target", inspection.target)] if inspection.target else []),
        *layer_facts(inspection.layers, inspection.float_nodes),
        *(("Refused", text) for text in inspection.refusals),
    ]
    return layout.paragraphs(
        Text(f"{inspection.model}: {kind}, opset {inspection.opset}"),
        layout.table(("tensor", "shape", "layout", "type", "on chip", "zp", "scale"), ports),
        *([chip_outputs_view(inspection.chip_outputs)] if inspection.chip_outputs else []),
        layout.facts(facts),
    )


def chip_outputs_view(ports: Sequence[Port]) -> RenderableType:
    rows = [
        (port.name, shape_text(port.shape), figure(port.zero_point, "d"), figure(port.scale, ".6g"))
        for port in ports
    ]
    return layout.table(("output of the chip", "shape", "zp", "scale"), rows)


def loss_rows(loss: TensorLoss, *more: str) -> Iterator[Sequence[str]]:
    """Yield a table row for the tensor, then one for each of its parts and channel slices."""
    yield loss.name, *phrases.loss_figures(loss), *more
    for channels in loss.slices:
        yield f"  {channels}", figure(channels.sqnr_db), figure(channels.cosine, ".5f")
    if isinstance(loss, OutputLoss) and loss.is_mostly_offset:
        yield "  what differs between samples", figure(loss.varying_db)


def findings_view(findings: Sequence[Finding]) -> list[RenderableType]:
    views: list[RenderableType] = []
    for number, each in enumerate(findings, 1):
        views.append(layout.facts([(f"{number}.", f"{each.cause} {each.evidence} {each.advice}")]))
        views += [layout.command(each.command)] if each.command else []
    return [Group(*views)] if views else []


def layer_facts(layers: Sequence[NodeState], floats: Sequence[NodeState]) -> list[tuple[str, str]]:
    return [
        ("Layers", phrases.layers(layers)),
        *(("In float", text) for text in phrases.floats(floats)),
        *(("Decode", text) for text in phrases.decode(floats)),
    ]
