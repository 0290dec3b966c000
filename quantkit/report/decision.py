"""The one function from evidence to a decision. Every command shows its result."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.files.paths import files_digest
from quantkit.formatting import count_text, listed
from quantkit.recipe import Recipe
from quantkit.report import grades
from quantkit.report.findings import floats_on_chip, silent_outputs
from quantkit.report.grades import is_significant, metric_fault
from quantkit.run.folder import ENCODINGS
from quantkit.run.reading import EncodingsHeader, model_folders, read_recipe_and_report, read_record
from quantkit.run.records.common import DECISIONS, Decided, Decision, Finding, NodeState, Reason
from quantkit.run.records.report import Grade, Report
from quantkit.tasks.results import TaskLoss

FEWEST_SAMPLES_TO_SHIP = 4
DECISION_OF: dict[Grade, Decision] = {
    "close": "ship",
    "fair": "check first",
    "damaged": "check first",
    "ruined": "do not ship",
}
GRADE_WORDS: dict[Grade, str] = {
    "close": "The model is close to float",
    "fair": "The model has lost some accuracy",
    "damaged": "The model is damaged",
    "ruined": "The model is ruined",
}
DIFFER_SOMEWHAT = "The outputs differ somewhat from float"
MORE_SAMPLES = "Give more samples with --eval-dataset."


@dataclass(frozen=True)
class RunFacts:
    """The evidence that a run holds even without a report."""

    assumed_inputs: Sequence[str] = ()  # that took images with a guessed mean and std
    floats_on_chip: Sequence[NodeState] = ()  # if the chip has no float operators

    @classmethod
    def of(cls, report: Report) -> "RunFacts":
        return cls(report.assumed_inputs, () if report.chip_has_float else report.float_nodes)


def decide(report: Report | None, facts: RunFacts, changed_models: Sequence[Path] = ()) -> Decided:
    """Weigh the evidence. `changed_models` are float models that differ from the run's own."""
    reasons = [_reason_of(each, "do not ship") for each in floats_on_chip(facts.floats_on_chip)]
    reasons += _assumptions(facts.assumed_inputs, changed_models)
    if report:
        reasons += [*_gaps(report), *_doubts(report)]
        if report.outputs:
            loss = _loss(report)
            reasons += [loss, *_loss_if_fused(report, loss.decision)]
    else:
        fix = "Calibrate without --no-report."
        reasons.append(_unmeasured("no-report", "The run has no report.", fix))
    reasons.sort(key=lambda reason: DECISIONS.index(reason.decision))
    return Decided(decision=reasons[0].decision, reasons=reasons)


def with_decision(report: Report) -> Report:
    return report.model_copy(update=dict(decide(report, RunFacts.of(report))))


def run_decision(
    folder: Path, recipe: Recipe, report: Report | None, more_models: Iterable[Path | None] = ()
) -> Decided:
    """Decide about a stored run: from its files, and from its float model if that can be found.

    `more_models` are other places where the float model may be.
    """
    if models := model_folders(folder):
        runs = {path: read_recipe_and_report(path) for path in models.values()}
        if report is None:
            facts = [_facts_without_report(path, own) for path, (own, _) in runs.items()]
            return decide(None, RunFacts((), [x for each in facts for x in each.floats_on_chip]))
        changed = [x for own, part in runs.values() if part for x in _changed_models(own, part, ())]
        return decide(report, RunFacts.of(report), changed)
    if report is None:
        return decide(None, _facts_without_report(folder, recipe))
    return decide(report, RunFacts.of(report), _changed_models(recipe, report, more_models))


def _changed_models(
    recipe: Recipe, report: Report, more_models: Iterable[Path | None]
) -> list[Path]:
    own = recipe.model
    if own and not os.path.exists(own):
        own = Path(own.name)  # A run that was moved may find it in the current folder.
    places = [place for place in (own, *more_models) if place and os.path.exists(place)]
    models = dict.fromkeys(place.resolve() for place in places)
    return [model for model in models if report.source_sha256 and not is_source(report, model)]


def is_source(report: Report, model: Path) -> bool:
    """Return whether the model's files hold what the run's float model held, under any name."""
    for name, digest in report.source_sha256.items():
        file = model if name == report.model else model.parent / name
        if not file.is_file() or files_digest([file]) != digest:
            return False
    return bool(report.source_sha256)


def _facts_without_report(folder: Path, recipe: Recipe) -> RunFacts:
    """An input's mean was assumed if it was fed with one that the recipe does not give."""
    from quantkit.run.stored import read_samples_file  # It imports onnx, which is slow.

    samples = read_samples_file(folder)
    assumed = [
        fed.name
        for fed in (samples.inputs if samples else ())
        if fed.preprocessing.mean is not None and not recipe.preprocessing(fed.name).is_stated
    ]
    return RunFacts(assumed, read_record(folder / ENCODINGS, EncodingsHeader).floats_on_chip)


def _reason_of(finding: Finding, decision: Decision) -> Reason:
    return Reason(kind=finding.kind, decision=decision, text=finding.cause, fix=finding.mend)


def _unmeasured(kind: str, text: str, fix: str) -> Reason:
    return Reason(kind=kind, decision="not measured", text=text, fix=fix)


def _assumptions(inputs: Sequence[str], changed_models: Sequence[Path]) -> Iterator[Reason]:
    if inputs:
        yield _unmeasured(
            "assumed-preprocessing",
            f"--mean 0 --std 255 was assumed for {listed(inputs)}, and the model may have been "
            "trained with other values.",
            "Calibrate with the --mean and --std of training, or with a --preset.",
        )
    for model in changed_models:
        text = f"The float model {model} has changed since the run."
        yield _unmeasured("float-model-changed", text, "Calibrate again.")


