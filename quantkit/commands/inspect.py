"""`quantkit inspect`: check a model's shapes, and show how one target or several would run it."""

import math
from collections import Counter
from collections.abc import Sequence

from quantkit.arrays import Array
from quantkit.backends.backend import all_refusals
from quantkit.backends.placement import placement_of, schedule_of
from quantkit.data.inputs import image_layouts
from quantkit.errors import QuantkitError, located
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import halves
from quantkit.graph.equivalence import EquivalenceCheck
from quantkit.graph.load import is_quantized
from quantkit.graph.network import Network, reads_of
from quantkit.graph.provenance import in_users_terms
from quantkit.graph.shapes import trace
from quantkit.loading.inputs import input_shapes
from quantkit.loading.model import open_model
from quantkit.loading.model_files import model_path, source_copies
from quantkit.methods.preparation import prepare
from quantkit.quant.encoding import PACKED_BITS
from quantkit.quant.lifting import lift, with_float_outputs
from quantkit.recipe import Recipe
from quantkit.report.measure.precision import float_states, layer_states, stored_layer_states
from quantkit.run.records.common import Inspection, NodeState, Placement, TargetChoice, TargetFit
from quantkit.run.written_model import input_ports, output_ports
from quantkit.targets.placement import PlannedModel, Schedule
from quantkit.targets.plan import Plan, PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import Target, load_target


def inspect(recipe: Recipe) -> Inspection:
    name, target = model_path(recipe).name, load_target(recipe.target)
    network = _traced_model(recipe)
    if is_quantized(network):
        layers = stored_layer_states(network)
        given = _describe(name, network, layers, [layer for layer in layers if layer.float_reason])
        if "target" not in recipe.model_fields_set:
            return given
        fit = _fit(network, recipe, target)
        of_fit = {"target": fit.target, "refusals": fit.refusals, "placement": fit.placement}
        return given.model_copy(update=of_fit)
    planned, refusals = _planned(network, recipe, target)
    prepared, plan = planned.network, planned.plan
    layers, floats = layer_states(prepared, plan), float_states(prepared, plan)
    of_target = {
        "target": target.name,
        "refusals": refusals,
        "chip_outputs": output_ports(halves(prepared, plan.decoded)[0]) if plan.decoded else [],
        "placement": None if refusals else _placement(network, schedule_of(planned)),
    }
    return _describe(name, network, layers, floats).model_copy(update=of_target)


def inspect_targets(recipe: Recipe, names: Sequence[str]) -> TargetChoice:
    if not names:
        raise QuantkitError("the list of targets is empty. `quantkit targets` lists them.")
    targets, network = list(map(load_target, names)), _traced_model(recipe)
    fits = [_fit(network, recipe, target) for target in targets]
    return TargetChoice(model=model_path(recipe).name, targets=fits)


def _traced_model(recipe: Recipe) -> Network:
    network = open_model(recipe, needs_weights=False)
    with located(recipe.model):
        return trace(network, input_shapes(network, recipe), recipe.max_memory)


def _in_float(given: Network, recipe: Recipe) -> Network:
    """Without samples, no quantizer is known to clip."""
    lifted = lift(with_float_outputs(given))
    new = NetworkBuilder(lifted.network)
    for node in lifted.network.nodes:
        if node.output in lifted.quantizers:
            new.op("Identity", node.inputs[0], output=node.output, name=node.name)
        else:
            new.add(node)
    return trace(new.result(), input_shapes(given, recipe), recipe.max_memory)


def _fit(network: Network, recipe: Recipe, target: Target) -> TargetFit:
    try:
        network = _in_float(network, recipe) if is_quantized(network) else network
        planned, refusals = _planned(network, recipe, target)
    except QuantkitError as error:  # The other targets may still take the model.
        return TargetFit(target=target.name, refusals=[str(error)])
    if refusals:
        return TargetFit(target=target.name, refusals=refusals)
    schedule, plan = schedule_of(planned), planned.plan
    return TargetFit(
        target=target.name,
        refusals=[],
        placement=_placement(network, schedule),
        decode_operators=sum(len(fused.nodes) for fused in plan.fused_ops if fused.in_decode),
        weight_bytes=_weight_bytes(planned.network, plan),
        time_ratio=schedule.time_ratio if schedule and _is_static(network) else None,
    )


def _planned(network: Network, recipe: Recipe, target: Target) -> tuple[PlannedModel, list[str]]:
    """Plan the model for the target, and find what the target refuses."""
    prepared, refusals = _prepared_or_refused(network, recipe, target)
    for refusal in all_refusals(prepared, target, PlanOptions()):
        refusals.append(in_users_terms(refusal, prepared, network))
    layouts = {name: image_layouts(prepared.tensors[name].shape) for name in prepared.inputs}
    images = {name: found[0] for name, found in layouts.items() if len(found) == 1}
    plan = make_plan(prepared, target, PlanOptions())
    return PlannedModel(prepared, plan, target, images), refusals


def _placement(network: Network, schedule: Schedule | None) -> Placement | None:
    """Without sizes, there is no estimate of the time."""
    placement = placement_of(schedule)
    if placement and not _is_static(network):
        return placement.model_copy(update={"npu_time_share": None})
    return placement


def _weight_bytes(network: Network, plan: Plan) -> int:
    """Count the constants in their planned types. A file also holds the graph and the scales."""
    bits = plan.constant_bits
    constants = (name for name in reads_of(network.nodes) if name in network.constants)
    arrays = {name: network.constants[name] for name in constants}
    return sum(
        array.size * _stored_bits(bits.get(name), array) // 8 for name, array in arrays.items()
    )


def _stored_bits(bits: int | None, array: Array) -> int:
    if bits is None:
        return 8 * array.itemsize
    return PACKED_BITS if bits <= PACKED_BITS else 8 * math.ceil(bits / 8)


def _is_static(network: Network) -> bool:
    return all(network.tensors[name].sizes is not None for name in network.inputs)


def _prepared_or_refused(
    network: Network, recipe: Recipe, target: Target
) -> tuple[Network, list[str]]:
    """Prepare the graph for the target.

    If the target's opset cannot express the graph, keep the graph's opset and return the reason.
    """
    no_samples = EquivalenceCheck([], [])
    keeps_layers = bool(source_copies(model_path(recipe), target))
    try:
        return prepare(network, no_samples, recipe, target, keeps_layers).network, []
    except QuantkitError as error:
        if not target.max_opset:
            raise
        any_opset = target.model_copy(update={"max_opset": None})
        return prepare(network, no_samples, recipe, any_opset, keeps_layers).network, [str(error)]


def _describe(
    model: str, network: Network, layers: list[NodeState], float_nodes: list[NodeState]
) -> Inspection:
    """Describe a model without a target."""
    sizes = {name: network.tensors[name].nbytes for name in (*network.inputs, *network.producer)}
    largest = max(sizes, key=sizes.__getitem__) if _is_static(network) else None
    return Inspection(
        model=model,
        opset=network.opset,
        quantized=is_quantized(network),
        target=None,
        inputs=input_ports(network),
        outputs=output_ports(network),
        chip_outputs=[],
        operators=dict(Counter(node.op for node in network.nodes).most_common()),
        layers=layers,
        float_nodes=float_nodes,
        refusals=[],
        largest_tensor=largest,
        largest_tensor_bytes=sizes[largest] if largest else None,
    )
