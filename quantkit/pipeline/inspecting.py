"""Inspect a model: the preflight, and the plan that a target would give it."""

from quantkit.analysis.inspection import Inspection, describe
from quantkit.errors import located
from quantkit.graph.load import is_quantized
from quantkit.graph.proof import Witness
from quantkit.graph.shapes import trace
from quantkit.pipeline.opening import input_shapes, model_path, open_model
from quantkit.pipeline.preparing import prepared
from quantkit.recipe import Recipe
from quantkit.targets.planner import make_plan
from quantkit.targets.target import load_target


def inspect(recipe: Recipe) -> Inspection:
    target, network = load_target(recipe.target), open_model(recipe)
    with located(recipe.model):
        network = trace(network, input_shapes(network, recipe), recipe.max_memory)
    planned = None
    if not is_quantized(network):
        ready = prepared(network, Witness([], []), recipe).network
        planned = ready, make_plan(ready, target, {})
    return describe(model_path(recipe).name, network, target.name, planned)
