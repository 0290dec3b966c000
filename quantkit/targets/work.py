"""How much work a plan's steps are, and how much of it is done in 8 bits."""

import math

from quantkit.graph.network import Network
from quantkit.operators import Kind, kind_of, weight_axis
from quantkit.targets.plan import Plan, Step


def multiply_adds(network: Network, step: Step) -> int:
    """At the traced shapes; an axis of unknown size counts as 1."""
    node = step.nodes[0]
    if kind_of(node) is not Kind.LAYER:
        return 0
    weight = [size or 1 for size in network.tensors[node.inputs[1]].shape or (1,)]
    if node.op == "MatMul":
        return elements(network, node.output) * weight[-2:][0]
    if node.op == "ConvTranspose":
        return elements(network, node.inputs[0]) * math.prod(weight[1:])
    return elements(network, node.output) * math.prod(weight) // max(weight[weight_axis(node)], 1)


def elements(network: Network, name: str) -> int:
    return math.prod(size or 1 for size in network.tensors[name].shape or ())


def wide_steps(network: Network, plan: Plan) -> set[Step]:
    """Those that are rounded, but read 16 bits."""
    wide = {name for group in plan.groups if group.grid.dtype == "int16" for name in group.tensors}
    return {
        step
        for step in plan.steps
        if not step.float_reason
        and (
            wide.intersection(step.data(network))
            or (step.layer and step.layer.grid.dtype == "int16")
        )
    }


def share_in_8_bits(network: Network, plan: Plan) -> float:
    work, wide = (
        {step: multiply_adds(network, step) for step in plan.steps},
        wide_steps(network, plan),
    )
    narrow = sum(
        count for step, count in work.items() if not step.float_reason and step not in wide
    )
    return narrow / max(sum(work.values()), 1)
