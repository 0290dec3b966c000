"""Matrix products in onnxruntime, so that a GPU can take them. Small ones stay in numpy."""

from functools import cache
from typing import Any

import numpy as np
from onnx import helper

from quantkit.arrays import Array
from quantkit.graph.network import Network, Node, Tensor
from quantkit.graph.session import Session

# Below these, calling onnxruntime takes longer than it saves.
FEWEST_MULTIPLICATIONS, SHORTEST_SIDE = 2**20, 16


def matmul(left: Array, right: Array, provider: str = "cpu") -> Array:
    """Return `left @ right`, for matrices or stacks of them."""
    is_large = left.size * right.shape[-1] >= FEWEST_MULTIPLICATIONS and left.ndim > 1
    is_float = left.dtype == right.dtype == np.float32
    if not (is_large and is_float and min(*left.shape[-2:], right.shape[-1]) >= SHORTEST_SIDE):
        return np.asarray(left @ right)
    flags = [abs(each.strides[-1]) > abs(each.strides[-2]) for each in (left, right)]
    feed = {
        name: np.ascontiguousarray(each.swapaxes(-1, -2) if is_transposed else each)
        for name, each, is_transposed in zip("ab", (left, right), flags, strict=True)
    }
    return _session(*flags, provider).run(feed)["product"]


@cache
def _session(transposes_left: bool, transposes_right: bool, provider: str) -> Session:
    """Unlike MatMul, onnxruntime's own operator reads a transposed matrix without a copy."""
    flags: dict[str, Any] = {"transA": int(transposes_left), "transB": int(transposes_right)}
    node = helper.make_node("FusedMatMul", ["a", "b"], ["product"], domain="com.microsoft", **flags)
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(node.domain, 1)]
    header = helper.make_model(
        helper.make_graph([], "", [], []), opset_imports=opsets, ir_version=8
    )
    inputs = {name: Tensor(np.dtype(np.float32)).declared(name) for name in node.input}
    network = Network(header, [Node(node)], {}, inputs, {})
    return Session(network.with_outputs(node.output), False, provider, arena=False)
