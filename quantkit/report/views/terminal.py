"""Terminal text: the building blocks, and the views of all results but runs and diffs.

Names come from the user, so none is parsed as markup.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from quantkit.engine.losses import TensorLoss
from quantkit.formatting import count_text, listed, printable, shape_text, size_text, tally
from quantkit.report.gate import Verdict
from quantkit.report.views import phrases
from quantkit.report.views.phrases import figure
from quantkit.run.export_file import CONTRACT, Contract, ContractInput, ContractPort, Export
from quantkit.run.folder import DECODE
from quantkit.run.records.common import (
    Check,
    Decided,
    Finding,
    Inspection,
    NodeState,
    Placement,
    Port,
    TargetChoice,
    TargetFit,
)
from quantkit.run.records.report import OutputLoss
from quantkit.run.records.results import Comparison, Outcome, TensorGap, WhatIf

COLOURS = {
    None: "",
    "ship": "green",
    "check first": "yellow",
    "not measured": "yellow",
    "do not ship": "bold red",
}
COMMAND_WIDTH = 90
NEIGHBOURS = 3  # tensors shown on each side of the divergence

# Each label has one text, several (a line for each), or none.
Facts = Mapping[str, str | Iterable[str] | None]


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


# The results


def verdict_view(verdict: Verdict) -> RenderableType:
    limits = checks_view(phrases.with_a_limit(verdict.checks))
    result = f"The gate {'passed' if verdict else 'failed'}."
    return paragraphs(
        decision_view(verdict, phrases.gate_decision(verdict)),
        Group(limits, result) if limits else result,
    )


def comparison_view(comparison: Comparison) -> RenderableType:
    tensors = count_text(len(comparison.tensors), "tensor")
    scope = f"Compared {tensors} on {count_text(comparison.samples, 'sample')}."
    decision = decision_view(comparison, f"The run: {comparison.verdict}")
    return paragraphs(
        Text(comparison.summary),
        decision if comparison.decision else None,
        findings_view(comparison.findings),
        _gaps_view("around the divergence", _around_the_divergence(comparison)),
        _gaps_view("output", comparison.outputs),
        checks_view(comparison.checks) or Text(scope),
    )


def _around_the_divergence(comparison: Comparison) -> list[TensorGap]:
    has_inner_tensors = len(comparison.tensors) > len(comparison.outputs)
    if not (comparison.parting and has_inner_tensors):
        return []
    index = [gap.name for gap in comparison.tensors].index(comparison.parting)
    return comparison.tensors[max(index - NEIGHBOURS, 0) : index + NEIGHBOURS + 1]


def _gaps_view(title: str, gaps: Sequence[TensorGap]) -> Table | None:
    rows = [row for gap in gaps for row in loss_rows(gap, gap.op)]
    return table((title, *phrases.LOSS_HEADERS, "made by"), rows) if rows else None


def inspection_view(inspection: Inspection) -> RenderableType:
    def row(side: str, port: Port) -> list[str]:
        forms = (port.layout or "-", port.type or "-", port.quantized_type or "-")
        return _port_row(f"{side} {port.name}", port, *forms)

    ports = [row("in ", port) for port in inspection.inputs]
    ports += [row("out", port) for port in inspection.outputs]
    shapes = "sizes are dynamic; give --input-shape to check them"
    if inspection.largest_tensor_bytes is not None:
        size = size_text(inspection.largest_tensor_bytes)
        shapes = f"valid; the largest is {inspection.largest_tensor!r}, {size}"
    facts = {
        "Operators": ", ".join(f"{op} {count}" for op, count in inspection.operators.items()),
        "Shapes": shapes,
        "Target": inspection.target,
        **layer_facts(inspection.layers, inspection.float_nodes),
        **placement_facts(inspection.placement, bool(inspection.chip_outputs)),
        "Refused": inspection.refusals,
    }
    kind = "quantized" if inspection.quantized else "float"
    return paragraphs(
        Text(f"{inspection.model}: {kind}, opset {inspection.opset}"),
        table(("tensor", "shape", "layout", "type", "on chip", "zp", "scale"), ports),
        chip_outputs_view(inspection.chip_outputs) if inspection.chip_outputs else None,
        facts_view(facts),
    )


def choice_view(choice: TargetChoice) -> RenderableType:
    headers = ("target", "refused", "on NPU", "on CPU", "exits", "time on NPU", "weights", "time")
    on_cpu, refused = [], []
    for fit in choice.targets:
        ops = tally(each.op for each in fit.placement.on_cpu) if fit.placement else ""
        decode = (
            fit.decode_operators and f"{DECODE}, with {count_text(fit.decode_operators, 'node')}"
        )
        if ops or decode:
            on_cpu.append(f"{fit.target}: {'; '.join(filter(None, [ops, decode or '']))}")
        if fit.refusals:
            more = f" And {len(fit.refusals) - 1} more." if len(fit.refusals) > 1 else ""
            named = "" if fit.target in fit.refusals[0] else f"{fit.target}: "
            refused.append(f"{named}{fit.refusals[0]}{more}")
    time = (
        "an estimate, as a multiple of that chip's own time if it ran every operator in integers, "
        "and none left its NPU. It does not say which chip is faster."
    )
    if all(fit.time_ratio is None for fit in choice.targets):
        time = "an estimate needs fixed sizes, and a known chip that takes the model."
    exits = "how often the data leaves the NPU for the CPU."
    return paragraphs(
        Text(printable(choice.model)),
        table(headers, map(_fit_row, choice.targets)),
        facts_view({"Refused": refused, "On CPU": on_cpu, "Exits": exits, "Time": time}),
    )


def _fit_row(fit: TargetFit) -> list[str]:
    where, places = fit.placement, ["-"] * 4
    if where and where.npu:
        counts = (where.operators - where.cpu_operators, where.cpu_operators, where.exits)
        places = [*map(str, counts), phrases.share(where.npu_time_share)]
    elif where:
        places[:2] = ["no NPU", str(where.cpu_operators)]
    size = "-" if fit.weight_bytes is None else size_text(fit.weight_bytes)
    time = "-" if fit.time_ratio is None else f"{fit.time_ratio:.2f}x"
    return [fit.target, str(len(fit.refusals)), *places, size, time]


def what_if_view(what_if: WhatIf) -> RenderableType:
    before, after = _outcome_figures(what_if.before), _outcome_figures(what_if.after)
    rows = [(name, before[name], after[name]) for name in before]
    facts = {
        "Changed": listed(what_if.changed) or "nothing; all of it is in float already",
        "Measured": f"on {count_text(what_if.samples, 'sample')}, without calibrating again",
    }
    return paragraphs(table(("", "before", "after"), rows), facts_view(facts))


def _outcome_figures(outcome: Outcome) -> dict[str, str]:
    figures = {}
    for output in outcome.outputs:
        if output.id_count:
            figures[f"equal ids in {output.name!r}"] = figure(output.equal_share, ".2%")
            continue
        figures[f"SQNR of {output.name!r}, dB"] = figure(output.apart_from_named().worst.sqnr_db)
        for part in output.named_parts:
            figures[f"SQNR of {output.name!r}, {part}, dB"] = figure(part.sqnr_db)
    if outcome.task:
        figures |= {metric.name: figure(metric.quantized_value) for metric in outcome.task.metrics}
    figures[phrases.SHARE_IN_8_BITS] = f"{outcome.share_in_8_bits:.1%}"
    return figures


def export_view(
    folder: Path, export: Export, contract: Contract, title: str = "The run"
) -> RenderableType:
    def row(side: str, index: int, port: ContractPort) -> list[str]:
        return _port_row(
            f"{side} {index} {port.name}", port, (port.layout or "-").upper(), port.type
        )

    ports = [row("in ", index, port) for index, port in enumerate(contract.inputs)]
    ports += [row("out", index, port) for index, port in enumerate(contract.outputs)]
    files = dict.fromkeys(re.sub("/.*", "/", name) for name in export.files)
    facts = {
        "Feed": filter(None, map(_how_to_feed, contract.inputs)),
        "Decode": _how_to_decode(contract),
        "Estimate": _estimates(contract),
        "Waived": [f"{kind}, by --allow-unfit" for kind in export.overridden],
        "Wrote": f"{folder}: {', '.join(files)}",
        "Note": export.notes,
    }
    return paragraphs(
        decision_view(export, f"{title}: {export.verdict}"),
        checks_view(export.checks),
        table(("on the device", "shape", "layout", "type", "zp", "scale"), ports),
        facts_view(facts),
    )


def _how_to_feed(port: ContractInput) -> str | None:
    if port.fed_back_from:
        return f"{port.name!r} with the previous {port.fed_back_from!r}, and with 0.0 at first."
    image = port.preprocessing
    if image is None:
        return None
    if image.mean_and_std_built_in:
        values = "pixels from 0 to 255; mean and std are built in"
    else:
        mean = ",".join(f"{value:g}" for value in image.mean)
        std = ",".join(f"{value:g}" for value in image.std)
        values = f"(pixel - {mean}) / {std}"
        if port.scale is not None:
            values += ", then quantized"
    size = f"{image.resize} to {image.width}x{image.height}"
    colours = image.color.upper() + ("A" if image.channels == 4 else "")
    if port.row_stride not in (None, image.width):
        size += f" in rows that are padded to {port.row_stride} pixels"
    order = "the order of a TIFF's pages" if image.color == "pages" else colours
    return f"{port.name!r} in {order}, {size}, as {values}."


def _estimates(contract: Contract) -> str | None:
    figures = []
    for key, value in contract.estimates.items():
        name = key.removesuffix("_bytes")
        amount = f"{value:,}" if name == key else size_text(value)
        figures.append(f"{name.replace('_', ' ')}: {amount}")
    return f"{'; '.join(figures)}. By {contract.estimated_by}." if figures else None


def _how_to_decode(contract: Contract) -> str | None:
    described = contract.postprocessing
    if not (described and described.tables):
        return None
    needs_no_file = contract.decode_file and described.reads == "device"
    source = f", which needs no {DECODE}" if needs_no_file else ""
    return f"{CONTRACT} describes the {described.task} postprocessing{source}."


# The parts that several views have


def decision_view(decided: Decided, text: str | None = None) -> RenderableType:
    return Text(printable(text or decided.verdict), COLOURS[decided.decision])


def checks_view(checks: Sequence[Check]) -> Table | None:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for check in checks:
        grid.add_row(Text(check.result, "green" if check.passed else "bold red"), Text(str(check)))
    return grid if checks else None


def findings_view(findings: Sequence[Finding]) -> Group | None:
    views = []
    for number, finding in enumerate(findings, 1):
        text = f"{finding.cause} {finding.evidence} {finding.advice}"
        views.append(advice_view(f"{number}.", text, [finding.command] if finding.command else []))
    return Group(*views) if views else None


def advice_view(label: str, text: str, commands: Sequence[str]) -> Group:
    return Group(facts_view({label: text}), *map(_command_view, commands))


def chip_outputs_view(ports: Sequence[Port]) -> Table:
    rows = [_port_row(port.name, port) for port in ports]
    return table(("output of the chip", "shape", "zp", "scale"), rows)


def _port_row(name: str, port: Port | ContractPort, *more: str) -> list[str]:
    return [name, shape_text(port.shape), *more, *phrases.encoding(port.zero_point, port.scale)]


def loss_rows(loss: TensorLoss, *more: str) -> Iterator[list[str]]:
    """Yield a table row for the tensor, then one for each of its parts and channel slices."""
    yield [loss.name, *phrases.loss_figures(loss), *more]
    for channels in loss.slices:
        yield [f"  {channels}", *phrases.slice_figures(channels)]
    if isinstance(loss, OutputLoss) and loss.is_mostly_offset:
        yield ["  what differs between samples", figure(loss.varying_db)]


def layer_facts(layers: Sequence[NodeState], floats: Sequence[NodeState]) -> Facts:
    return {"Layers": phrases.layers(layers), **phrases.float_nodes(floats)}


def placement_facts(where: Placement | None, has_decode: bool) -> Facts:
    if where is None:
        return {}
    basis = f". This is a prediction for {where.npu}" if where.npu else ""
    rows = phrases.cpu_rows(where)
    return {
        "NPU": phrases.placement(where, has_decode) + basis,
        "On CPU": [f"{ops} (for {tensors}): {reason}" for ops, tensors, reason in rows],
    }


# The building blocks


def paragraphs(first: RenderableType, *others: RenderableType | None) -> Group:
    """Put an empty line between the parts, and leave out those that are None."""
    parts = [first]
    for part in others:
        if part is not None:
            parts += ["", part]
    return Group(*parts)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], words: bool = False) -> Table:
    """Return a table of names and figures. With `words`, every column holds text that may wrap."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        if words or index == 0:
            result.add_column(header, overflow="fold")
        else:
            result.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def facts_view(facts: Facts) -> Table:
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, texts in facts.items():
        lines = [texts] if isinstance(texts, str) else texts
        for line in lines or ():
            grid.add_row(Text(label), Text(printable(line)))
    return grid


def _command_view(command: str) -> RenderableType:
    """Break a command only between its flags, so that it can be pasted into a shell."""
    lines = [""]
    for flag in re.split(r" (?=--[\w-]+=)", printable(command)):
        if len(lines[-1]) + len(flag) > COMMAND_WIDTH and lines[-1]:
            lines.append("")
        lines[-1] += f" {flag}"
    return Segments([Segment(" \\\n".join(f"     {line}" for line in lines) + "\n")])
