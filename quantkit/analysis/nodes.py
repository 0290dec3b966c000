"""Which nodes of a plan run in 8 bits, as the report lists them."""

from quantkit.analysis.report import NodeState
from quantkit.graph.network import Node
from quantkit.operators import Kind, kind_of
from quantkit.targets.floats import SHAPES
from quantkit.targets.plan import Plan


def state(node: Node, float_reason: str | None) -> NodeState:
    return NodeState(name=node.name, op=node.op, output=node.output, float_reason=float_reason)


def layer_states(plan: Plan) -> list[NodeState]:
    steps = (step for step in plan.steps if kind_of(step.nodes[0]) is Kind.LAYER)
    return [state(step.nodes[0], step.float_reason) for step in steps]


def float_states(plan: Plan) -> list[NodeState]:
    """Shape arithmetic is left out: it touches no data, and a compiler removes it."""
    return [state(node, why) for node, why in plan.float_reasons.items() if why != SHAPES]
