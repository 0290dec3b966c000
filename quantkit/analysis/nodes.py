"""Which nodes of a plan run in 8 bits, as the report lists them."""

from quantkit.analysis.records import NodeState
from quantkit.graph.network import Network, Node
from quantkit.operators import Kind, feeding_layers, kind_of
from quantkit.targets.floats import SHAPES
from quantkit.targets.plan import Plan
from quantkit.targets.work import wide_steps


def state(
    node: Node, float_reason: str | None, feeds_layers: bool = True, bits: int = 8
) -> NodeState:
    return NodeState(
        name=node.name,
        op=node.op,
        output=node.output,
        float_reason=float_reason,
        bits=bits,
        feeds_layers=feeds_layers,
    )


def layer_states(network: Network, plan: Plan) -> list[NodeState]:
    steps = (step for step in plan.steps if kind_of(step.nodes[0]) is Kind.LAYER)
    wide = wide_steps(network, plan)
    return [state(s.nodes[0], s.float_reason, bits=16 if s in wide else 8) for s in steps]


def float_states(network: Network, plan: Plan) -> list[NodeState]:
    """Shape arithmetic is left out: it touches no data, and a compiler removes it."""
    feeding, reasons = feeding_layers(network), plan.float_reasons.items()
    return [
        state(node, why, node.output in feeding)
        for node, why in reasons
        if why != SHAPES and (plan.rounds_all or kind_of(node) is Kind.LAYER)
    ]