def _gaps(report: Report) -> Iterator[Reason]:
    """Yield the reasons why the report's figures cannot show a loss."""
    counts = report.samples
    if not report.outputs:
        text = "The model has no numeric output to measure."
        yield _unmeasured("no-outputs", text, "Cut it at numeric tensors with --outputs.")
    if counts.shared:
        yield _unmeasured(
            "calibration-samples",
            f"{counts.shared} of the report's {counts.report} samples are calibration samples or "
            "copies of them, so its figures are too optimistic.",
            "Give other samples with --eval-dataset, or --holdout and no repeats in --dataset.",
        )
    if counts.skipped > counts.report:
        given = counts.skipped + counts.report
        text = f"{counts.skipped} of {given} evaluation samples were skipped."
        yield _unmeasured("skipped-samples", text, "Repair them, or remove them from the list.")
    for finding in silent_outputs(report):
        yield _unmeasured(finding.kind, f"{finding.cause} {finding.evidence}", finding.mend)


def _doubts(report: Report) -> Iterator[Reason]:
    """Yield the reasons for which even a small loss is not enough to ship."""
    for finding in report.findings:
        if finding.kind in ("normalization", "runtime"):
            yield _reason_of(finding, "check first")
    task, count = report.task, report.samples.distinct
    if task and (task.against == "labels" or task.program) and metric_fault(task):
        text = f"The drop in {task.metrics[0].name} is {metric_fault(task)}."
        yield Reason(kind="metric", decision="check first", text=text)
    own = report.trained_scales.own_loss if report.trained_scales else None
    has_labels = task and task.against == "labels"
    if own and not has_labels and grades.grade_of_output(own) in ("damaged", "ruined"):
        text = (
            "The given model may be damaged itself: against its own weights with float "
            f"activations, {own.judged_text}."
        )
        fix = "Give --labels to measure it, or give the float model."
        yield Reason(kind="given-model", decision="check first", text=text, fix=fix)
    if count < FEWEST_SAMPLES_TO_SHIP:
        text = f"The figures rest on only {count_text(count, 'sample')}."
        yield Reason(kind="few-samples", decision="check first", text=text, fix=MORE_SAMPLES)


def _loss(report: Report) -> Reason:
    """Say how large the loss is, with the figures that the report's tables show."""
    outputs, task, count = report.outputs, report.task, report.samples.distinct
    if invalid := [output for output in report.worse_outputs() if not output.is_valid]:
        text = f"{GRADE_WORDS['ruined']}. {grades.invalidity(invalid[0])}."
        return Reason(kind="loss", decision="do not ship", text=text)
    if task and grades.labels_show_small_loss(outputs, task, count):
        text = f"The labels show at most a small loss: {_metric_text(task)}."
        return Reason(kind="loss", decision="ship", text=text)
    grade, worst = grades.grade_of(outputs, task, count), grades.worst_output(outputs)
    by_sqnr = f"the worst output {worst.judged_text}" if len(outputs) > 1 else worst.judged_text
    words, figures, fix = GRADE_WORDS[grade], by_sqnr, ""
    if task and not metric_fault(task):
        figures, by_metric = _metric_text(task), grades.grade_of_metric(task)
        metric_decides = grade != "close" and is_significant(task) and by_metric == grade
        answers_decide = metric_decides or (task.program and grade in ("close", "fair"))
        if grade == grades.grade_of_output(worst) and not answers_decide:
            figures += f", and {by_sqnr}"
        if grade == "fair":
            words, fix = _words_for_fair(task, count), _fix_for_fair(task)
    elif grade == "fair":
        words = DIFFER_SOMEWHAT
        fix = "" if task else "Give --task and --labels, to see what that costs."
    if report.pipeline:
        words = words.replace("The model", "The pipeline")
    if report.trained_scales:
        words = words.replace("float", "the given model").replace("The model is", "The result is")
    return Reason(kind="loss", decision=DECISION_OF[grade], text=f"{words}: {figures}.", fix=fix)


def _loss_if_fused(report: Report, unfused: Decision) -> Iterator[Reason]:
    """The compiler may skip quantizers. That counts only where it changes the decision."""
    outputs = report.worse_outputs()
    fused = _loss(report.model_copy(update={"outputs": outputs}))
    if DECISIONS.index(fused.decision) < DECISIONS.index(unfused):
        worst = grades.worst_output(outputs)
        text = f"Where the compiler fuses layers, {worst.judged_text}."
        yield Reason(kind="fused", decision=fused.decision, text=text)


def _words_for_fair(task: TaskLoss, count: int) -> str:
    """Most real models get this grade, so say more exactly what is known."""
    if task.is_similarity:
        return DIFFER_SOMEWHAT
    if task.against == "float":
        changed = grades.drop_in_percent(task)
        amount = "Few" if changed else "No"
        if changed > grades.FEW_CHANGED_ANSWERS:
            amount = "Many"
        return f"{amount} answers differ from float's, and without labels the cost is unknown"
    if grades.is_notable(task):
        return GRADE_WORDS["fair"]
    if is_significant(task) or grades.grade_of_metric(task) == "close":
        return f"The loss looks small, but {count} samples cannot exclude a larger one"
    return f"The model may have lost accuracy, but {count} samples are too few to tell"


def _fix_for_fair(task: TaskLoss) -> str:
    if task.against == "float":
        return "Give --labels to measure the real loss."
    return "" if grades.is_notable(task) else MORE_SAMPLES


def _metric_text(task: TaskLoss) -> str:
    metric = task.metrics[0]
    before, after = metric.value_text(metric.float_value), metric.value_text(metric.quantized_value)
    if task.against == "float":
        return f"{metric.name} is {after} against the float model"
    return f"{metric.name} goes from {before} to {after}"
