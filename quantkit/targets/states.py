"""The states of a streaming model. Each is quantized alike at both its ends, or at neither."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.graph.network import Network, Node
from quantkit.graph.queries import only_moves
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import Exempt, FusedOp, PlanOptions


def state_ends(network: Network, plan_options: PlanOptions) -> list[tuple[str, str]]:
    """Return the float32 tensors at which each state enters and leaves the graph."""
    pairs = []
    for state, result in plan_options.feedback.items():
        if network.tensors[state].dtype != np.float32 and (cast := network.sole_reader(state)):
            state, result = cast.output if cast.op == "Cast" else state, network.before_cast(result)
        if network.tensors[state].dtype == network.tensors[result].dtype == np.float32:
            pairs.append((state, result))
    return pairs


def with_whole_states(network: Network, plan_options: PlanOptions) -> PlanOptions:
    """Where one end of a state stays in float or is promoted, do the same with the other end."""
    exempt, promoted = dict(plan_options.exempt), set(plan_options.promoted)
    for ends in state_ends(network, plan_options):
        for end, other in (ends, ends[::-1]):
            if end in exempt:
                exempt.setdefault(other, exempt[end])
            if end in promoted:
                promoted.add(other)
        if reason := exempt.get(ends[1]):
            exempt = {**dict.fromkeys(_packing(network, ends[1]), reason), **exempt}
    return replace(plan_options, exempt=exempt, promoted=frozenset(promoted))


def _packing(network: Network, result: str) -> set[Node]:
    """Return the nodes that only move values into this result, and so tie its parts' scales."""
    nodes: set[Node] = set()
    for node in (node for node in reversed(network.nodes) if only_moves(network, node)):
        readers = {reader for name in node.outputs for reader in network.readers[name]}
        if result in node.outputs or (readers and readers <= nodes):
            nodes.add(node)
    return nodes


def float_states(
    network: Network, fused_ops: Sequence[FusedOp], plan_options: PlanOptions
) -> Exempt:
    """Return the states that are written in float, and would be quantized only to be unpacked.

    In float, each of their parts can have an encoding that fits its own range.
    """
    quantized = {
        name
        for fused in fused_ops
        if not fused.float_reason
        for name in (*fused.data(network), *fused.outputs)
    }
    return {
        state: FloatReason.MOVES_FLOATS
        for state, result in state_ends(network, plan_options)
        if state in quantized and result not in quantized
        if all(only_moves(network, node) for node in network.readers[state])
    }
