"""Group the rounded tensors by the encoding that they must share."""

from collections.abc import Sequence

import numpy as np

from quantkit.disjoint import DisjointSets
from quantkit.graph.network import Network
from quantkit.operators import OPERATORS, Kind, feeding_layers, kind_of, only_moves, operands
from quantkit.targets.plan import Group, Step
from quantkit.targets.target import Target


def share(network: Network, steps: Sequence[Step], target: Target) -> list[Group]:
    sets: DisjointSets[str] = DisjointSets()
    derived: set[str] = set()
    for step in (step for step in steps if not step.float_reason):
        node = step.nodes[0]
        inputs = [step.layer.data] if step.layer else operands(node)
        sets.add(*inputs, *step.outputs)
        if only_moves(network, node) and node.op not in target.rescaling:
            sets.join(*inputs, *step.outputs)
            derived.update(step.outputs)
        elif kind_of(node) is Kind.CLAMP and _can_clamp_early(network, inputs[0], derived):
            # The range does the clamp's work, so rounding before it costs nothing.
            sets.join(inputs[0], node.output)
            derived.add(inputs[0])
    feeding = feeding_layers(network)
    groups = []
    for members in sets.groups():
        tensors = tuple(name for name in members if name not in network.constants)
        constants = tuple(name for name in members if name in network.constants)
        sources = tuple(name for name in tensors if name not in derived)
        is_result = any(name in network.outputs or name not in feeding for name in tensors)
        groups.append(Group(tensors, sources, constants, _bounds(network, sources, is_result)))
    return groups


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
