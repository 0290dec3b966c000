"""Queries about a network's nodes and tensors, based on the operator table."""

from collections.abc import Collection

from quantkit.graph.network import Network, Node
from quantkit.graph.norms import find_norms
from quantkit.graph.operators import AXIS_PRESERVING_MOVES, OPERATORS, InputRole, Kind
from quantkit.utils.arrays import Shape


def kind_of(node: Node) -> Kind | None:
    return OPERATORS[node.op].kind if node.op in OPERATORS else None


def operands(node: Node) -> list[str]:
    """Return the inputs that an 8-bit kernel reads as integers."""
    role = OPERATORS[node.op].role
    return [
        name for i, name in enumerate(node.inputs) if name and role(i) is not InputRole.PARAMETER
    ]


def weight_axis(node: Node) -> int:
    """Return the output-channel axis of a layer's weight."""
    return 0 if node.attributes.get("transB") else OPERATORS[node.op].weight_axis


def only_moves(network: Network, node: Node) -> bool:
    """Return whether each output value is one of the input's values, or zero."""
    if node.op == "Resize":
        return bool(node.attributes.get("mode", "nearest") == "nearest")
    if node.op == "Pad" and (fill := node.input(2)):
        return fill in network.constants and not network.constants[fill].any()
    return kind_of(node) is Kind.MOVE


def is_elementwise(network: Network, node: Node) -> bool:
    """Return whether the node applies the same function to each value of one tensor."""
    others = [network.constants.get(name) for name in node.reads if name not in network.live]
    is_scalar = all(value is not None and value.size == 1 for value in others)
    is_scalar &= node.op != "BatchNormalization"  # It needs a channel axis.
    kinds = (Kind.POINTWISE, Kind.CLAMP, Kind.ARITHMETIC)
    return kind_of(node) in kinds and is_scalar and len(node.reads) - len(others) == 1


def broadcasts_into(sizes: tuple[int, ...], shape: Shape | None) -> bool:
    """Return whether broadcasting an array of these sizes surely leaves the shape as it is."""
    pairs = zip(sizes[::-1], (shape or ())[::-1], strict=False)
    return len(sizes) <= len(shape or ()) and all(size in (1, whole) for size, whole in pairs)


def channel_axes(network: Network) -> dict[str, int]:
    """Return the channel axis of each tensor for which a layer or a normalization defines one."""
    axes: dict[str, int] = {}
    normalized = {norm.output for norm in find_norms(network)}
    for node in network.nodes:
        kind, shape = kind_of(node), network.tensors[node.output].shape
        if kind is Kind.LAYER and node.inputs[1] in network.constants and shape:
            axes[node.output] = len(shape) - 1 if node.op == "MatMul" else 1
        elif node.output in normalized and shape and shape[-1]:
            axes[node.output] = len(shape) - 1
        elif kind and shape:
            keeps_axes = kind is not Kind.MOVE or node.op in AXIS_PRESERVING_MOVES
            for name in node.inputs:
                if keeps_axes and name in axes and network.tensors[name].rank == len(shape):
                    axes[node.output] = axes[name]
    return axes


def feeding_layers(network: Network, only: Collection[Node] | None = None) -> set[str]:
    """Return the tensors that a layer reads, directly or indirectly. `only` replaces the layers."""
    feeding: set[str] = set()
    for node in reversed(network.nodes):
        is_layer = kind_of(node) is Kind.LAYER if only is None else node in only
        if is_layer or feeding.intersection(node.outputs):
            feeding.update(node.reads)
    return feeding
