"""Find the outputs that hold class ids instead of scores, because the model ends in an ArgMax."""

from quantkit.graph.network import Network, Node
from quantkit.graph.queries import only_moves


def id_outputs(network: Network) -> set[str]:
    """Return the outputs whose values only name things, so that their distance means nothing."""
    return {name for name in network.outputs if _path_to_ids(network, name)}


def class_counts(traced: Network) -> dict[str, int]:
    """Return the number of classes of each output that holds ids.

    It is 0 if it is unknown, or if the model renumbers the classes.
    """
    counts = dict.fromkeys(id_outputs(traced), 0)
    for name in counts:
        *later, chooser = _path_to_ids(traced, name)
        shape = traced.tensors[chooser.inputs[0]].shape
        axis = chooser.attributes.get("axis", -1 if chooser.op == "TopK" else 0)
        if shape and not any(_renumbers(traced, node) for node in later):
            counts[name] = shape[axis] or 0
    return counts


def _path_to_ids(network: Network, name: str) -> list[Node]:
    """Return the nodes from this tensor back to the one that chose its ids, or none."""
    path = []
    while node := network.producer.get(name):
        path.append(node)
        if node.op in ("ArgMax", "ArgMin") or (node.op == "TopK" and name == node.outputs[1]):
            return path
        live = [each for each in node.inputs if each in network.live]
        moves = live == [node.input(0)] and (node.op == "Cast" or only_moves(network, node))
        if not (moves or (len(live) == 1 and _renumbers(network, node))):
            break
        [name] = live
    return []


def _renumbers(network: Network, node: Node) -> bool:
    """Return whether the node adds to integers, or looks them up in a table of integers."""
    is_lookup = node.op == "Gather" and node.inputs[0] not in network.live
    tensor = network.tensors.get(node.output)
    is_integer = bool(tensor and tensor.dtype is not None and tensor.dtype.kind in "iu")
    return is_integer and (is_lookup or node.op in ("Add", "Sub"))
