"""`quantkit calibrate --pipeline`: quantize the models of a program, and judge its answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.commands.calibrate import (
    Found,
    Job,
    Lowered,
    best_found,
    check_options,
    first_of,
    lowered_model,
    measured,
    prepared_job,
)
from quantkit.data.datasets import Datasets
from quantkit.engine.workers.launcher import Launcher
from quantkit.errors import QuantkitError, located
from quantkit.files.structured import json_file
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.graph.storage import with_dequantized_weights
from quantkit.loading.model import open_model
from quantkit.loading.model_files import is_in_memory, model_path
from quantkit.methods.first_candidate import with_given_ranges
from quantkit.methods.mixed_precision.search import promote_listed, search_points
from quantkit.methods.standing import Promotion
from quantkit.methods.trials import TradeOff
from quantkit.pipelines.cases import Case, CaseSplit, read_cases
from quantkit.pipelines.judging import MOST_CHANGED, Judge, Judged, named_task, task_for
from quantkit.pipelines.program import Program
from quantkit.pipelines.promotion import Promoted, promotions_for
from quantkit.pipelines.recipes import model_recipes
from quantkit.pipelines.recording import Recording, check_repeats, naming_calls, record
from quantkit.pipelines.sharing import handover_results, shared_ranges
from quantkit.quant.lowering import lower
from quantkit.quant.observers import Range
from quantkit.recipe import PER_MODEL, Recipe, TensorOptions
from quantkit.recipe.files import recipe_text
from quantkit.report.build import with_checks, with_conclusions
from quantkit.report.gate import check_limits, check_output_names
from quantkit.report.grades import grade_of
from quantkit.report.pipeline import joined_report
from quantkit.report.views.html import report_page
from quantkit.run import folder
from quantkit.run.destination import write_run
from quantkit.run.records.pipeline import ModelResult, PipelineFile, PipelineResult
from quantkit.run.records.report import Report
from quantkit.run.written_model import Files
from quantkit.tasks.answers import is_same
from quantkit.tasks.results import MetricLoss
from quantkit.tasks.task import Task

CALIBRATION_CALLS, REPORT_CALLS = 256, 64  # the most that are kept of each model
PROMOTION_SAMPLES = 128  # on which mixed precision runs the program


@dataclass(frozen=True)
class _Jury:
    """What measures the quantized program."""

    judge: Judge  # on the report's samples
    calls: Recording  # on those too
    for_promotion: Judge | None  # on some calibration samples, with --mixed-precision


def calibrate_pipeline(recipe: Recipe, datasets: Datasets, launcher: Launcher) -> None:
    # 1. Read what the user gave.
    recipes, scratch = model_recipes(recipe), launcher.scratch
    check_options(recipe, datasets, [model_path(own) for own in recipes.values()])
    assert recipe.pipeline
    floats = {name: _float_session(own) for name, own in recipes.items()}
    program, cases = Program.of(recipe.pipeline, floats), read_cases(datasets, recipe)
    task = None if recipe.no_report else named_task(recipe)

    # 2. Run the float program, and keep some calls of each model.
    most = {name: own.max_samples or CALIBRATION_CALLS for name, own in recipes.items()}
    calls = _recorded(program, cases.calibration, most, scratch / "calibration")
    jury = None if recipe.no_report else _jury(program, task, cases, calls, recipe, scratch)

    # 3. Observe each model, and give both ends of each handover one range.
    jobs, firsts = {}, {}
    for name, own in recipes.items():
        files = Datasets(calls.files[name], jury.calls.files[name] if jury else None)
        with located(f"model {name!r}"), naming_calls(scratch):
            # With the real --out, a checkpoint would be written into the earlier run.
            job = prepared_job(own.model_copy(update={"out": scratch / name}), files, launcher)
            jobs[name], firsts[name] = _with_options(job, out=own.out), first_of(job)
    _check_limited_outputs(recipe, jobs)
    for name, ranges in shared_ranges(calls.handovers, firsts).items():
        jobs[name] = _with_ranges(jobs[name], ranges)
        firsts[name] = with_given_ranges(firsts[name], ranges)

    # 4. Quantize each like a single model. Mixed precision follows the program's metric.
    found, trade_off = {name: best_found(job, firsts.pop(name)) for name, job in jobs.items()}, None
    if jury and jury.for_promotion:
        found, trade_off = _promoted(program, jury.for_promotion, jobs, found, recipe)
    lowered = {name: lowered_model(job, found[name].promotion) for name, job in jobs.items()}
    stored = _stored_recipe(recipe, scratch)
    models = {name: dict(each.files) for name, each in lowered.items()}
    top: Files = {
        folder.PIPELINE: [json_file(PipelineFile(format="quantkit.pipeline", models=[*jobs]))],
        folder.RECIPE: [recipe_text(stored, recipe.out.resolve()).encode()],
    }

    # 5. Run the program on all quantized models, and on each alone.
    if jury:
        whole, alone = _judged(program, jury.judge, lowered)
        reports = {}
        for name, job in jobs.items():
            reports[name] = _model_report(job, found[name], lowered[name], alone[name], cases)
            models[name] |= _report_files(reports[name], job)
        result = _result(jury.judge, whole, alone, calls, lowered)
        report = _whole_report(reports, whole, result, trade_off, stored)
        top |= _report_files(_with_checks_of_models(report, reports, recipes))
    write_run(recipe.out, top, models)


def _float_session(recipe: Recipe) -> Session:
    network = open_model(recipe)
    with located(recipe.model):
        return Session(network, provider=recipe.provider)


def _simulator(quantized: Network) -> Session:
    """A default session would fuse its operators into integer kernels, which differ by CPU."""
    return Session(with_dequantized_weights(quantized), optimize=False)


def _recorded(
    program: Program, cases: Sequence[Case], most_calls: Mapping[str, int], place: Path
) -> Recording:
    """The name of the `place` says which samples these are."""
    recording = record(program, cases, most_calls, place)
    if idle := [name for name, files in recording.files.items() if not files]:
        raise QuantkitError(
            f"the program never called the model {idle[0]!r} on the {place.name} samples. Remove "
            "that model, give samples that need it, or turn off the program's cache of results."
        )
    return recording


def _jury(
    program: Program,
    task: Task | None,
    cases: CaseSplit,
    calls: Recording,
    recipe: Recipe,
    scratch: Path,
) -> _Jury:
    """Score the float program, so that a metric that fails does so before the slow work."""
    most = dict.fromkeys(program.models, REPORT_CALLS)
    own = _recorded(program, cases.report, most, scratch / "evaluation")
    check_repeats(program, cases.report, own)
    judge = Judge(task or task_for(own.answers), cases.report, own.answers, cases.digests)
    judge.judged(judge.expected)
    if not recipe.mixed_precision:
        return _Jury(judge, own, None)
    few = slice(None, None, math.ceil(len(cases.calibration) / PROMOTION_SAMPLES))
    for_promotion = Judge(judge.task, cases.calibration[few], calls.answers[few])
    with located("--mixed-precision, on the samples of --dataset"):
        for_promotion.judged(for_promotion.expected)
    return _Jury(judge, own, for_promotion)


def _with_options(job: Job, **options: object) -> Job:
    return replace(job, recipe=job.recipe.model_copy(update=options))


def _with_ranges(job: Job, ranges: Mapping[str, Range]) -> Job:
    """No rewrite touches a tensor whose range the recipe gives."""
    given = {name: TensorOptions(range=each) for name, each in ranges.items()}
    return _with_options(job, tensors=job.recipe.tensors | given)


def _judged(
    program: Program, judge: Judge, lowered: Mapping[str, Lowered]
) -> tuple[Judged, dict[str, Judged]]:
    """Return the answers with all models quantized, and with each one alone."""
    simulators = {name: _simulator(each.written.whole) for name, each in lowered.items()}

    def judged(*names: str) -> Judged:
        return judge.judged(program.answers(judge.cases, {n: simulators[n] for n in names}))

    alone = {name: judged(name) for name in simulators}
    return judged(*simulators) if len(alone) > 1 else next(iter(alone.values())), alone


def _check_limited_outputs(recipe: Recipe, jobs: Mapping[str, Job]) -> None:
    outputs = [f"{name}/{each}" for name, job in jobs.items() for each in job.model.network.outputs]
    tasks = [job.judging.task for job in jobs.values() if job.judging and job.judging.task]
    check_output_names(
        recipe, outputs, [part.name for task in tasks for part in task.output_parts()]
    )


def _promoted(
    program: Program,
    judge: Judge,
    jobs: Mapping[str, Job],
    found: Mapping[str, Found],
    recipe: Recipe,
) -> tuple[dict[str, Found], TradeOff]:
    bests = {name: each.promotion.candidate for name, each in found.items()}
    # Two tries in a row often promote the same tensors of a model.
    last = {name: Promotion((), best) for name, best in bests.items()}

    def promote(promoted: Promoted) -> dict[str, Promotion]:
        for name, tensors in promoted.items():
            if last[name].promoted != tensors:
                job = jobs[name]
                last[name] = promote_listed(bests[name], tensors, job.fitter, job.cache)
        return {name: last[name] for name in promoted}

    def measure(promoted: Promoted) -> MetricLoss:
        candidates = {name: each.candidate for name, each in promote(promoted).items()}
        sessions = {n: _simulator(lower(x.network, x.encodings)) for n, x in candidates.items()}
        return judge.judged(program.answers(judge.cases, sessions)).loss.metrics[0]

    orders = {
        name: search_points(best, jobs[name].fitter.sensitivity_of(best), None)
        for name, best in bests.items()
        if best.is_quantized
    }
    drops = {name: measure({name: ()}).drop or 0 if len(orders) > 1 else 1 for name in orders}
    assert recipe.max_drop is not None
    promoted, trade_off = promotions_for(orders, drops, measure, recipe.max_drop)
    chosen = {n: replace(found[n], promotion=each) for n, each in promote(promoted).items()}
    return {**found, **chosen}, trade_off


def _stored_recipe(recipe: Recipe, scratch: Path) -> Recipe:
    """A model that was given in Python has no file to name."""
    models = {
        name: {k: v for k, v in own.items() if k != "model" or not is_in_memory(v, scratch)}
        for name, own in recipe.models.items()
    }
    return recipe.model_copy(update={"models": models})


def _model_report(
    job: Job, found: Found, lowered: Lowered, alone: Judged, cases: CaseSplit
) -> Report:
    """Its tensors are measured on the recorded calls, but its decision is the program's."""
    report, health = measured(job, found, lowered)
    described = report.task.postprocessing if report.task else None
    task = alone.loss.model_copy(update={"program": "this model", "postprocessing": described})
    grade = grade_of(report.outputs, task, cases.counts.distinct)
    fields = {"task": task, "grade": grade, "samples": cases.counts, "sample_scores": alone.scores}
    health = health.model_copy(update={"duplicates": [], "blank": []})  # Calls may well repeat.
    return with_conclusions(
        report.model_copy(update=fields), health, lowered.faults, lowered.recipe
    )


