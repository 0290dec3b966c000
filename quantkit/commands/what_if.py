"""`Run.what_if`: measure a stored model with some tensors in float, or with other ranges."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import tomli

from quantkit.data.datasets import Dataset, Datasets, for_evaluation
from quantkit.data.kinds import kinds_for
from quantkit.engine.workers.launcher import Launcher
from quantkit.errors import QuantkitError, suggestion
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.table import FloatReason
from quantkit.graph.provenance import stored_factors, stored_provenance
from quantkit.graph.shapes import trace_with_ranks
from quantkit.loading.inputs import describe_inputs
from quantkit.loading.model import UserModel, load_with_samples
from quantkit.loading.model_files import read_model
from quantkit.loading.samples import DataSplit, evaluation_limit
from quantkit.loading.task import load_judging
from quantkit.methods.candidates import Lineage
from quantkit.methods.rewrites.rewriting import carried_over
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.quant.lowering import lower
from quantkit.recipe import Recipe
from quantkit.report.measure.outputs import measure_outputs, output_encodings
from quantkit.run.folder import FLOAT_MODEL
from quantkit.run.records.report import LayerLoss, Report
from quantkit.run.records.results import Outcome, WhatIf
from quantkit.run.stored import StoredRun, check_unchanged
from quantkit.run.stored_model import stored_encodings, stored_fused_ops
from quantkit.targets.cost import share_in_8_bits
from quantkit.targets.float_fallback import requested
from quantkit.targets.plan import Exempt, Plan, PlanOptions
from quantkit.targets.planner import make_plan

log = logging.getLogger(__name__)


def what_if(
    run: StoredRun, change: Recipe, dataset: Dataset | None, samples: int, launcher: Launcher
) -> WhatIf:
    """Measure the run's model without and with the `keep_float` and `tensors` of `change`."""
    report = run.report
    if report is None:
        raise QuantkitError(f"{run.folder} has no report. Calibrate without no_report.")
    if not (change.keep_float or change.tensors):
        raise QuantkitError("nothing was changed. Give keep_float or tensors.")
    check_unchanged(run)
    recipe, model, split = _loaded(run, report, dataset, launcher)
    few = split.report.first(samples) if recipe.feedback else split.report.split(samples)[0]
    shapes = {name: model.network.tensors[name].shape or () for name in model.network.inputs}
    network = trace_with_ranks(model.network, shapes, model.reference.feeds[0])
    options = _measured_options(run, report, network)
    exempt = {**options.exempt, **_exemptions(run, report, network, change)}
    # Both are planned anew, so that they differ only by the change.
    old_plan = make_plan(network, run.encodings.target, options)
    new_plan = make_plan(network, run.encodings.target, replace(options, exempt=exempt))
    old = stored_encodings(run)
    freed = _quantized_names(old_plan) - _quantized_names(new_plan)
    ranges = _with_ranges(network, new_plan, old, change)
    new = old.only({*old.tensors, *old.constants} - freed) | ranges
    changed = sorted(freed | ranges.tensors.keys())
    if not changed:
        log.warning(
            "The change frees no tensor, so the outputs stay the same. Each tensor that it reaches "
            "is in float already, or is quantized for a neighbouring node."
        )
    judging = load_judging(recipe, model, replace(split, report=few))

    def outcome(plan: Plan, encodings: Encodings) -> Outcome:
        quantized, ports = lower(network, encodings), output_encodings(network, encodings)
        measured = measure_outputs(model.network, few, recipe.feedback, judging, quantized, ports)
        share = share_in_8_bits(network, plan)
        return Outcome(outputs=measured.outputs, task=measured.task, share_in_8_bits=share)

    return WhatIf(
        samples=len(few),
        changed=changed,
        before=outcome(old_plan, old),
        after=outcome(new_plan, new),
    )


