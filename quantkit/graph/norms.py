"""Find layer normalizations, written as one operator or as several."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.graph.network import Network, Node

NORM_OPERATORS = ("LayerNormalization", "RMSNormalization")


@dataclass(frozen=True)
class Norm:
    """The nodes of one layer normalization or RMS normalization."""

    nodes: tuple[Node, ...]
    input: str
    parameters: tuple[str, ...]  # the gain, and the offset if there is one: per-channel constants
    input_scale: str = ""  # the constant of a leading Mul, which undoes a scaling of the input

    @property
    def output(self) -> str:
        return self.nodes[-1].output


def find_norms(network: Network) -> Iterator[Norm]:
    for node in network.nodes:
        if node.op in NORM_OPERATORS:
            yield _with_leading_mul(
                network, Norm((node,), node.inputs[0], tuple(filter(None, node.inputs[1:])))
            )
        elif node.op == "Div" and (norm := _match_decomposed(network, node)):
            yield _with_leading_mul(network, norm)


def _with_leading_mul(network: Network, norm: Norm) -> Norm:
    """Extend the norm by a Mul by a constant before it, if only the norm reads that Mul."""
    before = network.producer.get(norm.input)
    is_only_reader = (
        set(network.readers[norm.input]) <= set(norm.nodes) and norm.input not in network.outputs
    )
    if before and is_only_reader and before.op == "Mul" and before.inputs[1] in network.constants:
        return Norm((before, *norm.nodes), before.inputs[0], norm.parameters, before.inputs[1])
    return norm


def _match_decomposed(network: Network, division: Node) -> Norm | None:
    """Match `c / sqrt(mean(c * c) + epsilon) * gain + offset`, with `c` = `x` or `x - mean(x)`.

    The root may be followed by a Max and an Add, which also keep the divisor away from zero.
    """
    nodes, name = [division], division.inputs[1]
    for ops in (("Add",), ("Max",), ("Sqrt",), ("Add",), ("ReduceMean",), ("Pow", "Mul")):
        if (node := network.producer.get(name)) is None or node.op not in ops:
            if ops[0] in ("Add", "Max"):  # These are optional.
                continue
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
        if not (node and node.op == op and (constants := network.constants.keys() & node.inputs)):
            break
        nodes.append(node)
        parameters += constants
    return Norm(tuple(nodes), name, tuple(parameters))
