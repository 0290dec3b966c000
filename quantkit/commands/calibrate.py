"""`quantkit calibrate`: the whole method, from the user's files to the run folder.

The task, mixed precision and the report are imported where they run, so that a fast run without
them does not wait.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.backends.backend import all_refusals
from quantkit.commands.new_run import (
    check_in_onnxruntime,
    placement_for,
    report_files,
    run_files,
    stored_recipe,
)
from quantkit.data.datasets import Datasets
from quantkit.engine.cache import Cache, open_cache
from quantkit.engine.workers.launcher import Launcher
from quantkit.errors import QuantkitError
from quantkit.files.folders import prepare_destination
from quantkit.graph.provenance import in_users_terms
from quantkit.loading.model import UserModel, load_with_samples
from quantkit.loading.model_files import model_path, source_copies
from quantkit.loading.samples import DataSplit
from quantkit.loading.statistics import StatisticsSource, statistics_source
from quantkit.methods.candidates import Candidate
from quantkit.methods.efforts import effort_of
from quantkit.methods.evaluation import Evaluator, is_clearly_worse
from quantkit.methods.first_candidate import ValidationSplit, first_candidate, split_off_validation
from quantkit.methods.fitting import Fitter
from quantkit.methods.preparation import PreparedGraph, plan_options_for, prepare
from quantkit.methods.rewrites.rewriting import without_unit_scales
from quantkit.methods.search import search
from quantkit.methods.standing import History, Outcome, Promotion, Rules
from quantkit.methods.ties import away_from_ties
from quantkit.methods.trained_scales import ScaleFate, scale_fates, search_trained
from quantkit.methods.trials import Trial, TrialNote
from quantkit.recipe import Recipe
from quantkit.recipe.registry import STRUCTURAL_STEPS, TASKS
from quantkit.run.destination import check_destination, write_run
from quantkit.run.records.common import Finding
from quantkit.run.written_model import Files, WrittenModel, written_model
from quantkit.targets.plan import PlanOptions
from quantkit.targets.target import Target, load_target

if TYPE_CHECKING:
    from quantkit.loading.task import Judging
    from quantkit.run.records.report import Report, SampleHealth

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """What every step needs to know of one model."""

    recipe: Recipe
    target: Target
    model: UserModel
    samples: DataSplit
    judging: "Judging | None"  # None without a report
    source: StatisticsSource
    graph: PreparedGraph
    split: ValidationSplit
    fitter: Fitter
    cache: Cache
    scratch: Path


@dataclass(frozen=True)
class Found:
    """The best candidate, and how it was found."""

    promotion: Promotion
    history: History
    fates: Sequence[ScaleFate]


@dataclass(frozen=True)
class Lowered:
    """The finished model, with all its files but those of the report."""

    final: Candidate
    written: WrittenModel
    faults: Sequence[Finding]
    recipe: Recipe  # as it is stored
    files: Files


def calibrate(recipe: Recipe, datasets: Datasets, launcher: Launcher) -> None:
    check_options(recipe, datasets, [model_path(recipe)])
    # 1. Read what the user gave. Bad input is refused here, before the slow work.
    # 2. Simplify the float graph, and spell it as the chip needs it.
    job = prepared_job(recipe, datasets, launcher)
    # 3. Observe the tensors, choose their ranges, and round the weights: `--effort fast`.
    # 4. Search for a better model: rewrites, equalization, ranges, layer reconstruction.
    # 5. With --mixed-precision, give more bits to the fewest tensors that meet the limits.
    found = best_found(job, first_of(job))
    # 6. Lower the model to its files.
    lowered = lowered_model(job, found.promotion)
    # 7. Measure those files on the report's samples, decide, and look for a fix.
    files = lowered.files | (_report_files(job, found, lowered) if job.judging else {})
    if job.cache.reused:
        log.info("results of an earlier run were taken from the cache")
    write_run(recipe.out, files)
    job.source.checkpoint.unlink(missing_ok=True)


def prepared_job(recipe: Recipe, datasets: Datasets, launcher: Launcher) -> Job:
    target, scratch = load_target(recipe.target), launcher.scratch
    if recipe.mixed_precision or recipe.promoted:
        from quantkit.methods.mixed_precision.search import check_promotion

        check_promotion(recipe, target)
    recipe, model, samples = load_with_samples(recipe, target, datasets, launcher)
    judging = None if recipe.no_report else _checked_judging(recipe, model, samples)
    source = statistics_source(recipe, model, samples)
    cache = open_cache(recipe, model.network, [samples.calibration, samples.report], scratch)
    graph, effort = prepare_for_target(model, recipe, target), effort_of(recipe, target)
    split = split_off_validation(samples.calibration, graph.network, recipe, effort)
    fitter = Fitter(split.fitting, effort, recipe.max_memory)
    return Job(
        recipe, target, model, samples, judging, source, graph, split, fitter, cache, scratch
    )


def first_of(job: Job) -> Candidate:
    observe = partial(job.source.statistics, job.graph.network, job.split.fitting, job.cache)
    return first_candidate(job.graph, job.target, job.recipe, job.split, observe, job.cache)


def best_found(job: Job, first: Candidate) -> Found:
    recipe, model, split, cache = job.recipe, job.model, job.split, job.cache
    outcome = Outcome(first)
    if recipe.effort != "fast" and first.is_quantized:
        rules = _rules(recipe, job.target, job.graph)
        evaluator = Evaluator(first.network, first.plan, split.validation, model.trained)
        outcome = _searched(first, rules, job.fitter, evaluator, split, cache)
        outcome = _unless_worse_by_task(outcome, first, model, recipe, evaluator, split, cache)
        del evaluator  # It holds the outputs of some candidates.
    promotion = Promotion((), outcome.best)
    if recipe.mixed_precision and first.is_quantized:
        promotion = _promoted(job, outcome.best)
    fates = scale_fates(first, promotion.candidate) if model.trained else []
    return Found(promotion, outcome.history, fates)


def _promoted(job: Job, best: Candidate) -> Promotion:
    from quantkit.methods.mixed_precision.limits import LimitEvaluator
    from quantkit.methods.mixed_precision.search import promote_listed, promote_to_limits

    if job.recipe.promoted is not None:
        return promote_listed(best, job.recipe.promoted, job.fitter, job.cache)
    assert job.judging, "limits need the report"
    labels = None if job.samples.source == "eval-dataset" else job.judging.labels
    reference = job.model.given if job.model.trained else job.graph.network
    limits = LimitEvaluator.of(reference, job.recipe, job.judging.matcher, labels, job.split)
    return promote_to_limits(best, limits, job.fitter, job.cache)


def lowered_model(job: Job, promotion: Promotion) -> Lowered:
    final = without_unit_scales(promotion.candidate)
    if job.target.rounds_twice and final.is_reconstructed and not final.model.kept_weights:
        final = away_from_ties(final, job.split.fitting)
    written = written_model(final)
    faults = check_in_onnxruntime(
        written, job.target, job.model, job.graph.equivalence, job.scratch
    )
    for fault in [] if job.judging else faults:
        log.warning("%s", fault)
    recipe = stored_recipe(job.recipe, promotion.promoted, job.scratch)
    return Lowered(
        final, written, faults, recipe, run_files(final, written, recipe, job.model, job.samples)
    )


def measured(job: Job, found: Found, lowered: Lowered) -> tuple["Report", "SampleHealth"]:
    """Return the report without its conclusions, and what the calibration samples are like."""
    from quantkit.report.build import measure_run, with_steps, with_trained_scales
    from quantkit.report.measure.looks import look_at
    from quantkit.report.measure.samples import check_samples, sample_counts

    model, samples, judging, cache = job.model, job.samples, job.judging, job.cache
    final, written, recipe = lowered.final, lowered.written, lowered.recipe
    assert judging
    looks = cache.call(look_at, samples.calibration)
    counts = sample_counts(samples, job.source.files, bool(recipe.feedback), looks)
    report = measure_run(final, written, job.graph, model, samples, counts, judging, recipe, cache)
    report = report.model_copy(update={"placement": placement_for(final, model, samples)})
    report = with_steps(report, job.graph, found.history, found.promotion.trade_off)
    if model.trained:
        report = with_trained_scales(report, found.fates, model, samples, judging, recipe)
    return report, cache.call(check_samples, final.network, final.plan, samples.calibration, looks)


def _report_files(job: Job, found: Found, lowered: Lowered) -> Files:
    from quantkit.report.advice import with_advice
    from quantkit.report.build import with_conclusions
    from quantkit.report.fixes import Advisor, GainMeasurement

    assert job.judging
    recipe, model, cache = lowered.recipe, job.model, job.cache
    report = with_conclusions(*measured(job, found, lowered), lowered.faults, recipe)
    gains = GainMeasurement.of(model.given, recipe.feedback, job.judging.matcher, job.split)
    advisor = Advisor(found.promotion.candidate, job.fitter, job.graph.network, gains, cache)
    advice = advisor.advise(report)
    return report_files(with_advice(report, advice, recipe), advice, recipe, model, cache)


def prepare_for_target(model: UserModel, recipe: Recipe, target: Target) -> PreparedGraph:
    """Prepare the graph, and refuse it if the target's toolchain would."""
    keeps_layers = bool(source_copies(model.path, target))
    graph = prepare(model.network, model.reference, recipe, target, keeps_layers)
    exempt = plan_options_for(graph.network, recipe).exempt
    refusals = all_refusals(graph.network, target, PlanOptions(exempt))
    if refusals:
        refusal = in_users_terms(refusals[0], graph.network, model.network)
        raise QuantkitError(f"{model.path}: {refusal}")
    return replace(graph, trained=model.trained)


