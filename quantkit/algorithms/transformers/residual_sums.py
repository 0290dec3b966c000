"""Run the residual sums in float, like the layer normalizations that read them.

A few tokens of a residual stream can be a hundred times as large as the others (Sun et al. 2024).
No scaling or rotation of channels helps against that. The layers still read and write 8 bits.
"""

from collections.abc import Collection, Iterable

from quantkit.algorithms.rewritten import Rewritten
from quantkit.graph.network import Network, Node
from quantkit.graph.norms import find_norms
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import Plan


def residual_sums(network: Network, plan: Plan, frozen: Collection[str]) -> list[Node]:
    """Return each quantized Add that a normalization reads, directly or through other such Adds."""
    adds = {fused.nodes[0] for fused in plan.fused_ops if fused.nodes[0].op == "Add"}
    in_float = {fused.nodes[0] for fused in plan.fused_ops if fused.float_reason}
    wanted, sums = {norm.input for norm in find_norms(network)}, []
    for node in reversed(network.nodes):
        if kind_of(node) is Kind.MOVE and node.output in wanted:
            wanted.update(name for name in node.inputs[:1] if network.sole_reader(name))
        elif node in adds and node.output in wanted:
            if node not in in_float and node.output not in frozen:
                sums.append(node)
            wanted.update(name for name in node.inputs if network.sole_reader(name))
    return sums


def with_float_sums(network: Network, sums: Iterable[Node]) -> Rewritten:
    return Rewritten(network, exempt=dict.fromkeys(sums, FloatReason.RESIDUAL_SUM))
