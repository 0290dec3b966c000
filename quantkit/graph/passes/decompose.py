"""Replace nodes by the decompositions that the operator table has for them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from quantkit.arrays import Shape
from quantkit.graph.editing import Editor, Replacement, output_name
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.decompositions import (
    PER_CHANNEL_GROUP_NORM_OPSET,
    MissingFeatureError,
)
from quantkit.graph.operators.table import operator
from quantkit.graph.shapes import trace

SWISH_OPSET = 24  # onnxruntime has Swish only in this one.


def decompose(editor: Editor, ops: Collection[str]) -> Iterator[str]:
    """A pass that replaces each node of these operators, where the table has a way to do it."""
    replaced = []
    for node in editor.nodes(*ops):
        with suppress(MissingFeatureError):
            replaced.append(decompose_node(Replacement(editor, node)))
    yield from replaced
    if replaced:  # A decomposition may use another of these operators.
        yield from decompose(editor, ops)


def spell_out_attention(editor: Editor) -> Iterator[str]:
    """As one operator, it would run in float, and few chips have it."""
    return decompose(editor, ["Attention", "RotaryEmbedding"])


def decompose_node(new: Replacement) -> str:
    """Replace the node, and return the name of its first output."""
    node, decomposition = new.node, operator(new.node.op_type).decomposition
    if not decomposition:
        raise MissingFeatureError("this operator")
    name = output_name(node)
    attributes = {key: new.attribute(key) for key in node.attributes}
    results = decomposition(new, *node.inputs, **attributes)
    new.finish(results)
    return name


def decomposed(network: Network, node: Node, shapes: Mapping[str, Shape]) -> Network:
    """Return a network of only the node's decomposition, for inputs of these shapes."""
    editor = Editor(trace(network.segment([node], node.outputs), shapes))
    [only] = editor.model.graph
    decompose_node(Replacement(editor, only))
    return trace(editor.result(), shapes)


def without_unreadable_operators(network: Network) -> Network:
    """Replace the operators that ONNX's own tools or onnxruntime reject in the network's opset."""
    unreadable = {
        "GroupNormalization": network.opset < PER_CHANNEL_GROUP_NORM_OPSET,
        "Swish": network.opset > SWISH_OPSET,
    }
    ops = {node.op for node in network.nodes if unreadable.get(node.op)}
    if not ops:
        return network
    editor = Editor(network)
    list(decompose(editor, ops))
    return editor.result()
