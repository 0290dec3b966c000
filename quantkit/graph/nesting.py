"""Graphs inside graphs: the bodies of If, Loop and Scan, and a model's own functions."""

from collections.abc import Iterator
from typing import Any

import onnx

from quantkit.utils import capacity


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    waiting = [model.graph.node, *(function.node for function in model.functions)]
    while waiting:
        for node in waiting.pop():
            yield node
            waiting += _bodies(node)


def check_extent(model: onnx.ModelProto) -> None:
    """Before functions are inlined: a few that call each other twice expand without bound."""
    functions = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    count, waiting = 0, [(model.graph.node, 0)]
    while waiting:
        nodes, depth = waiting.pop()
        capacity.GRAPH_NESTING.check(depth)
        capacity.GRAPH_NODES.check(count := count + len(nodes))
        for node in nodes:
            waiting += [(body, depth + 1) for body in _bodies(node)]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                waiting.append((functions[key], depth + 1))


def _bodies(node: onnx.NodeProto) -> list[Any]:
    return [attribute.g.node for attribute in node.attribute if attribute.HasField("g")]
