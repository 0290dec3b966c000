"""Measure the quantized model, and build the report."""

import logging
import os
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from quantkit.algorithms.candidates import Candidate
from quantkit.analysis.findings import find
from quantkit.analysis.grades import summarize
from quantkit.analysis.health import check_samples
from quantkit.analysis.layers import analyse_layers
from quantkit.analysis.outputs import Measured, measure_outputs
from quantkit.analysis.records.report import Report, RewriteResult, Sizes
from quantkit.analysis.split_layers import merge_parts
from quantkit.backends.importing import source_files
from quantkit.errors import QuantkitError
from quantkit.gating.checks import check_limits, check_output_names, with_preconditions
from quantkit.gating.doubts import about_drop
from quantkit.pipeline.stages.job import CalibrationJob
from quantkit.pipeline.stages.leaks import sample_counts
from quantkit.pipeline.stages.model import model_path
from quantkit.pipeline.stages.quantization import Quantization
from quantkit.report.node_states import float_states, layer_states
from quantkit.report.sentences import priced_rewrite, step_trial
from quantkit.simulate.lower import lower
from quantkit.simulate.runner import runner
from quantkit.targets.multiply_adds import share_in_8_bits
from quantkit.tasks.choose import guessed_task, named_task
from quantkit.tasks.scoring import Scoring
from quantkit.tasks.task import Example
from quantkit.utils.hashing import files_digest

log = logging.getLogger(__name__)


class Reporter:
    """Builds the report of a run.

    It is created before the slow work, so that a wrong task, label or limit is refused at once.
    """

    def __init__(self, job: CalibrationJob) -> None:
        samples, recipe = job.samples, job.recipe
        self._job, self._original, self._samples, self._recipe = job, job.original, samples, recipe
        check_output_names(recipe, job.original.outputs)
        example = _example(job)
        task = (
            named_task(recipe.task, example, recipe.lower_is_better)
            if recipe.task
            else guessed_task(example)
        )
        if task is None and (recipe.labels or recipe.max_drop is not None):
            option = "--labels" if recipe.labels else "--max-drop"
            raise QuantkitError(
                f"{option} needs a task, which the outputs do not identify. Give --task."
            )
        self._task = task
        self._labels = task.read_labels(recipe.labels, samples.listed) if task else None
        self._source_sha256 = _source_digests(model_path(recipe))

    def calibration_scoring(self) -> Scoring:
        """Score calibration samples by their labels if any, or else against the float model."""
        assert self._task
        return Scoring(self._task, None if self._samples.source == "eval-dataset" else self._labels)

    def _measure(
        self, best: Candidate, skipped: Collection[str], scoring: Scoring | None
    ) -> Measured:
        """Measure the outputs, with the tensors in `skipped` left unquantized."""
        encodings, feedback = best.encodings.tensors, self._recipe.feedback
        samples = self._samples.report.in_sequence() if feedback else self._samples.report
        producers = {name: best.network.before_cast(name) for name in best.network.outputs}
        output_encodings = {
            name: encodings[producer]
            for name, producer in producers.items()
            if producer in encodings
        }
        kept = replace(
            best.encodings, tensors={n: e for n, e in encodings.items() if n not in skipped}
        )
        reference = runner(self._original, feedback, samples, is_float=True)
        quantized = runner(lower(best.network, kept), feedback, samples)
        return measure_outputs(
            reference, quantized, output_encodings, samples, scoring, self._samples.report.digests
        )

    def report(
        self, quantization: Quantization, size: int, sha256: str, recipe_text: str
    ) -> Report:
        """Build the report. `size` and `sha256` are those of the quantized model's file."""
        recipe = self._recipe
        samples = self._samples
        plan = quantization.best.plan
        best = quantization.best
        measured = self._measure(
            best, (), Scoring(self._task, self._labels) if self._task else None
        )
        fused = self._measure(best, plan.skipped, None).outputs if plan.skipped else []
        inputs, layers = analyse_layers(
            best.network,
            plan,
            best.encodings,
            best.statistics,
            samples.report,
            layer_states(best.network, plan),
        )
        prepared = self._job.prepared_graph.network
        origins = {
            new: node
            for node in prepared.nodes
            for new in best.model.lineage.current_names(node.output)[1:]
        }
        grade, summary = summarize(measured.outputs, measured.task)
        report = Report(
            model=model_path(recipe).name,
            model_sha256=sha256,
            source_sha256=self._source_sha256,
            target=self._job.target.name,
            observer=recipe.observer,
            effort=recipe.effort,
            grade=grade,
            summary=summary,
            findings=[],
            checks=[],
            outputs=measured.outputs,
            fused_outputs=fused,
            task=measured.task,
            samples=sample_counts(self._job),
            worst_samples=measured.worst_samples,
            inputs=inputs,
            layers=merge_parts(layers, origins),
            float_nodes=float_states(best.network, plan),
            share_in_8_bits=share_in_8_bits(best.network, plan),
            trade_off=quantization.trade_off,
            over_time=measured.over_time,
            sizes=Sizes(
                float_bytes=sum(file.stat().st_size for file in source_files(model_path(recipe))),
                quantized_bytes=size,
            ),
            rewrites=[
                RewriteResult(**asdict(rewrite))
                for rewrite in (*self._job.prepared_graph.rewrites, *quantization.rewrites)
            ],
            steps=[step_trial(trial) for trial in quantization.trials],
            priced_rewrites=[priced_rewrite(price, prepared) for price in quantization.prices],
            warnings=self._job.warnings,
            skipped_samples=list(samples.skipped),
            recipe=recipe_text,
        )
        findings = find(report, check_samples(best.network, plan, samples.calibration))
        checks = with_preconditions(report, check_limits(report, recipe))
        for warning in (doubts := list(about_drop(report, recipe))):
            log.warning("%s", warning)
        return report.model_copy(
            update={"findings": findings, "checks": checks, "warnings": report.warnings + doubts}
        )


def _source_digests(model: Path) -> dict[str, str]:
    return {
        Path(os.path.relpath(file, model.parent)).as_posix(): files_digest([file])
        for file in source_files(model)
    }


def _example(job: CalibrationJob) -> Example:
    feed, results = job.equivalence.feeds[0], job.equivalence.expected[0]
    image = next((model_input for model_input in job.inputs if model_input.layout), None)
    layout = (image.layout or "") if image else ""
    sizes = dict(zip(layout, feed[image.name].shape, strict=True)) if image else {}
    return Example(
        outputs={name: array for name, array in results.items() if name in job.original.outputs},
        layout=layout,
        image_size=(sizes["w"], sizes["h"]) if sizes else None,
        anchors=job.recipe.anchors,
        has_labels=bool(job.recipe.labels) or any(s.label is not None for s in job.samples.listed),
        ends_in_softmax=any(node.op == "Softmax" for node in job.original.nodes[-3:]),
    )
