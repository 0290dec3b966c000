"""The HTP's limits that depend on shapes and constants. The targets list the other ones."""

from collections.abc import Iterator

from quantkit.graph.network import Network, Node
from quantkit.graph.operators.table import Trait
from quantkit.targets.plan import Plan
from quantkit.targets.target import Target

MOST_AXES = 5


def refusals(network: Network, plan: Plan, target: Target) -> Iterator[str]:
    for node in network.nodes:
        if node.output in network.live and (reason := _reason(network, node, target)):
            yield target.refusal(node, reason)
    for layer in plan.layers:
        node, is_3d = layer.node, network.constants[layer.weight].ndim == MOST_AXES
        is_grouped_transpose = node.op == "ConvTranspose" and node.attributes.get("group", 1) > 1
        if layer.spec.bits < 8 and node.has(Trait.WINDOW) and (is_3d or is_grouped_transpose):
            yield (
                f"{target.name} cannot run {node} with {layer.spec.bits}-bit weights. "
                "Name it in --keep-float, or give --target qnn."
            )


def _reason(network: Network, node: Node, target: Target) -> str | None:
    for name in (*node.reads, *node.outputs):
        shape = network.tensors[name].shape or ()
        if len(shape) > MOST_AXES:
            return f"{name!r} has more than {MOST_AXES} axes"
        if 0 in shape and name in network.live:
            return f"{name!r} is empty"
    if node.op == "LRN" and target.activation_spec.bits > 8:
        return "the HTP has it only for 8 bits"
    if node.op == "Clip" and network.live.intersection(node.inputs[1:]):
        return "its limits are computed"
    if node.op == "Gemm":
        bias = network.tensors[node.inputs[2]].shape if node.input(2) else None
        if any(node.attributes.get(factor, 1) != 1 for factor in ("alpha", "beta")):
            return "its alpha or beta is not 1"
        if bias and len(bias) == 2 and bias[0] != 1:
            return "it has a bias for each row"
    return None
