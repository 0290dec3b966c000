"""The discrete choices in a graph, and how one model follows those of another.

A choice is a tensor of indices, or a mask, that picks rows by their values. The smallest error can
change it. The rows behind it are then other rows, which cannot be compared by their position.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node, Tensor, reads_of
from quantkit.graph.operators.table import Trait
from quantkit.graph.opsets import converted
from quantkit.graph.session import LazySession

CHOSEN = "__chosen"  # the suffix of an input that takes another model's choice
GATHER_ELEMENTS_OPSET = 11


def choice_of(node: Node) -> str:
    """Return the name of the tensor that holds the node's choice, or "" if it makes none."""
    if not node.has(Trait.CHOOSES):
        return ""
    return node.inputs[1] if node.op == "Compress" else node.outputs[-1]


def choices_before(network: Network, tensors: Iterable[str]) -> dict[str, Node]:
    """Return the choices on which these tensors depend, each with a node that makes it."""
    if not any(map(choice_of, network.nodes)):
        return {}
    names = list(tensors)
    nodes = network.upstream(names)
    # Where only the values of a TopK are used, they change no more than its input does.
    used = reads_of(nodes).union(names) & network.live & network.producer.keys()
    return {choice_of(node): node for node in nodes if choice_of(node) in used}


def criteria(network: Network, choosers: Iterable[Node]) -> list[str]:
    """Return the computed float tensors by which these nodes choose, such as a TopK's scores."""

    def is_score(name: str) -> bool:
        dtype = network.tensors.get(name, Tensor()).dtype
        return dtype is not None and dtype.kind == "f" and network.producer[name].op != "Cast"

    found = []
    wanted = {name for node in choosers for name in _deciding_inputs(node)}
    for node in reversed(network.nodes):
        for name in node.outputs:
            if name not in wanted or name not in network.live:
                continue
            if is_score(name):
                found.append(name)
            else:
                wanted.update(node.reads)
    return found[::-1]


def following(network: Network, choices: Collection[str]) -> Network:
    """Return the network with an input for each of these choices. `as_inputs` names them."""
    if not choices:
        return network
    network = converted(network, max(network.opset, GATHER_ELEMENTS_OPSET))
    new, inputs = NetworkBuilder(network), dict(network.inputs)
    for node in network.nodes:
        choice = choice_of(node)
        if choice in choices:
            dtype = np.dtype(bool if node.op == "Compress" else np.int64)
            inputs[choice + CHOSEN] = Tensor(dtype).declared(choice + CHOSEN)
            _write_following(new, node, choice + CHOSEN)
        else:
            new.add(node)
    return replace(new.result(), inputs=inputs)


def as_inputs(tensors: Mapping[str, Array], choices: Iterable[str]) -> Feed:
    """Return the choices among one model's tensors, as inputs of a model that follows them."""
    return {name + CHOSEN: tensors[name].copy() for name in choices}


class Follower:
    """A model that computes with its own values, on the rows that the `leader` chooses."""

    def __init__(
        self, network: Network, leader: Network, choices: Collection[str], optimize: bool = True
    ) -> None:
        self._choices = list(choices)
        self._session = LazySession(following(network, choices), optimize)
        chooser = without_dead_code(leader.with_outputs(choices))
        self._leader = LazySession(chooser, optimize) if choices else None

    def run(self, feed: Feed) -> Feed:
        chosen = as_inputs(self._leader.run(feed), self._choices) if self._leader else {}
        return self._session.run(feed | chosen)


def _deciding_inputs(node: Node) -> tuple[str, ...]:
    return node.inputs[1:] if node.op == "Compress" else node.inputs


def _write_following(new: NetworkBuilder, node: Node, chosen: str) -> None:
    if node.op == "Compress":
        new.add(node.changed([node.inputs[0], chosen]))
        return
    new.op("Identity", chosen, output=choice_of(node))
    if node.op == "TopK":
        scores, axis = node.inputs[0], node.attributes.get("axis", -1)
        new.op("GatherElements", scores, chosen, output=node.output, name=node.name, axis=axis)
