"""Remove each Mul by ones from a finished model. Its quantized values stay the same.

Rewrites add such Muls for equalization to fill, and rotation leaves ones as a normalization's gain.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnx import helper

from quantkit.algorithms.candidates import Candidate
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node
from quantkit.graph.queries import broadcasts_into
from quantkit.targets.plan import FusedOp


def without_unit_scales(candidate: Candidate) -> Candidate:
    """The plan is edited and not made again, because the encodings must still fit it."""
    network, plan = candidate.network, candidate.plan
    needed = {*candidate.encodings.tensors, *network.outputs, *plan.results}
    needed |= {name for node in network.nodes for name in node.reads if name not in node.inputs}
    nodes: dict[Node, Node | None] = {}
    names: dict[str, str] = {}
    for node in (fused.nodes[0] for fused in plan.fused_ops if len(fused.nodes) == 1):
        if not (source := _unchanged_input(network, node)):
            continue
        nodes[node] = None
        is_private = source in network.producer and network.sole_reader(source)
        if node.output not in needed:
            names[node.output] = names.get(source, source)
        elif is_private and source not in needed and source not in names:
            names[source] = node.output
        else:  # Both tensors are needed, each with its own encoding.
            copy = helper.make_node(
                "Identity", [names.get(source, source)], node.outputs, node.name
            )
            nodes[node] = Node(copy)
    if not nodes:
        return candidate
    for node in network.nodes:
        if node not in nodes and not names.keys().isdisjoint((*node.inputs, *node.outputs)):
            sides = ([names.get(n, n) for n in side] for side in (node.inputs, node.proto.output))
            nodes[node] = node.changed(next(sides), next(sides))
    kept = [new for node in network.nodes if (new := nodes.get(node, node))]
    network = without_dead_code(replace(network, nodes=kept))
    fused_ops = [op for fused in plan.fused_ops if (op := _with_nodes(fused, nodes)).nodes]
    model = replace(candidate.model, network=network, plan=replace(plan, fused_ops=fused_ops))
    encodings = candidate.encodings.only([*candidate.encodings.tensors, *network.constants])
    return replace(candidate, model=model, encodings=encodings)


def _unchanged_input(network: Network, node: Node) -> str | None:
    """Return the other input of a Mul by ones."""
    for data, other in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        ones, shape = network.constants.get(other), network.tensors[data].shape
        if ones is not None and (ones == 1).all() and broadcasts_into(ones.shape, shape):
            return data
    return None


def _with_nodes(fused: FusedOp, nodes: Mapping[Node, Node | None]) -> FusedOp:
    new_nodes = tuple(new for node in fused.nodes if (new := nodes.get(node, node)))
    if not fused.layer:
        return replace(fused, nodes=new_nodes)
    output = new_nodes[[node.output for node in fused.nodes].index(fused.layer.output)].output
    return replace(
        fused, nodes=new_nodes, layer=replace(fused.layer, node=new_nodes[0], output=output)
    )
