"""Gather a graph's nodes into the steps that a target runs."""

from quantkit.graph.network import Network, Node
from quantkit.operators import Kind, kind_of, weight_axis
from quantkit.targets.plan import Layer, Step
from quantkit.targets.target import Target


def fuse(network: Network, target: Target) -> list[Step]:
    """Each step stands where its last node stood, so all that it reads comes before it."""
    steps: dict[Node, Step] = {}
    taken: set[Node] = set()
    for node in network.nodes:
        if node not in taken:
            step = _layer(network, node, target) or _gated(network, node, target) or Step((node,))
            taken.update(step.nodes)
            steps[step.nodes[-1]] = step
    return [steps[node] for node in network.nodes if node in steps]


def _layer(network: Network, node: Node, target: Target) -> Step | None:
    if kind_of(node) is not Kind.LAYER or node.inputs[0] in network.constants:
        return None
    if any(name and name not in network.constants for name in node.inputs[1:]):
        return None
    nodes, bias = [node], node.input(2) or None
    if node.op == "MatMul" and (add := network.sole_reader(node.output)) and add.op == "Add":
        other = add.inputs[add.inputs[0] == node.output]
        columns = network.constants[node.inputs[1]].shape[1:][-1:]
        if other in network.constants and network.constants[other].shape == columns:
            nodes, bias = [node, add], other
    scales = _scale_count(network, node, bias, target)
    layer = Layer(node, bias, nodes[-1].output, target.grid(target.weights), scales)
    after = network.sole_reader(layer.output)
    if after and after.op in target.fused_activations and network.live.isdisjoint(after.inputs[1:]):
        nodes.append(after)
    return Step(tuple(nodes), layer)


def _scale_count(network: Network, node: Node, bias: str | None, target: Target) -> int:
    shape, groups = network.constants[node.inputs[1]].shape, node.attributes.get("group", 1)
    # ONNX has one axis for scales, along which these layers' output channels do not all lie.
    is_tangled = (node.op == "ConvTranspose" and groups > 1) or (
        node.op == "MatMul" and len(shape) != 2
    )
    if target.weight_scales == "tensor" or is_tangled:
        return 1
    channels = shape[weight_axis(node)]
    if bias and network.constants[bias].shape != (channels,):
        return 1
    return int(groups if target.weight_scales == "group" and groups > 1 else max(channels, 1))


def _gated(network: Network, node: Node, target: Target) -> Step | None:
    product = network.sole_reader(node.output) if node.op in target.gates else None
    if product and product.op == "Mul" and set(product.inputs) == {node.inputs[0], node.output}:
        return Step((node, product))
    return None
