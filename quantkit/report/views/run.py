"""Show a run in the terminal: the decision, the figures behind it, and the next command."""

from rich.console import RenderableType

from quantkit.arrays import EXACT_DB
from quantkit.formatting import MOST_NAMED, count_text
from quantkit.report.advice import next_step
from quantkit.report.decision import run_decision
from quantkit.report.grades import worst_output
from quantkit.report.views import phrases
from quantkit.report.views.pipeline import pipeline_view
from quantkit.report.views.terminal import (
    Facts,
    advice_view,
    checks_view,
    chip_outputs_view,
    decision_view,
    facts_view,
    findings_view,
    layer_facts,
    loss_rows,
    paragraphs,
    placement_facts,
    table,
)
from quantkit.run.folder import DECODE, QUANTIZED_MODEL, REPORT_PAGE
from quantkit.run.records.report import BY_VARIATION, Report
from quantkit.run.stored import StoredRun

MOST_CAUSES = 2  # in the summary


def run_view(run: StoredRun, verbose: bool = False) -> RenderableType:
    decided = run_decision(run.folder, run.recipe, run.report)
    if run.report is None:
        fixes = " ".join(reason.fix for reason in decided.reasons)
        facts = {"Wrote": str(run.folder), "Next": fixes}
        return paragraphs(decision_view(decided), facts_view(facts))
    report = run.report.model_copy(update=dict(decided))
    names = [QUANTIZED_MODEL, DECODE if report.decode else None, REPORT_PAGE]
    if report.pipeline:
        names = [*(model.name for model in report.pipeline.models), REPORT_PAGE]
    written = ", ".join(str(run.folder / name) for name in names if name)
    body = report_view(report, written) if verbose else _summary_view(report, written)
    step = next_step(run, report)
    return paragraphs(body, advice_view("Next", step.text, step.commands))


def _summary_view(report: Report, written: str) -> RenderableType:
    if report.pipeline:
        return pipeline_view(report, written, verbose=False)
    in_verdict = {reason.kind for reason in report.reasons if reason.decision == report.decision}
    causes = [finding.cause for finding in report.findings if finding.kind not in in_verdict]
    if len(causes) > MOST_CAUSES:
        causes[MOST_CAUSES:] = [f"--verbose and the page have {len(causes) - MOST_CAUSES} more."]
    facts = {
        **_main_facts(report),
        "SQNR": _worst_outputs(report) if report.outputs else None,
        "Layers": f"{phrases.layers(report.layers)}; {phrases.sizes(report.sizes)}",
        "NPU": _placement(report),
        "Findings": " ".join(causes) or None,
        "Wrote": written,
    }
    limits = phrases.with_a_limit(report.checks)
    return paragraphs(decision_view(report), facts_view(facts), checks_view(limits))


def report_view(report: Report, written: str | None = None) -> RenderableType:
    """Show everything but the layers' table."""
    if report.pipeline:
        return pipeline_view(report, written, verbose=True)
    rows: list[list[str]] = []
    for output in report.outputs:
        rows += loss_rows(output, *phrases.range_figures(output))
    return paragraphs(
        decision_view(report),
        findings_view(report.findings),
        *(advice_view("Or", fix.text, [fix.command]) for fix in phrases.other_fixes(report)),
        table(("output", *phrases.LOSS_HEADERS, "clipped", "zp", "scale"), rows),
        chip_outputs_view(report.decode.chip_outputs) if report.decode else None,
        facts_view({**_main_facts(report), **_details(report), "Wrote": written}),
        checks_view(report.checks),
    )


def _placement(report: Report) -> str | None:
    """A target with no NPU needs no line in the summary."""
    where = report.placement
    return phrases.placement(where, bool(report.decode)) if where and where.npu else None


def _worst_outputs(report: Report) -> str:
    """Give the figures by which the worst few outputs are judged."""
    worst = worst_output(report.outputs)
    ranked = sorted(report.outputs, key=lambda output: (output is not worst, output.judged_db))
    shown = [out for out in ranked[:MOST_NAMED] if out is worst or out.judged_db < EXACT_DB]
    hidden = len(ranked) - len(shown)
    rest = [count_text(hidden, "better output")] if hidden else []
    if len(shown) > 1 and all(output.is_judged_by_variation for output in shown):
        levels = [f"{output.name!r} has {output.judged_db:.1f} dB" for output in shown]
        return f"{BY_VARIATION.strip()}: {', '.join(levels + rest)}"
    return "; ".join([output.judged_text for output in shown] + rest)


def _main_facts(report: Report) -> Facts:
    samples = phrases.samples(report.samples)
    if report.skipped_samples:
        samples += f"; {len(report.skipped_samples)} skipped"
    return {
        "Task": phrases.main_metrics(report.task) if report.task else None,
        "Samples": samples,
        "Input": report.found_preprocessing,
        "Trained": phrases.trained_scales(report.trained_scales),
    }


def _details(report: Report) -> Facts:
    is_mixed = report.trade_off or 0 < report.share_in_8_bits < 1
    sensitive = [f"{layer.name!r} {layer.share:.0%}" for layer in report.ranking()[:MOST_NAMED]]
    return {
        "Fused": phrases.fused(report.fused_outputs) if report.fused_outputs else None,
        "Skipped": phrases.skipped(report.skipped_samples),
        **layer_facts(report.layers, report.float_nodes),
        **placement_facts(report.placement, bool(report.decode)),
        "Work": phrases.trade_off(report) if is_mixed else None,
        "Over time": phrases.over_time(report.over_time),
        "Sensitive": ", ".join(sensitive) or None,
        **phrases.method(report),
        "Price": phrases.priced_rewrites(report.priced_rewrites),
        "Size": phrases.sizes(report.sizes),
    }