def check_options(recipe: Recipe, datasets: Datasets, models: Sequence[Path]) -> None:
    check_destination(recipe.out, models)
    prepare_destination(recipe.out)
    if recipe.no_report and recipe.has_limit:
        raise QuantkitError("limits need the report. Remove the limits, or remove --no-report.")
    if recipe.no_labels and (recipe.labels or datasets.labels):
        raise QuantkitError("--no-labels contradicts --labels. Remove one of them.")
    if recipe.task and recipe.metric:
        raise QuantkitError("--task contradicts --metric. Remove one of them.")
    has_function = recipe.metric or callable(recipe.task) or ":" in (recipe.task or "")
    if recipe.lower_is_better and not has_function:
        raise QuantkitError(
            "--lower-is-better is for your own metric. Give --task module:function, or --metric."
        )


def _checked_judging(recipe: Recipe, model: UserModel, samples: DataSplit) -> "Judging":
    from quantkit.loading.task import load_judging
    from quantkit.report.gate import check_output_names

    judging = load_judging(recipe, model, samples)
    parts = [part.name for part in judging.task.output_parts()] if judging.task else []
    check_output_names(recipe, model.network.outputs, parts)
    return judging


def _rules(recipe: Recipe, target: Target, graph: PreparedGraph) -> Rules:
    keeps_structure = recipe.max_overhead == 0 or source_copies(model_path(recipe), target)
    return Rules(
        skipped=recipe.skip_steps,
        forbidden=STRUCTURAL_STEPS if keeps_structure else target.forbidden_steps,
        frozen=[name for name, options in recipe.tensors.items() if options.type != "float"],
        max_overhead=recipe.max_overhead,
        equivalence=graph.equivalence,
    )


