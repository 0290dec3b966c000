"""`quantkit calibrate --pipeline`: quantize the models of a program, and judge its answers."""

from collections.abc import Mapping
from dataclasses import replace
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
from quantkit.methods.candidates import Candidate
from quantkit.methods.first_candidate import with_given_ranges
from quantkit.methods.mixed_precision.search import promote_listed, search_points
from quantkit.methods.standing import Promotion
from quantkit.methods.trials import TradeOff
from quantkit.pipelines.cases import CaseSplit, read_cases
from quantkit.pipelines.judging import MOST_CHANGED, Judge, Judged, named_task, task_for
from quantkit.pipelines.program import Program
from quantkit.pipelines.promotion import Promoted, promotions_for
from quantkit.pipelines.recipes import model_recipes
from quantkit.pipelines.recording import Recording, record
from quantkit.pipelines.sharing import handover_results, shared_ranges
from quantkit.quant.lowering import lower
from quantkit.recipe import Recipe, TensorOptions
from quantkit.recipe.files import recipe_text
from quantkit.report.build import with_checks, with_conclusions
from quantkit.report.gate import check_output_names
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

CALIBRATION_CALLS, REPORT_CALLS = 256, 64  # the most that are kept of each model
PROMOTION_SAMPLES = 128  # on which mixed precision runs the program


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
    calls = _recorded(record(program, cases.calibration, most, scratch / "calls"), "calibration")
    judge, report_calls = None, None
    if not recipe.no_report:
        most = dict.fromkeys(recipes, REPORT_CALLS)
        report_calls = _recorded(
            record(program, cases.report, most, scratch / "report"), "report's"
        )
        program.check_repeats(cases.report[0], report_calls.answers[0])
        task = task or task_for(report_calls.answers)
        judge = Judge(task, cases.report, report_calls.answers, cases.digests)
        judge.judged(judge.expected)  # A metric that fails does so before the slow work.

    # 3. Observe each model, and give both ends of each handover one range.
    jobs, firsts = {}, {}
    for name, own in recipes.items():
        files = Datasets(calls.files[name], report_calls.files[name] if report_calls else None)
        with located(f"model {name!r}"):
            job = prepared_job(own.model_copy(update={"out": scratch / name}), files, launcher)
            jobs[name] = replace(job, recipe=job.recipe.model_copy(update={"out": own.out}))
            firsts[name] = first_of(job)
    _check_limited_outputs(recipe, jobs)
    for name, ranges in shared_ranges(calls.handovers, firsts).items():
        tensors = jobs[name].recipe.tensors | {n: TensorOptions(range=r) for n, r in ranges.items()}
        own = jobs[name].recipe.model_copy(update={"tensors": tensors})
        jobs[name], firsts[name] = (
            replace(jobs[name], recipe=own),
            with_given_ranges(firsts[name], ranges),
        )

    # 4. Quantize each like a single model. Mixed precision follows the program's metric.
    found = {name: best_found(job, firsts.pop(name)) for name, job in jobs.items()}
    trade_off = None
    if judge and recipe.mixed_precision:
        few = slice(0, None, -(-len(cases.calibration) // PROMOTION_SAMPLES))
        on_calibration = Judge(judge.task, cases.calibration[few], calls.answers[few])
        found, trade_off = _promoted(program, on_calibration, jobs, found, recipe)
    lowered = {name: lowered_model(job, found[name].promotion) for name, job in jobs.items()}

    # 5. Run the program on all quantized models, and on each alone.
    stored, models = _stored_recipe(recipe, scratch), {n: dict(x.files) for n, x in lowered.items()}
    top: Files = {
        folder.PIPELINE: [json_file(PipelineFile(format="quantkit.pipeline", models=[*jobs]))],
        folder.RECIPE: [recipe_text(stored, recipe.out.resolve()).encode()],
    }
    if judge:
        simulators = {name: _simulator(each.written.whole) for name, each in lowered.items()}
        alone = {
            n: judge.judged(program.answers(judge.cases, {n: x})) for n, x in simulators.items()
        }
        whole = next(iter(alone.values()))
        if len(simulators) > 1:
            whole = judge.judged(program.answers(judge.cases, simulators))
        del simulators
        reports = {n: _model_report(jobs[n], found[n], lowered[n], alone[n], cases) for n in jobs}
        for name, report in reports.items():
            models[name] |= _report_files(report, jobs[name])
        result = _result(judge, whole, alone, calls, {n: x.final for n, x in lowered.items()})
        top |= _report_files(_whole_report(reports, whole, result, trade_off, stored))
    write_run(recipe.out, top, models)


def _float_session(recipe: Recipe) -> Session:
    network = open_model(recipe)
    with located(recipe.model):
        return Session(network, provider=recipe.provider)


def _simulator(quantized: Network) -> Session:
    """A default session would fuse its operators into integer kernels, which differ by CPU."""
    return Session(with_dequantized_weights(quantized), optimize=False)


def _recorded(recording: Recording, samples: str) -> Recording:
    if idle := [name for name, files in recording.files.items() if not files]:
        raise QuantkitError(
            f"the program never called the model {idle[0]!r} on the {samples} samples. Remove "
            "that model, or give samples that need it."
        )
    return recording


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
    finals: Mapping[str, Candidate],
) -> PipelineResult:
    changes, unsampled = judge.changes(whole, alone), {"resampled_float": (), "resampled_drop": ()}
    models = [
        ModelResult(
            name=name,
            calls=calls.calls[name],
            kept_calls=len(calls.files[name]),
            alone=judged.loss.metrics[0].model_copy(update=unsampled),
        )
        for name, judged in alone.items()
    ]
    first, *others = judge.expected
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
    of_whole = recipe.model_copy(update={"max_cpu_operators": None})  # It holds for each model.
    return with_checks(report.model_copy(update={"grade": grade}), of_whole)


def _report_files(report: Report, job: Job | None = None) -> Files:
    page = report_page(report, job.cache if job else None)
    return {folder.REPORT: [json_file(report)], folder.REPORT_PAGE: [page.encode()]}
