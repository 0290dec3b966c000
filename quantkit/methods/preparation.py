"""Rewrite the user's model into the float graph that is quantized."""

from dataclasses import dataclass, field

from quantkit.errors import QuantkitError, located
from quantkit.graph.cut import fix_declarations, pin_shapes
from quantkit.graph.equivalence import EquivalenceCheck, Rewrite
from quantkit.graph.network import Network
from quantkit.graph.opsets import newest_runnable, with_ir_at_most
from quantkit.graph.passes.cleanup import unshare_inputs
from quantkit.graph.passes.folding import fold_batch_norm
from quantkit.graph.passes.prepare import PASSES, Passes, Preparation
from quantkit.graph.passes.spellings import add_norm_scales
from quantkit.graph.queries import NORM_OPERATORS
from quantkit.graph.shapes import trace, trace_with_ranks
from quantkit.quant.trained import TrainedScales
from quantkit.recipe import Recipe
from quantkit.targets.decode import with_output_copies
from quantkit.targets.float_fallback import requested
from quantkit.targets.passes import passes_of
from quantkit.targets.passes.conv1d_as_2d import conv1d_as_2d
from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import INT4_INT16_OPSET, Target

LAYER_NORM_OPSET = 17
# Only the passes reveal each spelling of a normalization, but all have one of these.
IN_EVERY_NORM = (*NORM_OPERATORS, "LpNormalization", "Pow", "ReduceL2", "Sqrt")
# The passes that an export can repeat in the user's own files.
SOURCE_PASSES = (fold_batch_norm, conv1d_as_2d)


@dataclass(frozen=True)
class PreparedGraph:
    """The float graph after the passes, with the record of each rewrite."""

    network: Network  # traced at the original's input shapes
    equivalence: EquivalenceCheck  # for further rewrites
    rewrites: list[Rewrite]
    trained: TrainedScales = field(default_factory=TrainedScales)  # of a quantized model


def prepare(
    traced: Network,
    equivalence: EquivalenceCheck,
    recipe: Recipe,
    target: Target,
    keeps_layers: bool,
) -> PreparedGraph:
    """Run the passes that the recipe and the target call for, and check each one.

    `keeps_layers` says that the export will be the user's own files with new weights.
    """
    declared = {name: traced.tensors[name].shape for name in traced.inputs}
    shapes = {name: shape for name, shape in declared.items() if shape is not None}
    network, rewrites = traced, []
    if equivalence.feeds:
        network = fix_declarations(network, equivalence.feeds[0] | equivalence.expected[0])
    if recipe.outputs:
        note = "all figures compare with the cut model"
        rewrites.append(Rewrite("cut at --outputs", recipe.outputs, note=note))
    pins = recipe.static_shapes or (target.static_shapes and shapes.keys() == traced.inputs.keys())
    with located(recipe.model):
        if pins:
            network = pin_shapes(network, shapes)
            rewrites.append(equivalence.check("pin the input shapes", list(shapes), network))
        equivalence = equivalence.with_other_sizes(network)
        opset = _opset_for(network, recipe, target)
        preparation = Preparation(
            network, opset, equivalence, _passes(recipe, target, keeps_layers)
        )
    # ONNX can infer a window too many for `ceil_mode`, which a pass may have written as pads.
    network = pin_shapes(preparation.network, shapes) if pins else preparation.network
    if equivalence.feeds:
        network = trace_with_ranks(network, shapes, equivalence.feeds[0])
    else:
        network = trace(network, shapes)
    if not target.float_operators:
        decoded = make_plan(network, target, plan_options_for(network, recipe)).decoded
        network = with_output_copies(network, decoded) if decoded else network
    network = with_ir_at_most(network, target.max_ir)
    return PreparedGraph(network, preparation.equivalence, rewrites + preparation.rewrites)


def plan_options_for(network: Network, recipe: Recipe) -> PlanOptions:
    """Return the plan's options, with the nodes and tensors that the user keeps in float."""
    by_type = [name for name, options in recipe.tensors.items() if options.type == "float"]
    exempt = requested(network, [*recipe.keep_float, *by_type])
    return PlanOptions(exempt, recipe.mixed_precision or "float", feedback=recipe.feedback)


def _passes(recipe: Recipe, target: Target, keeps_layers: bool) -> Passes:
    passes = PASSES + passes_of(target)
    can_scale_norms = target.normalizations in ("float", "int16")  # A Mul in 8 bits gains nothing.
    if recipe.effort != "fast" and "equalize" not in recipe.skip_steps and can_scale_norms:
        passes += (("open the normalizations to equalization", add_norm_scales),)
    if keeps_layers:
        passes = tuple((title, run) for title, run in passes if run in SOURCE_PASSES)
    if target.rounds == "layer-inputs":
        passes += (("give layers their own inputs", unshare_inputs),)
    return passes


def _opset_for(network: Network, recipe: Recipe, target: Target) -> int:
    """Return the opset to write: --opset, or else the model's own within the allowed range."""
    lowest = INT4_INT16_OPSET if recipe.mixed_precision == "int16" else target.lowest_opset
    if target.fuses_norms and any(node.op in IN_EVERY_NORM for node in network.nodes):
        lowest = max(lowest, INT4_INT16_OPSET if target.has_wide_sums else LAYER_NORM_OPSET)
    highest = min(target.max_opset or newest_runnable(), newest_runnable())
    if recipe.opset and not lowest <= recipe.opset <= highest:
        raise QuantkitError(
            f"--opset {recipe.opset}: give {lowest} to {highest} for {target.name}."
        )
    return recipe.opset or min(max(network.opset, lowest, target.preferred_opset), highest)