def _loaded(
    run: StoredRun, report: Report, dataset: Dataset | None, launcher: Launcher
) -> tuple[Recipe, UserModel, DataSplit]:
    """Open the run's own float graph, with the report's samples or with `dataset`."""
    own: dict[str, Any] = {"model": run.folder / FLOAT_MODEL, "outputs": (), "max_drop": None}
    kinds = kinds_for(
        describe_inputs(read_model(own["model"], {}, needs_weights=False), run.recipe)
    )
    if dataset is None:
        counts, dataset = report.samples, run.recipe.dataset
        own["holdout"] = counts.report * (counts.source == "held-out")
        if counts.source == "eval-dataset":
            given = run.recipe.eval_dataset or (dataset if counts.subset else None)
            dataset = given and for_evaluation(given, kinds)
            own["max_samples"] = evaluation_limit(dataset, run.recipe)
    else:  # The run's labels are those of other samples.
        own |= {"holdout": 0, "labels": None}
        dataset = for_evaluation(dataset, kinds)
    if dataset is None:
        raise QuantkitError("the run's samples were given in Python. Give them again as `dataset`.")
    recipe = run.recipe.model_copy(update=own)
    return load_with_samples(
        recipe, run.encodings.target, Datasets(dataset), launcher, is_stored=True
    )


def _measured_options(run: StoredRun, report: Report, network: Network) -> PlanOptions:
    """Return the options that keep the stored plan's float operators and promoted tensors."""
    in_float = [fused for fused in stored_fused_ops(run, network) if fused.float_reason]
    exempt: Exempt = {node: FloatReason.REQUESTED for fused in in_float for node in fused.nodes}
    lineage = _lineage(run)
    # The list in recipe.toml may have been edited for a next run.
    listed = tomli.loads(report.recipe).get("promoted", ())
    promoted = [new for name in listed for new in lineage.current_names(name)]
    promotion = run.recipe.mixed_precision or "float"
    return PlanOptions(exempt, promotion, frozenset(promoted), run.recipe.feedback)


def _lineage(run: StoredRun) -> Lineage:
    tensors = run.encodings.tensors
    return Lineage({name: entry.parts for name, entry in tensors.items() if entry.parts})


def _exemptions(run: StoredRun, report: Report, network: Network, change: Recipe) -> Exempt:
    """Return what the change keeps in float. A split tensor or layer stands for all its parts."""
    lineage = _lineage(run)
    node_names = {node.name for node in network.nodes}
    rewritten = [row for row in report.layers if row.parts > 1 or row.name not in node_names]
    by_type = [name for name, options in change.tensors.items() if options.type == "float"]
    former_names = [*lineage.replaced, *(layer.name for layer in rewritten)]
    asked = requested(network, [*change.keep_float, *by_type], also=former_names)
    exempt = dict(carried_over(asked, network, lineage))
    for layer in rewritten:
        if layer.name in asked:
            exempt |= dict.fromkeys(_parts_of(layer, network), FloatReason.REQUESTED)
    return exempt


def _parts_of(layer: LayerLoss, network: Network) -> list[Node]:
    """A rewrite names the nodes that replace a layer after that layer, or else after its output."""
    by_name = [node for node in network.nodes if node.name.startswith(f"{layer.name}__")]
    return by_name or [
        node for node in network.nodes if node.output.startswith(f"{layer.output}__")
    ]


def _quantized_names(plan: Plan) -> set[str]:
    names = {name for group in plan.groups for name in (*group.tensors, *group.constants)}
    return names | {name for layer in plan.layers for name in (layer.weight, layer.bias) if name}


def _with_ranges(network: Network, plan: Plan, old: Encodings, change: Recipe) -> Encodings:
    """Return the new encodings of the tensors with a given range, and of those that share them."""
    provenance = stored_provenance(network)
    altered = {*stored_factors(network), *provenance.parts(), *provenance.rotated}
    groups = {name: group for group in plan.groups for name in group.tensors}
    tensors: dict[str, Encoding] = {}
    for name, options in change.tensors.items():
        if not options.range:
            continue
        if name in altered:
            raise QuantkitError(
                f"{name!r} was equalized, split or rotated, so a range for its original values "
                "needs a new calibration."
            )
        if name not in groups or name not in old.tensors:
            raise QuantkitError(f"{name!r} is not a quantized tensor.{suggestion(name, groups)}")
        stored = old.tensors[name]
        spec = groups[name].spec.promoted(stored.bits or np.iinfo(stored.dtype).bits)
        tensors |= dict.fromkeys(groups[name].tensors, spec.encoding(*options.range))
    return Encodings(tensors)
