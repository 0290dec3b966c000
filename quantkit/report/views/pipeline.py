"""Show a pipeline's run in the terminal: the program's loss, and which model causes it."""

from collections.abc import Iterator

from rich.console import RenderableType

from quantkit.formatting import MOST_NAMED
from quantkit.report.views import phrases
from quantkit.report.views.terminal import (
    checks_view,
    decision_view,
    facts_view,
    paragraphs,
    table,
)
from quantkit.run.records.pipeline import PipelineResult
from quantkit.run.records.report import Report


def pipeline_view(report: Report, written: str | None, verbose: bool) -> RenderableType:
    result, task = report.pipeline, report.task
    assert result and task  # noqa: PT018
    rows = []
    for model in result.models:
        layers = [layer for layer in report.layers if layer.name.startswith(f"{model.name}/")]
        value = model.alone.value_text(model.alone.quantized_value)
        rows.append([model.name, value, model.alone.drop_text, phrases.layers(layers)])
    facts = {
        "Task": phrases.main_metrics(task),
        "Answers": phrases.changed_answers(report),
        "Samples": phrases.samples(report.samples),
        "Handed": list(_handovers(result, verbose)),
        "Size": phrases.sizes(report.sizes),
        "Wrote": written,
    }
    return paragraphs(
        decision_view(report),
        table(("quantized alone", task.metrics[0].name, "drop", "layers"), rows, words=True),
        facts_view(facts),
        checks_view(phrases.with_a_limit(report.checks)),
    )


def _handovers(result: PipelineResult, verbose: bool) -> Iterator[str]:
    for relation, words in phrases.RELATIONS.items():
        found = [each for each in result.handovers if each.encoding == relation]
        pairs = [f"{each.source!r} to {each.destination!r}" for each in found]
        if len(pairs) > MOST_NAMED and not verbose:
            pairs[MOST_NAMED:] = [f"and {len(pairs) - MOST_NAMED} more"]
        if pairs:
            yield f"{', '.join(pairs)}: {words}"
