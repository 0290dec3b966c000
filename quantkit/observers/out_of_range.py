"""Find the tensors that cannot be quantized, from their statistics."""

from collections.abc import Mapping

import numpy as np

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import OPERATORS, Kind
from quantkit.graph.queries import feeding_layers, kind_of, operands
from quantkit.observers.statistics import Statistics
from quantkit.targets.float_fallback import LARGEST_VALUE
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import Plan

MIN_MASK_MAGNITUDE = 1000
# If a Concat's inputs differ more in range, one scale leaves the smallest fewer than 16 levels.
MAX_RANGE_RATIO = 16


def out_of_range(
    network: Network, plan: Plan, statistics: Mapping[str, Statistics]
) -> dict[Node | str, FloatReason]:
    """Return the tensors and nodes that must stay in float, each with its reason."""
    reasons: dict[Node | str, FloatReason] = {
        name: FloatReason.NOT_FINITE for name in plan.observed if _holds_infinity(statistics[name])
    }
    feeding = feeding_layers(network)
    for fused in plan.fused_ops:
        node = fused.nodes[0]
        inputs = (statistics[name] for name in fused.data(network) if name in statistics)
        if (
            not fused.float_reason
            and kind_of(node) is not Kind.MOVE
            and any(map(_is_empty, inputs))
        ):
            reasons[node] = FloatReason.EMPTY
        if (
            node.op == "Concat"
            and plan.quantizes_all
            and not fused.float_reason
            and node.output not in feeding
        ):
            magnitudes = [_magnitude(network, name, statistics) for name in node.inputs]
            if max(magnitudes) > MAX_RANGE_RATIO * min(
                magnitude or np.inf for magnitude in magnitudes
            ):
                reasons[node] = FloatReason.DECODING
    return reasons


def _is_empty(statistics: Statistics) -> bool:
    """Whether no sample had a value in the tensor."""
    return bool((statistics.lows > statistics.highs).all())


def _holds_infinity(statistics: Statistics) -> bool:
    """Whether a tensor holds infinity, or a mask value that represents it.

    A mask value is far below zero, with a wide gap between it and all other values.
    """
    if not np.abs([statistics.low, statistics.high]).max() < LARGEST_VALUE:
        return True
    if statistics.low > -MIN_MASK_MAGNITUDE or statistics.high > -statistics.low / 50:
        return False
    fractions = statistics.distribution().values / statistics.low
    return bool(
        (fractions < 1 / 50).any() and not ((fractions > 1 / 50) & (fractions < 1 / 2)).any()
    )


def _magnitude(network: Network, name: str, statistics: Mapping[str, Statistics]) -> float:
    """Return a tensor's largest magnitude. If it was not observed, use the inputs of its node."""
    pending, magnitude = [name], 0.0
    while pending:
        if (name := pending.pop()) in statistics:
            node = network.producer.get(name)
            bounds = OPERATORS[node.op].bounds if node and node.op in OPERATORS else None
            magnitude = max(
                magnitude, *np.abs(bounds or (statistics[name].low, statistics[name].high))
            )
        elif name in network.producer:
            pending += operands(network.producer[name])
    return magnitude
