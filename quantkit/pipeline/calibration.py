"""The main job, from a recipe to a run folder."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import onnx

from quantkit.analysis.nodes import float_states, layer_states
from quantkit.analysis.outputs import finite, measure_outputs, summarize
from quantkit.analysis.report import Record, Report, RewriteProof, Sizes, StepTrial
from quantkit.data.index import Dataset, Indexer
from quantkit.data.warnings import preprocessing_warnings
from quantkit.errors import QuantkitError
from quantkit.export import folder
from quantkit.export.encodings import encodings_file
from quantkit.graph.factors import with_factors
from quantkit.graph.load import is_quantized, stored_size
from quantkit.graph.proof import Rewrite
from quantkit.pipeline.opening import describe_inputs, model_path, open_model
from quantkit.pipeline.preparing import make_witness, prepared
from quantkit.pipeline.quantizing import quantize
from quantkit.pipeline.sampling import preflight, split, thread_count
from quantkit.recipe import Recipe
from quantkit.recipe.files import recipe_text
from quantkit.runtime import Session
from quantkit.simulate.lower import lower
from quantkit.targets.target import load_target

log = logging.getLogger(__name__)


def calibrate(recipe: Recipe, dataset: Dataset, others: Dataset | None, scratch: Path) -> None:
    """`others` are the evaluation samples. `scratch` is an empty folder for this run's use."""
    source, target = model_path(recipe), load_target(recipe.target)
    folder.check_destination(recipe.out, [source])
    original = open_model(recipe)
    if is_quantized(original):
        raise QuantkitError(
            f"{source} is already quantized. Give the float model that it came from."
        )

    samples = split(Indexer(describe_inputs(original, recipe), scratch), dataset, others, recipe)
    original = preflight(original, [*samples.calibration.items, *samples.report.items], recipe)
    samples = samples.with_threads(thread_count(original, recipe))
    warnings = list(preprocessing_warnings(samples.calibration.items[0]))
    for warning in warnings:
        log.warning("%s", warning)

    witness = make_witness(original, samples.calibration, recipe)
    network, rewrites = prepared(original, witness, recipe)
    outcome = quantize(network, target, samples.calibration, witness, recipe, scratch)
    plan, encodings = outcome.plan, outcome.best.encodings
    network = with_factors(outcome.best.network, outcome.best.factors)

    model = lower(network, encodings).to_proto()
    onnx.checker.check_model(model, full_check=True)
    simulator = Session(model, optimize=False)
    content = model.SerializeToString()
    digest = hashlib.sha256(content).hexdigest()
    files = {
        folder.QUANTIZED_MODEL: content,
        folder.FLOAT_MODEL: network.to_proto().SerializeToString(),
        folder.ENCODINGS: _json(encodings_file(network, plan, encodings, target.name, digest)),
        folder.RECIPE: recipe_text(recipe, recipe.out.resolve()).encode(),
    }
    if not recipe.no_report:
        reference = Session(original.to_proto())
        outputs = measure_outputs(reference, simulator, encodings, samples.report)
        grade, summary = summarize(outputs)
        report = Report(
            model=source.name,
            model_sha256=digest,
            target=target.name,
            observer=recipe.observer,
            effort=recipe.effort,
            grade=grade,
            summary=summary,
            outputs=outputs,
            samples=samples.counts(),
            layers=layer_states(plan),
            float_nodes=float_states(plan),
            sizes=Sizes(float_bytes=stored_size(source), quantized_bytes=len(content)),
            rewrites=_proofs([*rewrites, *outcome.rewrites]),
            steps=[StepTrial(**asdict(trial)) for trial in outcome.trials],
            warnings=warnings,
        )
        files[folder.REPORT] = _json(report)
    folder.write_folder(recipe.out, files)


def _json(record: Record) -> bytes:
    return record.model_dump_json(indent=1).encode() + b"\n"


def _proofs(rewrites: Sequence[Rewrite]) -> list[RewriteProof]:
    return [
        RewriteProof(
            **asdict(r) | {"sqnr_db": finite(r.sqnr_db), "worst_error": finite(r.worst_error)}
        )
        for r in rewrites
    ]
