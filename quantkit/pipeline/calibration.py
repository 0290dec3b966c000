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
from quantkit.graph.side_files import model_files
from quantkit.importers import source_files
from quantkit.parallel import Executor
from quantkit.pipeline.observing import checkpoint_of
from quantkit.pipeline.opening import model_path
from quantkit.pipeline.preparing import returns_to_ncnn
from quantkit.pipeline.promoting import check_promotion
from quantkit.pipeline.quantizing import quantize
from quantkit.pipeline.starting import start
from quantkit.recipe import Limits, Recipe
from quantkit.recipe.files import recipe_text
from quantkit.simulate.lower import lower
from quantkit.targets.target import load_target


def calibrate(
    recipe: Recipe,
    datasets: tuple[Dataset, Dataset | None],
    cluster: Executor | None,
    scratch: Path,
) -> None:
    source, target = model_path(recipe), load_target(recipe.target)
    folder.check_destination(recipe.out, [source])
    prepare_place(recipe.out)
    if recipe.no_report and recipe.given().keys() & Limits.model_fields:
        raise QuantkitError("limits are checked against the report. Drop them, or --no-report.")
    check_promotion(recipe, target)
    job = start(recipe, target, datasets, cluster, scratch)
    reporter = None
    if not recipe.no_report:
        from quantkit.pipeline.reporting import Reporter  # Its imports take a while.

        reporter = Reporter(job)

    scoring = reporter.calibration_scoring if reporter and recipe.max_drop is not None else None
    outcome = quantize(job, scoring, scratch)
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
    encodings = encodings_file(
        network, outcome.plan, outcome.best.encodings, target, digest.hexdigest()
    )
    files |= model_files(network, folder.FLOAT_MODEL)
    files |= {folder.ENCODINGS: [_json(encodings)], folder.RECIPE: [settings.encode()]}
    if returns_to_ncnn(recipe, target):
        own = zip((folder.FLOAT_PARAM, folder.FLOAT_BIN), source_files(source), strict=True)
        files |= {name: [path.read_bytes()] for name, path in own}
    if reporter:
        from quantkit.report.html import report_page  # matplotlib is slow to import

        report = reporter.report(outcome, sum(map(len, pieces)), digest.hexdigest(), settings)
        files[folder.REPORT] = [_json(report)]
        files[folder.REPORT_PAGE] = [report_page(report).encode()]
    folder.write_folder(recipe.out, files)
    checkpoint_of(recipe).unlink(missing_ok=True)


def _json(record: Record) -> bytes:
    return record.model_dump_json(indent=1).encode() + b"\n"
