"""Measure the written model on the report's samples, and put the report together."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from quantkit.engine.cache import Cache
from quantkit.graph.network import Network
from quantkit.loading.model import UserModel
from quantkit.loading.model_files import source_files
from quantkit.loading.samples import DataSplit
from quantkit.loading.task import Judging
from quantkit.methods.candidates import Candidate
from quantkit.methods.preparation import PreparedGraph
from quantkit.methods.standing import History
from quantkit.methods.trained_scales import ScaleFate
from quantkit.methods.trials import RewritePrice, TradeOff
from quantkit.quant.lowering import lower
from quantkit.recipe import Recipe
from quantkit.recipe.files import recipe_text
from quantkit.report.decision import with_decision
from quantkit.report.findings import find
from quantkit.report.gate import about_drop, check_limits, verdict_of
from quantkit.report.grades import grade_of, worst_output
from quantkit.report.measure.layers import analyse_layers, merge_parts
from quantkit.report.measure.outputs import measure_outputs, output_encodings, with_silence_marked
from quantkit.report.measure.precision import float_states, layer_states
from quantkit.report.sentences import step_trial, trained_scales
from quantkit.run.records.common import Finding
from quantkit.run.records.report import (
    PricedRewriteResult,
    Report,
    RewriteResult,
    SampleCounts,
    SampleHealth,
    Sizes,
)
from quantkit.run.written_model import WrittenModel
from quantkit.targets.cost import share_in_8_bits

log = logging.getLogger(__name__)


def measure_run(
    candidate: Candidate,
    written: WrittenModel,
    prepared: PreparedGraph,
    model: UserModel,
    samples: DataSplit,
    counts: SampleCounts,
    judging: Judging,
    recipe: Recipe,
    cache: Cache,
) -> Report:
    """Return the measurements of a run. The functions below fill in the other fields."""
    network, plan, encodings = candidate.network, candidate.plan, candidate.encodings
    measure = partial(measure_outputs, model.given, samples.report, recipe.feedback, judging)
    measured = measure(written.whole, output_encodings(network, encodings))
    outputs = with_silence_marked(measured.outputs, network, encodings, measured.task)
    fused_outputs = []
    if plan.skipped:  # The target's compiler may leave out these quantizers.
        fused = encodings.only({*encodings.tensors, *encodings.constants} - set(plan.skipped))
        ports = output_encodings(network, fused)
        fused_outputs = measure(lower(network, fused), ports, with_task=False).outputs
    inputs, layers = cache.call(
        analyse_layers,
        network,
        plan,
        encodings,
        candidate.statistics,
        samples.report,
        layer_states(network, plan),
    )
    origins = {
        part: node
        for node in prepared.network.nodes
        for part in candidate.model.lineage.current_names(node.output)[1:]
    }
    decode_bytes = written.decode_record.float_bytes if written.decode_record else 0
    return Report(
        model=model.path.name,
        model_sha256=written.sha256,
        decode=written.decode_record,
        source_sha256=model.file_digests,
        target=candidate.model.target.name,
        chip_has_float=candidate.model.target.float_operators,
        observer=recipe.observer,
        effort=recipe.effort,
        grade=grade_of(outputs, measured.task, counts.distinct),
        summary="",
        findings=[],
        checks=[],
        outputs=outputs,
        fused_outputs=fused_outputs,
        task=measured.task,
        samples=counts,
        worst_samples=measured.worst_samples,
        sample_scores=measured.sample_scores,
        inputs=inputs,
        layers=merge_parts(layers, origins),
        float_nodes=float_states(network, plan),
        share_in_8_bits=share_in_8_bits(network, plan),
        trade_off=None,
        over_time=measured.over_time,
        sizes=Sizes(
            float_bytes=sum(file.stat().st_size for file in source_files(model.path)),
            quantized_bytes=written.size + decode_bytes,
        ),
        rewrites=[],
        steps=[],
        priced_rewrites=[],
        found_preprocessing=model.preprocessing.found,
        assumed_inputs=model.preprocessing.assumed_inputs,
        warnings=[],
        skipped_samples=list(samples.skipped),
        recipe=recipe_text(recipe, recipe.out.resolve()),
    )


def with_steps(
    report: Report,
    prepared: PreparedGraph,
    history: History,
    trade_off: TradeOff | None,
) -> Report:
    """Add what was done to the model, and what was tried."""
    rewrites = (*prepared.rewrites, *history.rewrites)
    fields = {
        "rewrites": [RewriteResult(**asdict(rewrite)) for rewrite in rewrites],
        "steps": [step_trial(trial) for trial in history.trials],
        "priced_rewrites": [_priced_rewrite(price, prepared.network) for price in history.prices],
        "trade_off": trade_off,
    }
    return Report(**dict(report) | fields)


def with_trained_scales(
    report: Report,
    fates: Sequence[ScaleFate],
    model: UserModel,
    samples: DataSplit,
    judging: Judging,
    recipe: Recipe,
) -> Report:
    """Add which scales were kept, and what the given model loses by its own quantizers."""
    arguments = model.network, samples.report, recipe.feedback, judging, model.given
    outputs = measure_outputs(*arguments, ports={}, with_task=False).outputs
    result = trained_scales(fates, worst_output(outputs) if outputs else None)
    return report.model_copy(update={"trained_scales": result})


def with_conclusions(
    report: Report, health: SampleHealth, runtime_findings: Sequence[Finding], recipe: Recipe
) -> Report:
    """Add the findings, the decision and the checks."""
    findings = [*runtime_findings, *find(report, health, recipe)]
    return with_checks(report.model_copy(update={"findings": findings}), recipe)


def with_checks(report: Report, recipe: Recipe) -> Report:
    """Add the decision, and check the recipe's limits as the gate would."""
    report = with_decision(report)
    report = report.model_copy(update={"summary": report.verdict})
    if not recipe.has_limit:
        return report
    if recipe.max_sram:
        log.info("--max-sram is not checked yet. Run `quantkit export`, then `quantkit gate`.")
    limits = recipe.model_copy(update={"max_sram": None})
    checks = verdict_of(report, check_limits(report, limits), recipe).checks
    doubts = list(about_drop(report, recipe))
    for doubt in doubts:
        log.warning("%s", doubt)
    return report.model_copy(update={"checks": checks, "warnings": doubts})


def _priced_rewrite(price: RewritePrice, network: Network) -> PricedRewriteResult:
    """Name the rewrite's place by the node of the prepared graph that writes its tensor."""
    node = network.producer.get(price.tensor)
    return PricedRewriteResult(
        step=price.step,
        layer=node.name if node else price.tensor,
        count=price.count,
        gain_db=price.gain_db,
        overhead=price.overhead,
    )
