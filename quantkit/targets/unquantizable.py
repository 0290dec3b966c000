"""Find the tensors that cannot be quantized, from the graph alone."""

import numpy as np

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import OPERATORS, Kind
from quantkit.graph.queries import kind_of, operands

# An attention mask adds -10000 or less at the positions that a Softmax must ignore.
MIN_MASK_MAGNITUDE = 1e4


def masked_scores(network: Network) -> set[str]:
    """Return the tensors between a huge constant and a Softmax, even if no sample is masked."""
    non_layers = [node for node in network.nodes if kind_of(node) is not Kind.LAYER]
    before_softmax: set[str] = set()
    for node in reversed(non_layers):
        if node.op in ("Softmax", "LogSoftmax") or before_softmax.intersection(node.outputs):
            before_softmax.update(_data(node))
    masks = {name for name in before_softmax & network.constants.keys() if _is_huge(network, name)}
    for node in non_layers:
        if masks.intersection(_data(node)):
            masks.update(before_softmax.intersection(node.outputs))
    return masks


def parameter_tensors(network: Network) -> set[str]:
    """Return the computed tensors that only configure other operators, such as Resize's scales."""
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
    return (
        _is_float(network, name)
        and np.abs(network.constants[name]).max(initial=0) >= MIN_MASK_MAGNITUDE
    )