def _searched(
    first: Candidate,
    rules: Rules,
    fitter: Fitter,
    evaluator: Evaluator,
    split: ValidationSplit,
    cache: Cache,
) -> Outcome:
    if not split.is_split:
        return Outcome(first, History().plus(Trial("all", note=TrialNote.TOO_FEW_SAMPLES)))
    key = "search", first, rules, fitter, split.validation
    run = search_trained if first.model.range_options.trained else search
    return cache.get(key, partial(run, first, rules, fitter, evaluator))


def _unless_worse_by_task(
    outcome: Outcome,
    first: Candidate,
    model: UserModel,
    recipe: Recipe,
    evaluator: Evaluator,
    split: ValidationSplit,
    cache: Cache,
) -> Outcome:
    """Go back to the first candidate, if the task's own metric clearly prefers it.

    The report's task is of no use here, since the report's labels may have decided which it is.
    """
    from quantkit.loading.task import example_of, task_of

    if not any(trial.kept for trial in outcome.history.trials):
        return outcome
    example = example_of(model, recipe, split.calibration.items[0])

    def is_worse() -> bool:
        # The report says what is odd about the task. The user's own metric may need labels.
        with _without_task_warnings(), suppress(QuantkitError):
            task = task_of(recipe, example)
            if task:
                return is_clearly_worse(outcome.best, first, task, evaluator, split.fitting)
        return False

    key = "worse by task", outcome.best, first, split, example, recipe.task
    is_users_code = recipe.metric or (recipe.task and recipe.task not in TASKS)  # It may change.
    goes_back = is_worse() if is_users_code else cache.get(key, is_worse)
    if goes_back:
        return Outcome(first, outcome.history.all_dropped(TrialNote.WORSE_BY_TASK))
    return outcome


@contextmanager
def _without_task_warnings() -> Iterator[None]:
    logger = logging.getLogger("quantkit.tasks")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
