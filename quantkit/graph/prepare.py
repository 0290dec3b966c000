"""Run the passes in order, proving each, and undoing any that changes the result."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from quantkit.errors import QuantkitError
from quantkit.graph.cut import without_dead_code
from quantkit.graph.editor import Editor
from quantkit.graph.load import network_of
from quantkit.graph.network import Network
from quantkit.graph.passes.convert_opset import convert_opset
from quantkit.graph.passes.divide_as_multiply import divide_as_multiply
from quantkit.graph.passes.fold_batch_norm import fold_batch_norm
from quantkit.graph.passes.fold_bias_and_scale import fold_bias_and_scale
from quantkit.graph.passes.fold_constants import fold_constants
from quantkit.graph.passes.fold_pad import fold_pad
from quantkit.graph.passes.fuse_hard_swish import fuse_hard_swish
from quantkit.graph.passes.own_parameters import own_parameters
from quantkit.graph.passes.plain_gemm import plain_gemm
from quantkit.graph.passes.remove_dead_code import remove_dead_code
from quantkit.graph.passes.remove_identities import remove_identities
from quantkit.graph.proof import Rewrite, Witness
from quantkit.graph.shapes import trace

Pass = Callable[[Editor], Iterator[str]]

# From here on, Clip, Pad and Resize take their parameters as inputs, as the passes expect.
LOWEST_OPSET = 11

PASSES: tuple[tuple[str, Pass], ...] = (
    ("fold constants", fold_constants),
    ("remove identities", remove_identities),
    ("fold Pad into Conv", fold_pad),
    ("write fully connected layers as Gemm", plain_gemm),
    ("write Div as Mul", divide_as_multiply),
    ("fuse hard-swish", fuse_hard_swish),
    ("fold bias and scale", fold_bias_and_scale),
    ("fold BatchNorm", fold_batch_norm),
    ("fold bias and scale after BatchNorm", fold_bias_and_scale),
)

log = logging.getLogger(__name__)


def prepare(network: Network, opset: int, witness: Witness) -> tuple[Network, list[Rewrite]]:
    """The graph that gets quantized, and what was done to reach it."""
    conversion = ("convert the opset", partial(convert_opset, opset=opset))
    ownership = ("give layers their own parameters", own_parameters)
    network = trace(network, {})
    rewrites = []
    editor = Editor(network)
    steps: list[tuple[str, Pass]] = [("remove dead code", remove_dead_code), conversion]
    for step in (*steps, *PASSES, ownership):
        name, run = step
        if not (changed := list(run(editor))):
            continue
        candidate = without_dead_code(network_of(editor.model))
        rewrites.append(rewrite := witness.check(name, changed, candidate))
        if rewrite.kept:
            network = _with_shapes(candidate, network)
        elif step in (conversion, ownership):
            raise QuantkitError(
                f"cannot {name}: {rewrite.note.rstrip('.')}. Export the model at opset {opset}."
            )
        else:
            log.warning("The rewrite '%s' was undone: %s", name, rewrite.note)
        editor = Editor(network)
    return network, rewrites


def _with_shapes(new: Network, old: Network) -> Network:
    """A tensor that keeps its name keeps its shape, so only new tensors call for a new trace."""
    if new.producer.keys() <= old.tensors.keys():
        return replace(new, tensors=old.tensors)
    return trace(new, {})
