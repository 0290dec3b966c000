"""The main job, from a recipe to a run folder."""

import hashlib
from pathlib import Path

import onnx

from quantkit.analysis.records import Record
from quantkit.data.index import Dataset
from quantkit.errors import QuantkitError
from quantkit.exports import folder
from quantkit.exports.encodings import encodings_file
from quantkit.exports.swap import prepare_place
from quantkit.graph.factors import with_factors
from quantkit.graph.load import is_quantized
from quantkit.graph.side_files import model_files
from quantkit.importers import source_files
from quantkit.pipeline.opening import describe_inputs, model_path, open_model
from quantkit.pipeline.preparing import make_witness, prepared, returns_to_ncnn
from quantkit.pipeline.promoting import check_promotion
from quantkit.pipeline.quantizing import quantize
from quantkit.pipeline.reporting import Reporter, Written
from quantkit.pipeline.sampling import preflight, read_samples, thread_count, warn_of_preprocessing
from quantkit.recipe import Limits, Recipe
from quantkit.recipe.files import recipe_text
from quantkit.simulate.lower import lower
from quantkit.targets.refusals import refusals
from quantkit.targets.target import load_target


def calibrate(recipe: Recipe, dataset: Dataset, others: Dataset | None, scratch: Path) -> None:
    """`others` are the evaluation samples. `scratch` is an empty folder for this run's use."""
    source, target = model_path(recipe), load_target(recipe.target)
    folder.check_destination(recipe.out, [source])
    prepare_place(recipe.out)
    if recipe.no_report and recipe.given().keys() & Limits.model_fields:
        raise QuantkitError("limits are checked against the report. Drop them, or --no-report.")
    check_promotion(recipe, target)
    original = open_model(recipe)
    if is_quantized(original):
        raise QuantkitError(f"{source} is already quantized. Give the float model instead.")

    inputs = describe_inputs(original, recipe)
    samples = read_samples(original, inputs, (dataset, others), recipe, scratch)
    original = preflight(
        original, [*samples.calibration.items, *samples.report.items], recipe, target.static_shapes
    )
    samples = samples.with_threads(thread_count(original, recipe))
    warnings = warn_of_preprocessing(samples.calibration.items[0])
    witness = make_witness(original, samples.calibration, recipe)
    reporter = None if recipe.no_report else Reporter(original, inputs, samples, witness, recipe)

    ready = prepared(original, witness, recipe, target)
    for refusal in refusals(ready.network, target):
        raise QuantkitError(f"{source}: {refusal}")
    scoring = reporter.calibration_scoring if reporter and recipe.max_drop is not None else None
    outcome = quantize(ready, target, samples.calibration, scoring, recipe, scratch)
    if recipe.mixed_precision:
        recipe = recipe.model_copy(update={"promoted": outcome.promoted})
    network = with_factors(outcome.best.network, outcome.best.factors)
    model = lower(network, outcome.best.encodings)
    onnx.checker.check_model(model.to_proto(apart=model.weights), full_check=True)

    files = model_files(model, folder.QUANTIZED_MODEL)
    pieces, digest = [piece for content in files.values() for piece in content], hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    settings = recipe_text(recipe, recipe.out.resolve())
    written = Written(sum(map(len, pieces)), digest.hexdigest(), target.name, settings)
    encodings = encodings_file(
        network, outcome.plan, outcome.best.encodings, target, written.sha256
    )
    files |= model_files(network, folder.FLOAT_MODEL)
    files |= {folder.ENCODINGS: [_json(encodings)], folder.RECIPE: [settings.encode()]}
    if returns_to_ncnn(recipe, target):
        own = zip((folder.FLOAT_PARAM, folder.FLOAT_BIN), source_files(source), strict=True)
        files |= {name: [path.read_bytes()] for name, path in own}
    if reporter:
        from quantkit.report.html import report_page  # matplotlib is slow to import

        report = reporter.report(outcome, written, ready.rewrites, warnings)
        files[folder.REPORT] = [_json(report)]
        files[folder.REPORT_PAGE] = [report_page(report).encode()]
    folder.write_folder(recipe.out, files)


def _json(record: Record) -> bytes:
    return record.model_dump_json(indent=1).encode() + b"\n"
