"""Find the tensors that cannot live in 8 bits, from the graph alone."""

import numpy as np

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import OPERATORS, Kind
from quantkit.graph.queries import kind_of, operands

# Attention masks add -10000 or less, where a Softmax is to ignore a place.
LEAST_MASK = 1e4


def masked_scores(network: Network) -> set[str]:
    """What lies between a huge constant and a Softmax, even if no sample is ever masked."""
    between = [node for node in network.nodes if kind_of(node) is not Kind.LAYER]
    before: set[str] = set()
    for node in reversed(between):
        if node.op in ("Softmax", "LogSoftmax") or before.intersection(node.outputs):
            before.update(_data(node))
    masks = {name for name in before & network.constants.keys() if _is_huge(network, name)}
    for node in between:
        if masks.intersection(_data(node)):
            masks.update(before.intersection(node.outputs))
    return masks


def parameters(network: Network) -> set[str]:
    """What is computed from the inputs only to steer other operators, as Resize's scales are."""
    after_layers: set[str] = set()
    for node in network.nodes:
        if kind_of(node) is Kind.LAYER or not after_layers.isdisjoint(node.reads):
            after_layers.update(node.outputs)
    data = after_layers | network.outputs.keys()
    for node in reversed(network.nodes):
        if any(name in data and _is_float(network, name) for name in node.outputs):
            data.update(_data(node))
    return network.live - data


def _data(node: Node) -> list[str]:
    return operands(node) if node.op in OPERATORS else list(node.reads)


def _is_float(network: Network, name: str) -> bool:
    return (dtype := network.tensors[name].dtype) is None or dtype.kind == "f"


def _is_huge(network: Network, name: str) -> bool:
    return _is_float(network, name) and np.abs(network.constants[name]).max(initial=0) >= LEAST_MASK
