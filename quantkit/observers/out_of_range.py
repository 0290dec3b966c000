"""Find the tensors that cannot live in 8 bits, from their statistics."""

from collections.abc import Mapping

import numpy as np

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import OPERATORS
from quantkit.graph.queries import feeding_layers, operands
from quantkit.observers.statistics import Statistics
from quantkit.targets.float_fallback import LARGEST_VALUE
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import Plan

LEAST_STAND_IN = 1000
# One scale would leave the smaller part of a result under 16 codes.
UNLIKE = 16


def out_of_range(
    network: Network, plan: Plan, statistics: Mapping[str, Statistics]
) -> dict[Node | str, FloatReason]:
    """Tensors and nodes to leave in float, with the reasons."""
    found: dict[Node | str, FloatReason] = {
        name: FloatReason.NOT_FINITE for name in plan.observed if _holds_infinity(statistics[name])
    }
    feeding = feeding_layers(network)
    for fused in plan.fused_ops:
        node = fused.nodes[0]
        if (
            node.op == "Concat"
            and plan.quantizes_all
            and not fused.float_reason
            and node.output not in feeding
        ):
            sizes = [_size(network, name, statistics) for name in node.inputs]
            if max(sizes) > UNLIKE * min(size or np.inf for size in sizes):
                found[node] = FloatReason.DECODING
    return found


def _holds_infinity(seen: Statistics) -> bool:
    """Or a stand-in for it: values far below zero, and none between them and the rest."""
    if not np.abs([seen.low, seen.high]).max() < LARGEST_VALUE:
        return True
    if seen.low > -LEAST_STAND_IN or seen.high > -seen.low / 50:
        return False
    shares = seen.distribution().values / seen.low
    return bool((shares < 1 / 50).any() and not ((shares > 1 / 50) & (shares < 1 / 2)).any())


def _size(network: Network, name: str, statistics: Mapping[str, Statistics]) -> float:
    """The largest magnitude. A moved tensor is not observed, but what it was moved from is."""
    waiting, size = [name], 0.0
    while waiting:
        if (name := waiting.pop()) in statistics:
            node = network.producer.get(name)
            bounds = OPERATORS[node.op].bounds if node and node.op in OPERATORS else None
            size = max(size, *np.abs(bounds or (statistics[name].low, statistics[name].high)))
        elif name in network.producer:
            waiting += operands(network.producer[name])
    return size
