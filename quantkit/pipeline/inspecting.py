"""Inspect a model: the preflight, and the plan that a target would give it."""

from quantkit.analysis.inspection import Inspection, describe
from quantkit.errors import QuantkitError, located
from quantkit.graph.load import is_quantized
from quantkit.graph.proof import Witness
from quantkit.graph.shapes import trace
from quantkit.pipeline.opening import input_shapes, model_path, open_model
from quantkit.pipeline.preparing import prepared
from quantkit.recipe import Recipe
from quantkit.targets.plan import Wishes
from quantkit.targets.planner import make_plan
from quantkit.targets.refusals import refusals
from quantkit.targets.target import load_target


def inspect(recipe: Recipe) -> Inspection:
    target, network = load_target(recipe.target), open_model(recipe, needs_weights=False)
    with located(recipe.model):
        network = trace(network, input_shapes(network, recipe), recipe.max_memory)
    planned, refused = None, []
    if not is_quantized(network):
        try:
            ready = prepared(network, Witness([], []), recipe, target).network
        except QuantkitError as error:
            if not target.max_opset:
                raise
            refused.append(str(error))
            any_opset = target.model_copy(update={"max_opset": None})
            ready = prepared(network, Witness([], []), recipe, any_opset).network
        planned = ready, make_plan(ready, target, Wishes())
        refused += refusals(ready, target)
    return describe(model_path(recipe).name, network, target.name, planned, refused)
