"""Run a few nodes on made-up values, to learn what they do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit.graph.network import Network, Node
from quantkit.graph.session import Session
from quantkit.utils.arrays import Array, Feed

Function = Callable[[Array], Array]


def run_node(network: Network, node: Node, values: Mapping[str, Array]) -> Feed:
    """`values` give all that the node reads, except the network's constants."""
    given = {name: values[name] for name in node.reads if name in values}
    kept = {n: network.constants[n] for n in node.reads if n not in given}
    alone = replace(network, constants=kept).segment([node], node.outputs)
    return Session(alone, optimize=False).run(given)


def function_of(network: Network, nodes: Sequence[Node]) -> Function:
    """What these nodes, which work on each value alone, make of an array."""
    session = Session(network.segment(nodes, [nodes[-1].output]), optimize=False)

    def function(values: Array) -> Array:
        [results] = session.run({session.inputs[0]: np.asarray(values, np.float32)}).values()
        return results.reshape(values.shape)

    return function
