"""Measure a finished model, and gather the report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from quantkit.analysis.findings import find
from quantkit.analysis.grades import summarize
from quantkit.analysis.health import check_samples
from quantkit.analysis.layers import analyse_layers
from quantkit.analysis.nodes import float_states
from quantkit.analysis.outputs import measure_outputs
from quantkit.analysis.report import Report, RewriteProof, Sizes, StepTrial
from quantkit.analysis.tasks.choice import Tasks
from quantkit.analysis.tasks.scoring import Scoring
from quantkit.arithmetic import Encodings
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.gating.checks import check_limits, check_output_names
from quantkit.graph.network import Network
from quantkit.graph.proof import Rewrite, Witness
from quantkit.importers import source_files
from quantkit.pipeline.opening import model_path
from quantkit.pipeline.quantizing import Outcome
from quantkit.pipeline.sampling import Split
from quantkit.recipe import Recipe
from quantkit.runtime import Session
from quantkit.simulate.lower import lower


@dataclass(frozen=True)
class Written:
    """The quantized model, as it goes into the run folder."""

    network: Network
    size: int
    sha256: str
    target: str
    recipe_text: str


class Reporter:
    """Made before the long work, so that a wrong task, label or limit is refused at once."""

    def __init__(
        self,
        original: Network,
        inputs: Sequence[Input],
        samples: Split,
        witness: Witness,
        recipe: Recipe,
    ) -> None:
        self._original, self._samples, self._recipe = original, samples, recipe
        check_output_names(recipe, original.outputs)
        outputs = {
            name: array for name, array in witness.expected[0].items() if name in original.outputs
        }
        tasks = Tasks(inputs, witness.feeds[0], outputs, recipe.anchors)
        labelled = bool(recipe.labels) or samples.listed[0].label is not None
        softmax = any(node.op == "Softmax" for node in original.nodes[-3:])
        task = tasks.named(recipe.task) if recipe.task else tasks.certain(labelled, softmax)
        if task is None and (recipe.labels or recipe.max_drop is not None):
            option = "--labels" if recipe.labels else "--max-drop"
            raise QuantkitError(
                f"{option} needs a task, and the outputs do not tell it. Give --task."
            )
        self._scoring = (
            Scoring(task, task.read_labels(recipe.labels, samples.listed)) if task else None
        )

    def report(
        self, outcome: Outcome, written: Written, rewrites: Sequence[Rewrite], warnings: list[str]
    ) -> Report:
        recipe, samples, plan, best = self._recipe, self._samples, outcome.plan, outcome.best
        reference = Session(self._original)
        makers = {name: best.network.before_cast(name) for name in best.network.outputs}
        known = best.encodings.tensors
        rounded = {name: known[maker] for name, maker in makers.items() if maker in known}
        measured = measure_outputs(
            reference,
            Session(written.network, optimize=False),
            rounded,
            samples.report,
            self._scoring,
        )
        fused = []
        if plan.skipped:
            kept = Encodings(
                {n: e for n, e in known.items() if n not in plan.skipped}, best.encodings.constants
            )
            session = Session(lower(best.network, kept), optimize=False)
            fused = measure_outputs(reference, session, rounded, samples.report, None).outputs
        inputs, layers = analyse_layers(
            best.network, plan, best.encodings, best.statistics, samples.report
        )
        grade, summary = summarize(measured.outputs, measured.task)
        report = Report(
            model=model_path(recipe).name,
            model_sha256=written.sha256,
            target=written.target,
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
            sizes=Sizes(
                float_bytes=sum(file.stat().st_size for file in source_files(model_path(recipe))),
                quantized_bytes=written.size,
            ),
            rewrites=[
                RewriteProof(**asdict(rewrite)) for rewrite in (*rewrites, *outcome.rewrites)
            ],
            steps=[StepTrial(**asdict(trial)) for trial in outcome.trials],
            warnings=warnings,
            skipped_samples=list(samples.skipped),
            recipe=written.recipe_text,
        )
        findings = find(report, check_samples(best.network, plan, samples.calibration))
        return report.model_copy(
            update={"findings": findings, "checks": check_limits(report, recipe)}
        )
