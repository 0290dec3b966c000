"""Apply a target to a graph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.arithmetic import Grid
from quantkit.float_operators import NORMALIZES
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import SHAPE_READERS, Network
from quantkit.operators import feeding_layers
from quantkit.targets.floats import ISLAND, PROMOTED, mark_floats
from quantkit.targets.fusion import fuse
from quantkit.targets.plan import Plan, Step, Wishes
from quantkit.targets.sharing import share
from quantkit.targets.target import Target


def make_plan(network: Network, target: Target, wishes: Wishes) -> Plan:
    steps = mark_floats(network, fuse(network, target), target, wishes)
    steps = [_with_wide_weight(step, wishes) for step in steps]
    results = _results(network, steps)
    before = without_dead_code(network.exposing(results)).producer
    groups = share(network, steps, target, wishes)
    skipped = _skipped(network, steps, target)
    return Plan(steps, groups, results, before, target.rounds == "all", skipped)


def _with_wide_weight(step: Step, wishes: Wishes) -> Step:
    if not (step.layer and step.layer.weight in wishes.promoted_to("int16")):
        return step
    return replace(step, layer=replace(step.layer, grid=Grid("int16", step.layer.grid.symmetric)))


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
        decodes = step.float_reason not in (None, NORMALIZES, PROMOTED, ISLAND)
        is_tail = decodes and not step.layer and feeding.isdisjoint(step.outputs)
        if is_tail and node.op not in SHAPE_READERS and results.keys() & step.outputs:
            data = [n for n in node.reads if n in network.live and n in network.producer]
            results = {n: None for n in (*results, *data) if n not in step.outputs}
    return [n for n in results if n in network.live and network.tensors[n].dtype == np.float32]
