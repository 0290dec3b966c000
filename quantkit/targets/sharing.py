"""Group the rounded tensors by the encoding that they must share."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quantkit.arithmetic import Grid
from quantkit.disjoint import DisjointSets
from quantkit.graph.network import SHAPE_READERS, Network
from quantkit.operators import (
    OPERATORS,
    Kind,
    feeding_layers,
    is_elementwise,
    kind_of,
    only_moves,
)
from quantkit.targets.plan import Group, Step, View, Wishes
from quantkit.targets.target import Target


def share(network: Network, steps: Sequence[Step], target: Target, wishes: Wishes) -> list[Group]:
    grid = target.grid(target.activations)
    if target.rounds == "layer-inputs":
        read = dict.fromkeys(s.layer.data for s in steps if s.layer and not s.float_reason)
        return [Group((name,), (name,), (View(name),), grid=grid) for name in read]
    sets: DisjointSets[str] = DisjointSets()
    derived: set[str] = set()
    unrounded, wide = wishes.promoted_to("float"), wishes.promoted_to("int16")
    for step in (step for step in steps if not step.float_reason):
        node = step.nodes[0]
        inputs = step.data(network)
        sets.add(*inputs, *(name for name in step.outputs if name not in unrounded))
        if node.op in target.sharing or (
            only_moves(network, node) and node.op not in target.rescaling
        ):
            sets.join(*inputs, *step.outputs)
            derived.update(step.outputs)
        elif kind_of(node) is Kind.CLAMP and _can_clamp_early(network, inputs[0], derived):
            # The range does the clamp's work, so rounding before it costs nothing.
            sets.join(inputs[0], node.output)
            derived.add(inputs[0])
    for state, result in wishes.feedback.items():  # On the chip, a state stays in codes.
        if sets.together(state, state) and sets.together(result, result):
            sets.join(state, result)
    feeding, views = feeding_layers(network), _views(network, steps, sets)
    groups = []
    for members in sets.groups():
        tensors = tuple(name for name in members if name not in network.constants)
        constants = tuple(name for name in members if name in network.constants)
        sources = tuple(name for name in tensors if name not in derived)
        is_result = any(name in network.outputs or name not in feeding for name in tensors)
        seen = tuple(view for name in tensors for view in views[name])
        groups.append(
            Group(
                tensors,
                sources,
                seen,
                constants,
                _bounds(network, sources, is_result),
                grid if wide.isdisjoint(members) else Grid("int16", grid.symmetric),
            )
        )
    return groups


def _views(
    network: Network, steps: Sequence[Step], sets: DisjointSets[str]
) -> dict[str, list[View]]:
    views: dict[str, dict[View, None]] = defaultdict(dict)
    for name in network.outputs:
        views[name][View(name)] = None
    for step in steps:
        first = step.nodes[0]
        passes = kind_of(first) in (Kind.MOVE, Kind.CLAMP) and not step.float_reason
        if first.op in SHAPE_READERS or (passes and sets.together(first.inputs[0], first.output)):
            continue
        is_function = step.is_function or is_elementwise(network, first)
        function = step.nodes if is_function and not step.float_reason else ()
        for name in first.reads:
            views[name][View(name, function)] = None
    return defaultdict(list, {name: list(found) for name, found in views.items()})


def _can_clamp_early(network: Network, name: str, derived: set[str]) -> bool:
    return name not in derived and name in network.producer and bool(network.sole_reader(name))


def _bounds(
    network: Network, sources: Sequence[str], is_result: bool
) -> tuple[float, float] | None:
    ops = [network.producer[name].op if name in network.producer else "" for name in sources]
    known = [bounds for op in ops if op in OPERATORS and (bounds := OPERATORS[op].bounds)]
    if not (is_result and known and len(known) == len(sources)):
        return None
    return float(np.min(known)), float(np.max(known))
