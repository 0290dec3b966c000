"""Nested graphs: the bodies of If, Loop and Scan nodes, and a model's local functions."""

from collections.abc import Iterator
from typing import Any

import onnx

from quantkit.utils import capacity


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node, including those in nested graphs and functions."""
    pending = [model.graph.node, *(function.node for function in model.functions)]
    while pending:
        for node in pending.pop():
            yield node
            pending += _bodies(node)


def check_graph_size(model: onnx.ModelProto) -> None:
    """Raise an error if the graph would be too large or too deep after inlining its functions.

    This runs before inlining, because functions that each call the next twice grow exponentially.
    """
    functions = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    count, pending = 0, [(model.graph.node, 0)]
    while pending:
        nodes, depth = pending.pop()
        capacity.GRAPH_NESTING.check(depth)
        capacity.GRAPH_NODES.check(count := count + len(nodes))
        for node in nodes:
            pending += [(body, depth + 1) for body in _bodies(node)]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                pending.append((functions[key], depth + 1))


def _bodies(node: onnx.NodeProto) -> list[Any]:
    return [attribute.g.node for attribute in node.attribute if attribute.HasField("g")]
