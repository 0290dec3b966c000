"""Refit each layer in order, on what the quantized layers before it really give.

Two streams of the samples, float and quantized, advance one segment at a time, so the work grows
linearly with the depth.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.arithmetic import Encodings
from quantkit.data.samples import Samples
from quantkit.graph.names import CODES
from quantkit.graph.network import Network, Node
from quantkit.observe.sensitivity import Sensitivity
from quantkit.operators import is_elementwise
from quantkit.parallel import in_parallel, progress
from quantkit.refine.layer_fit import Care, LayerFit
from quantkit.refine.moments import Rows
from quantkit.runtime import Session
from quantkit.simulate.linear import Linear
from quantkit.simulate.lower import lower_segment
from quantkit.simulate.segments import Segment, segments
from quantkit.simulate.streams import Stream
from quantkit.targets.plan import Plan

LEAST_FOR_A_LAYER = 2**25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    memory: int
    scratch: Path  # for what does not fit in it


def refit(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    sensitivity: Sensitivity,
    samples: Samples,
    care: Care,
    workspace: Workspace,
) -> Encodings:
    """`sensitivity` is of these samples, or of the first of them."""
    streams = _Streams(network, encodings, samples, workspace)
    activations = _activations(network, plan)
    cut = list(segments(network, plan.steps))
    fitted = Encodings()
    for segment in progress(cut, "Refitting", len(cut), "layer"):
        step, fit = segment.steps[0], None
        if (layer := step.layer) and not step.float_reason and Linear.of(network, layer.node):
            activation = activations.get(layer.output, ())
            fit = LayerFit(network, layer, activation, encodings, sensitivity, care)
            if not fit.limit_memory(max(workspace.memory / 2, LEAST_FOR_A_LAYER)):
                log.warning("%s is too wide to refit within --max-memory.", layer.node)
                fit = None
        rows = streams.advance_floats(segment, fit)
        new = fit.solve(rows, samples.threads) if fit else Encodings()
        streams.advance_codes(segment, new)
        fitted |= new
    return encodings | fitted


def _activations(network: Network, plan: Plan) -> dict[str, Sequence[Node]]:
    """For each layer's output, the function of one value that alone reads it, if there is one."""
    found: dict[str, Sequence[Node]] = {}
    for group in plan.groups:
        if len(group.tensors) == len(group.views) == 1:
            found[group.tensors[0]] = group.views[0].function
    for step in plan.steps:
        last = step.nodes[-1]
        if step.layer and step.layer.output != last.output and is_elementwise(network, last):
            found[step.layer.output] = [last]
    return found


class _Streams:
    def __init__(
        self, network: Network, encodings: Encodings, samples: Samples, workspace: Workspace
    ) -> None:
        self._network, self._encodings = network, encodings
        self._count, self._threads = len(samples), samples.threads
        # The other half of the memory is for the sessions, the rows and the Gram matrices.
        self._floats = Stream(self._count, workspace.memory * 0.4, workspace.scratch)
        self._codes = Stream(self._count, workspace.memory * 0.1, workspace.scratch)
        rounded = encodings.only(network.inputs).tensors
        for sample, feed in enumerate(samples.map(lambda feed: feed, "Loading")):
            self._floats.put(sample, feed)
            codes = {name + CODES: e.encode(feed[name]) for name, e in rounded.items()}
            self._codes.put(sample, codes | {n: a for n, a in feed.items() if n not in rounded})

    def advance_floats(self, segment: Segment, fit: LayerFit | None) -> list[Rows]:
        """On the way, gather the rows for the segment's layer."""
        layer = segment.steps[0].layer if fit else None
        exposed = dict.fromkeys([*segment.outputs, *([layer.output] if layer else [])])
        if not exposed:
            return []
        session = Session(self._network.segment(segment.nodes, exposed))

        def advance(sample: int) -> Rows | None:
            made = session.run(self._floats.get(sample, session.inputs))
            self._floats.keep_only(sample, segment.carried)
            self._floats.put(sample, {name: made[name] for name in segment.outputs})
            if not (fit and layer):
                return None
            [codes] = self._codes.get(sample, [layer.data + CODES]).values()
            return fit.gather(sample, -(-fit.rows // self._count), codes, made[layer.output])

        return [rows for rows in in_parallel(advance, range(self._count), self._threads) if rows]

    def advance_codes(self, segment: Segment, fitted: Encodings) -> None:
        if not segment.outputs:
            return
        part = self._network.segment(segment.nodes, segment.outputs)
        own = self._encodings.only([*part.inputs, *part.constants, *part.producer]) | fitted
        session = Session(lower_segment(part, own))
        carried = segment.carried | {name + CODES for name in segment.carried}

        def advance(sample: int) -> None:
            made = session.run(self._codes.get(sample, session.inputs))
            self._codes.keep_only(sample, carried)
            self._codes.put(sample, made)

        list(in_parallel(advance, range(self._count), self._threads))