def _result(
    judge: Judge,
    whole: Judged,
    alone: Mapping[str, Judged],
    calls: Recording,
    lowered: Mapping[str, Lowered],
) -> PipelineResult:
    changes, unsampled = judge.changes(whole, alone), {"resampled_float": (), "resampled_drop": ()}
    models = [
        ModelResult(
            name=name,
            calls=sum(calls.calls[name]),
            kept_calls=len(calls.files[name]),
            alone=judged.loss.metrics[0].model_copy(update=unsampled),
        )
        for name, judged in alone.items()
    ]
    first, *others = judge.expected
    finals = {name: each.final for name, each in lowered.items()}
    return PipelineResult(
        models=models,
        handovers=handover_results(calls.handovers, finals),
        changed_count=len(changes),
        changed=changes[:MOST_CHANGED],
        has_one_answer=bool(others) and all(is_same(first, other) for other in others),
    )


def _whole_report(
    reports: Mapping[str, Report],
    whole: Judged,
    result: PipelineResult,
    trade_off: TradeOff | None,
    recipe: Recipe,
) -> Report:
    report = joined_report(
        reports,
        task=whole.loss.model_copy(update={"program": "all models", "postprocessing": None}),
        sample_scores=whole.scores,
        pipeline=result,
        trade_off=trade_off,
        effort=recipe.effort,
        recipe=recipe_text(recipe, recipe.out.resolve()),
    )
    grade = grade_of(report.outputs, report.task, report.samples.distinct)
    of_whole = recipe.model_copy(update=dict.fromkeys(PER_MODEL))
    return with_checks(report.model_copy(update={"grade": grade}), of_whole)


def _with_checks_of_models(
    whole: Report, reports: Mapping[str, Report], recipes: Mapping[str, Recipe]
) -> Report:
    checks = list(whole.checks)
    for name, report in reports.items():
        limits = recipes[name].model_copy(update={"max_sram": None})  # It needs an export.
        checks += (check.of_model(name) for check in check_limits(report, limits))
    return whole.model_copy(update={"checks": checks})


def _report_files(report: Report, job: Job | None = None) -> Files:
    page = report_page(report, job.cache if job else None)
    return {folder.REPORT: [json_file(report)], folder.REPORT_PAGE: [page.encode()]}
