"""Find layer normalizations, as one operator or spelled out."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.graph.network import Network, Node

NORM_OPERATORS = ("LayerNormalization", "RMSNormalization")


@dataclass(frozen=True)
class Norm:
    nodes: tuple[Node, ...]
    input: str
    parameters: tuple[str, ...]  # the gain, and any offset: constants with a value a channel
    unscaling: str = ""  # the constant of a Mul that belongs in front of it

    @property
    def output(self) -> str:
        return self.nodes[-1].output


def find_norms(network: Network) -> Iterator[Norm]:
    for node in network.nodes:
        if node.op in NORM_OPERATORS:
            yield _opened(
                network, Norm((node,), node.inputs[0], tuple(filter(None, node.inputs[1:])))
            )
        elif node.op == "Div" and (found := _spelled_out(network, node)):
            yield _opened(network, found)


def _opened(network: Network, norm: Norm) -> Norm:
    before = network.producer.get(norm.input)
    is_own = (
        set(network.readers[norm.input]) <= set(norm.nodes) and norm.input not in network.outputs
    )
    if before and is_own and before.op == "Mul" and before.inputs[1] in network.constants:
        return Norm((before, *norm.nodes), before.inputs[0], norm.parameters, before.inputs[1])
    return norm


def _spelled_out(network: Network, division: Node) -> Norm | None:
    """`c / sqrt(mean(c * c) + epsilon) * gain + offset`, where `c` is `x` or `x - mean(x)`."""
    nodes, name = [division], division.inputs[1]
    for ops in (("Sqrt",), ("Add",), ("ReduceMean",), ("Pow", "Mul")):
        if (node := network.producer.get(name)) is None or node.op not in ops:
            return None
        if len(data := network.live.intersection(node.inputs)) != 1:
            return None
        nodes, [name] = [node, *nodes], data
    if name != division.inputs[0]:
        return None
    centring = network.producer.get(name)
    mean = network.producer.get(centring.inputs[1]) if centring and centring.op == "Sub" else None
    if centring and mean and mean.op == "ReduceMean" and mean.inputs[0] == centring.inputs[0]:
        nodes, name = [mean, centring, *nodes], mean.inputs[0]
    parameters: list[str] = []
    for op in ("Mul", "Add"):
        node = network.sole_reader(nodes[-1].output)
        if not (node and node.op == op and (own := network.constants.keys() & node.inputs)):
            break
        nodes.append(node)
        parameters += own
    return Norm(tuple(nodes), name, tuple(parameters))
