"""From the user's model to the float graph that is quantized."""

from dataclasses import dataclass

from quantkit.arrays import numeric
from quantkit.data.samples import Samples
from quantkit.errors import located
from quantkit.graph.cut import mend_declarations, pin_shapes
from quantkit.graph.network import Network, Node
from quantkit.graph.prepare import Preparation
from quantkit.graph.proof import Rewrite, Witness, watched
from quantkit.graph.shapes import trace, trace_with_ranks
from quantkit.pipeline.opening import opset_for
from quantkit.recipe import Recipe
from quantkit.runtime import Session
from quantkit.targets.floats import requested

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


def prepared(traced: Network, witness: Witness, recipe: Recipe) -> Prepared:
    shapes = {name: s for name in traced.inputs if (s := traced.tensors[name].shape) is not None}
    network, rewrites = traced, []
    if witness.feeds:
        network = mend_declarations(network, witness.feeds[0] | witness.expected[0])
    if recipe.outputs:
        note = "the model as cut is what all figures compare with"
        rewrites.append(Rewrite("cut at --outputs", recipe.outputs, note=note))
    with located(recipe.model):
        if recipe.static_shapes:
            network = pin_shapes(network, shapes)
            rewrites.append(witness.check("pin the input shapes", list(shapes), network))
        done = Preparation(network, opset_for(network, recipe), witness)
    if witness.feeds:
        network = trace_with_ranks(done.network, shapes, witness.feeds[0])
    else:
        network = trace(done.network, shapes)
    return Prepared(network, done.witness, rewrites + done.rewrites)


def exemptions(network: Network, recipe: Recipe) -> dict[Node | str, str]:
    by_type = [name for name, options in recipe.tensors.items() if options.type == "float"]
    return requested(network, [*recipe.keep_float, *by_type])
