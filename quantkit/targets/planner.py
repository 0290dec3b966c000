"""Apply a target to a graph."""

from collections.abc import Sequence

import numpy as np

from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import SHAPE_READERS, Network
from quantkit.operators import feeding_layers
from quantkit.targets.floats import Exempt, mark_floats
from quantkit.targets.fusion import fuse
from quantkit.targets.plan import Plan, Step
from quantkit.targets.sharing import share
from quantkit.targets.target import Target


def make_plan(network: Network, target: Target, exempt: Exempt) -> Plan:
    steps = mark_floats(network, fuse(network, target), target, exempt)
    results = _results(network, steps)
    before = without_dead_code(network.exposing(results)).producer
    groups = share(network, steps, target)
    skipped = _skipped(network, steps, target)
    return Plan(steps, groups, results, before, target.rounds == "all", skipped)


def _skipped(network: Network, steps: Sequence[Step], target: Target) -> list[str]:
    """The result of a layer, for each step that the compiler fuses into that layer."""
    rounded = [step for step in steps if not step.float_reason]
    results = {s.layer.output for s in rounded if s.layer} & {n for s in rounded for n in s.outputs}
    skipped = []
    for step in (step for step in rounded if step.nodes[0].op in target.skips_rounding_before):
        own = (n for n in step.nodes[0].inputs if n in results and n not in network.outputs)
        skipped += [name for name in own if set(network.readers[name]) <= set(step.nodes)][:1]
    return skipped


def _results(network: Network, steps: Sequence[Step]) -> list[str]:
    """A decoded output mixes pixels with scores, so its error would speak of the pixels alone."""
    feeding, results = feeding_layers(network), dict.fromkeys(network.outputs)
    for step in reversed(steps):
        node = step.nodes[0]
        is_tail = step.float_reason and not step.layer and feeding.isdisjoint(step.outputs)
        if is_tail and node.op not in SHAPE_READERS and results.keys() & step.outputs:
            data = [n for n in node.reads if n in network.live and n in network.producer]
            results = {n: None for n in (*results, *data) if n not in step.outputs}
    return [n for n in results if n in network.live and network.tensors[n].dtype == np.float32]
