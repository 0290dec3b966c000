"""From the user's model to the float graph that is quantized."""

from dataclasses import dataclass

from quantkit.arrays import numeric
from quantkit.data.samples import Samples
from quantkit.errors import located
from quantkit.graph.cut import mend_declarations, pin_shapes
from quantkit.graph.network import Network, Node
from quantkit.graph.passes.open_norms import open_norms
from quantkit.graph.passes.own_inputs import own_inputs
from quantkit.graph.prepare import PASSES, Passes, Preparation
from quantkit.graph.proof import Rewrite, Witness, watched
from quantkit.graph.shapes import trace, trace_with_ranks
from quantkit.importers import is_ncnn
from quantkit.pipeline.opening import model_path, opset_for
from quantkit.recipe import Recipe
from quantkit.runtime import Session
from quantkit.targets.floats import requested
from quantkit.targets.target import Target

PROOF_SAMPLES = 2


def make_witness(original: Network, samples: Samples, recipe: Recipe) -> Witness:
    with located(recipe.model):
        reference = Session(original.exposing(watched(original)), optimize=False)
    runs = list(samples.split(PROOF_SAMPLES)[0].map(lambda f: (f, reference.run(f)), "Checking"))
    return Witness([feed for feed, _ in runs], [numeric(outputs) for _, outputs in runs])


@dataclass(frozen=True)
class Prepared:
    network: Network  # traced at the original's input shapes
    witness: Witness  # for further rewrites
    rewrites: list[Rewrite]


def prepared(traced: Network, witness: Witness, recipe: Recipe, target: Target) -> Prepared:
    shapes = {name: s for name in traced.inputs if (s := traced.tensors[name].shape) is not None}
    network, rewrites = traced, []
    if witness.feeds:
        network = mend_declarations(network, witness.feeds[0] | witness.expected[0])
    if recipe.outputs:
        note = "the model as cut is what all figures compare with"
        rewrites.append(Rewrite("cut at --outputs", recipe.outputs, note=note))
    with located(recipe.model):
        if recipe.static_shapes or (target.static_shapes and shapes.keys() == traced.inputs.keys()):
            network = pin_shapes(network, shapes)
            rewrites.append(witness.check("pin the input shapes", list(shapes), network))
        opset = opset_for(network, recipe, target)
        done = Preparation(network, opset, witness, _passes(recipe, target))
    if witness.feeds:
        network = trace_with_ranks(done.network, shapes, witness.feeds[0])
    else:
        network = trace(done.network, shapes)
    if target.max_ir:
        network.header.ir_version = min(network.header.ir_version, target.max_ir)
    return Prepared(network, done.witness, rewrites + done.rewrites)


def returns_to_ncnn(recipe: Recipe, target: Target) -> bool:
    """Whether the export will be the user's own ncnn model, with new weights."""
    return target.export == "ncnn" and is_ncnn(model_path(recipe))


def _passes(recipe: Recipe, target: Target) -> Passes:
    passes = () if returns_to_ncnn(recipe, target) else PASSES
    if passes and recipe.effort != "fast" and "equalize" not in recipe.skip_steps:
        passes += (("open the normalizations to equalization", open_norms),)
    if target.rounds == "layer-inputs":
        passes += (("give layers their own inputs", own_inputs),)
    return passes


def exemptions(network: Network, recipe: Recipe) -> dict[Node | str, str]:
    by_type = [name for name, options in recipe.tensors.items() if options.type == "float"]
    return requested(network, [*recipe.keep_float, *by_type])
