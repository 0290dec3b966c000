"""The files of a new run folder, and the check of its model in onnxruntime."""

from pathlib import Path

from quantkit.backends.checks import ENOUGH_DB, worst_db
from quantkit.backends.placement import placement_of, schedule_of
from quantkit.data.inputs import Input
from quantkit.data.sample import with_resolved_defaults
from quantkit.engine.cache import Cache
from quantkit.engine.matching import OutputMatcher
from quantkit.errors import QuantkitError
from quantkit.files.folders import Pieces, write_files
from quantkit.files.paths import escaped
from quantkit.files.structured import json_file
from quantkit.graph.equivalence import EquivalenceCheck
from quantkit.graph.session import Session, run_with_defaults
from quantkit.graph.storage import model_files
from quantkit.loading.model import UserModel
from quantkit.loading.model_files import is_in_memory, model_path, source_copies
from quantkit.loading.samples import DataSplit
from quantkit.methods.candidates import Candidate
from quantkit.recipe import Recipe
from quantkit.recipe.files import recipe_text
from quantkit.report.advice import Advice, fixed_recipe
from quantkit.report.measure.precision import float_states
from quantkit.report.sentences import float_tensor_reasons
from quantkit.run import folder
from quantkit.run.folder import QUANTIZED_MODEL
from quantkit.run.inputs_file import chosen_inputs, inputs_file
from quantkit.run.records.common import Finding, Placement
from quantkit.run.records.report import Report
from quantkit.run.stored import FedInput, SamplesFile, encodings_file
from quantkit.run.written_model import Files, WrittenModel
from quantkit.targets.placement import PlannedModel
from quantkit.targets.target import Target

# Integer kernels round some values differently, which on a few samples can cost a few dB.
NOTABLE_LOSS_DB = 10


def check_in_onnxruntime(
    written: WrittenModel,
    target: Target,
    model: UserModel,
    reference: EquivalenceCheck,
    scratch: Path,
) -> list[Finding]:
    """Refuse a file that a default session cannot load or run.

    Other results are a finding, which the user must weigh: integer kernels differ from CPU to CPU.
    """
    if not target.runs_in_onnxruntime:
        return []
    feeds, expected = reference.feeds, reference.expected
    chip_feeds = [{name: feed[name] for name in written.chip.inputs} for feed in feeds]
    write_files(scratch, written.files)
    try:
        optimized = run_with_defaults(scratch / QUANTIZED_MODEL, chip_feeds)
    except QuantkitError as error:
        raise QuantkitError(
            f"{model.path}: the quantized model fails in onnxruntime with its default "
            f"optimizations, so it was not written: {error}. Leave the layers next to that node "
            "in float with --keep-float."
        ) from error
    simulated = list(map(Session(written.chip, optimize=False).run, feeds))
    names = [n for n, a in optimized[0].items() if a.dtype.kind == "f" and n in expected[0]]
    expected = [{name: each[name] for name in names} for each in expected]
    if not names:
        return []
    matcher = OutputMatcher.of(model.network, feeds)
    optimized_db, simulated_db = (
        worst_db(*zip(*map(matcher.matched, expected, outputs), strict=True))
        for outputs in (optimized, simulated)
    )
    if optimized_db >= min(simulated_db, ENOUGH_DB) - NOTABLE_LOSS_DB:
        return []
    finding = Finding(
        kind="runtime",
        cause="With onnxruntime's optimizations, the model is much worse on this CPU than the "
        "report's figures.",
        evidence=f"It has {optimized_db:.0f} dB on this CPU, and not {simulated_db:.0f} dB.",
        mend="Without VNNI, weights of 8 bits can saturate. Use --target onnxruntime, or "
        "calibrate on a CPU like the one that will run the model.",
    )
    return [finding]


def placement_for(candidate: Candidate, model: UserModel, samples: DataSplit) -> Placement | None:
    """Predict what runs where, in the file that an export of this run will write."""
    inputs = _fed_inputs(model, samples)
    images = {each.name: each.layout for each in inputs if each.layout and each.takes_images}
    target, encodings = candidate.model.target, candidate.encodings
    planned = PlannedModel(candidate.network, candidate.plan, target, images, encodings)
    return placement_of(schedule_of(planned))


def stored_recipe(recipe: Recipe, promoted: tuple[str, ...], scratch: Path) -> Recipe:
    """Return the recipe that repeats the run without searching for the promoted tensors."""
    if recipe.mixed_precision:
        recipe = recipe.model_copy(update={"promoted": promoted})
    if is_in_memory(model_path(recipe), scratch):
        recipe = recipe.model_copy(update={"model": None})
    return recipe


def run_files(
    candidate: Candidate,
    written: WrittenModel,
    recipe: Recipe,
    model: UserModel,
    samples: DataSplit,
) -> Files:
    """Return all files but those of the report."""
    target, network = candidate.model.target, written.float_network
    states = [] if target.float_operators else float_states(candidate.network, candidate.plan)
    encodings = encodings_file(
        network,
        candidate.plan,
        candidate.encodings,
        candidate.model.lineage.replaced,
        target,
        written.sha256,
        float_tensor_reasons(candidate.plan, candidate.encodings),
        [state for state in states if not state.in_decode],
        written.decode_record,
    )
    files = {**written.files, **model_files(network, folder.FLOAT_MODEL)}
    files[folder.RECIPE] = _toml(recipe)
    files |= _sample_files(model, samples, target, has_report=not recipe.no_report)
    files[folder.ENCODINGS] = [json_file(encodings)]
    for name, path in source_copies(model.path, target).items():
        files[name] = [path.read_bytes()]
    return files


def report_files(
    report: Report, advice: Advice, recipe: Recipe, model: UserModel, cache: Cache
) -> Files:
    from quantkit.report.views.html import report_page  # Jinja is slow to import.

    fixed = fixed_recipe(recipe, report, advice, len(model.inputs))
    files = {folder.FIX: _toml(fixed)} if fixed else {}
    files[folder.REPORT] = [json_file(report)]
    files[folder.REPORT_PAGE] = [report_page(report, cache).encode()]
    return files


def _sample_files(model: UserModel, samples: DataSplit, target: Target, has_report: bool) -> Files:
    calibration, report = samples.calibration, samples.report
    inputs = _fed_inputs(model, samples)
    record = SamplesFile(
        inputs=[FedInput.of(each, model.network.tensors[each.name].sizes or ()) for each in inputs],
        calibration=calibration.digests,
        report=report.digests if has_report else [],
    )
    files: Files = {}
    if target.export_formats:  # Other runs have no use for the user's data.
        # The report's list comes first, and so gives the shape at which a model is exported.
        others = samples.dataset if samples.source == "eval-dataset" else ()
        kept = chosen_inputs(
            [each.as_input() for each in record.inputs], [*samples.listed, *others]
        )
        record = record.model_copy(update={"kept": [escaped(name) for name in kept.names]})
        if kept.feeds:
            files[folder.INPUTS] = [inputs_file(kept)]
    return files | {folder.SAMPLES: [json_file(record)]}


def _fed_inputs(model: UserModel, samples: DataSplit) -> list[Input]:
    firsts = [samples.calibration.items[0], samples.report.items[0]]
    return with_resolved_defaults(model.inputs, firsts)


def _toml(recipe: Recipe) -> Pieces:
    return [recipe_text(recipe, recipe.out.resolve()).encode()]
