"""Passes that remove what does nothing, and give each tensor a name of its own."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.errors import QuantkitError
from quantkit.graph.cut import without_dead_code
from quantkit.graph.editing import (
    Editor,
    Replacement,
    channels,
    constant,
    has_input,
    is_plain_layer,
    operand,
    output_name,
    sole_reader,
    with_constant,
)
from quantkit.graph.operators.table import InputRole, Kind, operator, operators_with
from quantkit.graph.provenance import SUFFIXES
from quantkit.graph.queries import broadcasts_into, find_norms
from quantkit.graph.shapes import ShapeInference


def remove_dead_code(editor: Editor) -> Iterator[str]:
    """Remove the nodes and constants on which no output depends."""
    alive, graph = without_dead_code(editor.network), editor.model.graph
    for node, view in list(zip(graph, editor.network.nodes, strict=True)):
        if view.output not in alive.producer:
            graph.remove(node)
            yield view.output
    for name in list(graph.initializers):
        if name not in alive.constants:
            del graph.initializers[name]
            yield name


def fold_constants(editor: Editor) -> Iterator[str]:
    """Replace every tensor that depends only on constants and fixed shapes with a constant.

    This includes weights in Constant nodes, or after an Unsqueeze or a Transpose. Graph outputs,
    and constants that would become too large, keep their nodes.
    """
    known = ShapeInference(editor.network, {}).values
    for node in reversed(list(editor.model.graph)):
        if any(value.name not in known or value.is_graph_output() for value in node.outputs):
            continue
        for value in node.outputs:
            if value.uses():
                folded = editor.add_constant(f"{value.name}_folded", known[str(value.name)])
                value.replace_all_uses_with(folded)
                folded.name = value.name
        editor.model.graph.remove(node, safe=True)
        yield output_name(node)


def inline_branches(editor: Editor) -> Iterator[str]:
    """Replace an If whose condition is a constant by the branch that it takes.

    Tracing exporters create such If nodes around every Squeeze, and around whole sub-networks.
    """
    graph = editor.model.graph
    for node in editor.nodes("If"):
        condition = constant(node, 0)
        if condition is None:
            continue
        branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
        inner_nodes, results = list(branch), list(branch.outputs)
        initializers = list(branch.initializers.values())
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(inner_nodes)
        computed = [value for inner in inner_nodes for value in inner.outputs if value.name]
        for value in initializers + computed:
            value.name = editor.unique_name(str(value.name))  # Another branch may use it too.
        for value in initializers:
            graph.register_initializer(value)
        graph.insert_before(node, inner_nodes)
        new = Replacement(editor, node)
        new.finish([new.op("Identity", result) for result in results])
        yield output_name(node)


def remove_identities(editor: Editor) -> Iterator[str]:
    """Remove nodes that do nothing at inference: Identity, Dropout, and a Cast to the same type."""
    for node in editor.nodes("Identity", "Dropout", "Cast", "CastLike"):
        source, result = operand(node, 0), node.outputs[0]
        before, after = editor.tensor(source).dtype, editor.tensor(result).dtype
        if node.op_type.startswith("Cast") and (before is None or before != after):
            continue
        mask_is_used = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        if has_input(node, 2) or mask_is_used:
            continue
        if _remove_copy(editor, node):
            yield str(result.name)


def _remove_copy(editor: Editor, node: ir.Node) -> bool:
    """Remove a node that only copies, unless both names are needed. Return whether it is gone."""
    source, result = operand(node, 0), node.outputs[0]
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
        editor.model.graph.remove(node, safe=True)
    elif source.producer() is not None and not source.is_graph_output():
        editor.replace(node, source)
    return node.graph is None


def remove_unit_scales(editor: Editor) -> Iterator[str]:
    """Replace a Mul by ones with an Identity, or with an Expand if the ones may add to the shape.

    A normalization keeps its Mul, because equalization can put factors into it.
    """
    in_norms = {node.output for norm in find_norms(editor.network) for node in norm.nodes}
    for node in editor.nodes("Mul"):
        name, operands = output_name(node), with_constant(node)
        if name in in_norms or operands is None or (operands.constant != 1).any():
            continue
        shape = operands.constant.shape
        node.replace_input_with(0, operands.data)
        if broadcasts_into(shape, editor.tensor(operands.data).shape):
            node.op_type = "Identity"
            node.resize_inputs(1)
            _remove_copy(editor, node)
        else:
            node.op_type = "Expand"
            sizes = editor.add_constant(f"{name}_shape", np.array(shape, np.int64))
            node.replace_input_with(1, sizes)
        yield name


def rename_reserved(editor: Editor) -> Iterator[str]:
    """Rename a tensor whose name the lowering needs for another tensor's integers or scale."""
    values = editor.values()
    for name, value in values.items():
        for suffix in SUFFIXES:
            stem = name.removesuffix(suffix)
            if stem == name or stem not in values:
                continue
            pair = (value, values[stem])
            inner = [each for each in pair if not (each.is_graph_input() or each.is_graph_output())]
            if not inner:
                raise QuantkitError(f"quantkit needs the name {name!r} for {stem!r}. Rename it.")
            inner[0].name = editor.unique_name(f"{inner[0].name}_")
            yield name


def unshare_inputs(editor: Editor) -> Iterator[str]:
    """Give each layer its own copy of its input, for targets that quantize only layer inputs."""
    ops = operators_with(Kind.LAYER)
    layers = [node for node in editor.nodes(*ops) if constant(node, 1) is not None]
    sharing = [layer for layer in layers if not sole_reader(operand(layer, 0))]
    for layer in sharing:
        name = f"{output_name(layer)}_input"
        copy = editor.before(layer).op("Identity", operand(layer, 0), output=name)
        layer.replace_input_with(0, copy)
        yield str(copy.name)


def unshare_parameters(editor: Editor) -> Iterator[str]:
    """Give each node its own copy of a shared weight, bias or operand, and give each layer a bias.

    A constant's quantization depends on its reader: a bias's scale depends on the layer's input.
    When each constant has one reader, its name is enough to identify its encoding.
    """
    for node in reversed(editor.nodes(*operators_with(*Kind))):  # The first reader keeps the name.
        for index in range(len(node.inputs)):
            array = constant(node, index)
            if array is None or operator(node.op_type).role(index) is InputRole.PARAMETER:
                continue
            if array.dtype == np.float32 and not sole_reader(operand(node, index)):
                editor.set_constant(node, index, array)
                yield str(operand(node, index).name)
        if is_plain_layer(node) and not has_input(node, 2):
            editor.set_constant(node, 2, np.zeros(channels(node)))
            yield str(operand(node, 2).name)
