"""Measure a finished model, and gather the report."""

from collections.abc import Collection
from dataclasses import asdict, replace

from quantkit.analysis.findings import find
from quantkit.analysis.grades import summarize
from quantkit.analysis.health import check_samples
from quantkit.analysis.layers import analyse_layers
from quantkit.analysis.nodes import float_states
from quantkit.analysis.outputs import Measured, measure_outputs
from quantkit.analysis.report import Report, RewriteProof, Sizes, StepTrial
from quantkit.analysis.tasks.choice import Tasks
from quantkit.analysis.tasks.scoring import Scoring
from quantkit.errors import QuantkitError
from quantkit.gating.checks import check_limits, check_output_names
from quantkit.importers import source_files
from quantkit.pipeline.opening import model_path
from quantkit.pipeline.quantizing import Outcome
from quantkit.pipeline.starting import Start
from quantkit.search.candidates import Candidate
from quantkit.simulate.looping import runner
from quantkit.simulate.lower import lower
from quantkit.targets.work import share_in_8_bits


class Reporter:
    """Made before the long work, so that a wrong task, label or limit is refused at once."""

    def __init__(self, start: Start) -> None:
        original, samples, witness, recipe = (
            start.original,
            start.samples,
            start.witness,
            start.recipe,
        )
        self._start, self._original, self._samples, self._recipe = start, original, samples, recipe
        check_output_names(recipe, original.outputs)
        outputs = {
            name: array for name, array in witness.expected[0].items() if name in original.outputs
        }
        tasks = Tasks(start.inputs, witness.feeds[0], outputs, recipe.anchors)
        labelled = bool(recipe.labels) or samples.listed[0].label is not None
        softmax = any(node.op == "Softmax" for node in original.nodes[-3:])
        task = tasks.named(recipe.task) if recipe.task else tasks.certain(labelled, softmax)
        if task is None and (recipe.labels or recipe.max_drop is not None):
            option = "--labels" if recipe.labels else "--max-drop"
            raise QuantkitError(
                f"{option} needs a task, and the outputs do not tell it. Give --task."
            )
        self._task = task
        self._labels = task.read_labels(recipe.labels, samples.listed) if task else None

    def calibration_scoring(self) -> Scoring:
        """By the labels if they cover the calibration samples, or else by float's answers."""
        assert self._task
        return Scoring(self._task, None if self._samples.source == "eval-dataset" else self._labels)

    def _measure(
        self, best: Candidate, skipped: Collection[str], scoring: Scoring | None
    ) -> Measured:
        known, feedback = best.encodings.tensors, self._recipe.feedback
        samples = self._samples.report.in_sequence() if feedback else self._samples.report
        makers = {name: best.network.before_cast(name) for name in best.network.outputs}
        rounded = {name: known[maker] for name, maker in makers.items() if maker in known}
        kept = replace(best.encodings, tensors={n: e for n, e in known.items() if n not in skipped})
        reference = runner(self._original, feedback, samples, is_float=True)
        quantized = runner(lower(best.network, kept), feedback, samples)
        return measure_outputs(reference, quantized, rounded, samples, scoring)

    def report(self, outcome: Outcome, size: int, sha256: str, recipe_text: str) -> Report:
        """`size` and `sha256` are those of the quantized model's file."""
        recipe, samples, plan, best = self._recipe, self._samples, outcome.plan, outcome.best
        measured = self._measure(
            best, (), Scoring(self._task, self._labels) if self._task else None
        )
        fused = self._measure(best, plan.skipped, None).outputs if plan.skipped else []
        inputs, layers = analyse_layers(
            best.network, plan, best.encodings, best.statistics, samples.report
        )
        grade, summary = summarize(measured.outputs, measured.task)
        report = Report(
            model=model_path(recipe).name,
            model_sha256=sha256,
            target=self._start.target.name,
            observer=recipe.observer,
            effort=recipe.effort,
            grade=grade,
            summary=summary,
            findings=[],
            checks=[],
            outputs=measured.outputs,
            fused_outputs=fused,
            task=measured.task,
            samples=samples.counts(),
            worst_samples=measured.worst_samples,
            inputs=inputs,
            layers=layers,
            float_nodes=float_states(best.network, plan),
            share_in_8_bits=share_in_8_bits(best.network, plan),
            trade_off=outcome.trade_off,
            over_time=measured.over_time,
            sizes=Sizes(
                float_bytes=sum(file.stat().st_size for file in source_files(model_path(recipe))),
                quantized_bytes=size,
            ),
            rewrites=[
                RewriteProof(**asdict(rewrite))
                for rewrite in (*self._start.ready.rewrites, *outcome.rewrites)
            ],
            steps=[StepTrial(**asdict(trial)) for trial in outcome.trials],
            warnings=self._start.warnings,
            skipped_samples=list(samples.skipped),
            recipe=recipe_text,
        )
        findings = find(report, check_samples(best.network, plan, samples.calibration))
        return report.model_copy(
            update={"findings": findings, "checks": check_limits(report, recipe)}
        )
