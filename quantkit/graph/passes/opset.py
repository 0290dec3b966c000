"""Convert a graph to a newer or an older opset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from quantkit.errors import QuantkitError
from quantkit.graph.cut import without_dead_code
from quantkit.graph.editing import Editor, Replacement, editable
from quantkit.graph.network import Network, bodies
from quantkit.graph.older_opsets import arithmetic, moves, sampling
from quantkit.graph.operators.decompositions import (
    PER_CHANNEL_GROUP_NORM_OPSET,
    MissingFeatureError,
)
from quantkit.graph.opsets import converted
from quantkit.graph.passes.cleanup import fold_constants, inline_branches
from quantkit.graph.passes.decompose import decompose_node
from quantkit.graph.shapes import trace

RULES = (*arithmetic.RULES, *moves.RULES, *sampling.RULES)

OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
# Values that mean what the older schema does, though they are not the default.
OLD_BEHAVIOUR = {("RoiAlign", "coordinate_transformation_mode"): "output_half_pixel"}
# These concern only float8, or the precision inside an operator, which is float32 here.
NO_EFFECT = ("round_mode", "saturate", "stash_type")
DEFINITIONS_DOMAIN = "quantkit.definitions"


def convert_opset(editor: Editor, opset: int) -> Iterator[str]:
    """Convert the graph to a newer opset."""
    old = editor.network.opset
    if old < opset:
        editor.model = editable(converted(editor.network, opset))
        yield f"opset {old} to {opset}"


def lower_opset(editor: Editor, opset: int) -> Iterator[str]:
    """Convert the graph to an older opset, which ONNX's own converter can rarely do.

    What that opset lacks is replaced in rounds. After each round, shapes are inferred and constants
    are folded. Then each node gets the form of its older schema.
    """
    old = editor.network.opset
    if old <= opset:
        return
    draft = Editor(_with_shapes_in_bodies(editor.network))
    while _apply_rules(draft, opset):
        draft = with_constants_folded(draft)
    for node in _standard_nodes(draft):
        with _refusing(node, opset):
            fit_schema(Replacement(draft, node), opset)
    editor.model = draft.model
    editor.model.opset_imports[""] = opset
    yield f"opset {old} to {opset}"


def fit_schema(new: Replacement, opset: int) -> None:
    """Give the node the inputs and attributes of the older schema, with the same meaning.

    Raise an error if that schema lacks something that the node uses.
    """
    node = new.node
    present = onnx.defs.get_schema(node.op_type, new.network.opset)
    older = onnx.defs.get_schema(node.op_type, opset)
    if present.since_version == older.since_version:
        return
    _check_types(new, older)
    _fit_attributes(new, present, older)
    _fit_inputs(new, present, older)
    if node.op_type == "GridSample" and older.since_version < 20:
        mode = new.attribute("mode", "linear")
        node.attributes.add(ir.AttrString("mode", OLD_GRID_MODES.get(mode, mode)))
    if node.op_type == "DFT" and "axis" in older.attributes and "axis" not in node.attributes:
        node.attributes.add(ir.AttrInt64("axis", -2))  # the default of the input
    if node.op_type == "Resize" and older.since_version < 13:  # An unused input is an empty tensor.
        for index in (1, 2):
            if new.input(index) is None:
                node.replace_input_with(index, new.value(np.zeros(0, np.float32)))


def call_definition(new: Replacement) -> list[ir.Value]:
    """Add ONNX's definition of the operator to the model as a function, and call it.

    The function must be inlined later.
    """
    node, model = new.node, new.editor.model
    schema = onnx.defs.get_schema(node.op_type, new.network.opset)
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.type:
            node.attributes.add(ir.serde.deserialize_attribute(attribute.default_value))
    body = onnx.FunctionProto.FromString(_definition(new, schema))
    body.domain, body.name = DEFINITIONS_DOMAIN, f"{node.op_type}{len(model.functions)}"
    del body.opset_import[:]
    used = [formal for formal, value in zip(body.output, node.outputs, strict=False) if value.name]
    body.output[:] = used
    function = ir.serde.deserialize_function(body)
    _give_ranges_scalars(function)
    model.functions[function.identifier()] = function
    op = f"{DEFINITIONS_DOMAIN}.{body.name}"
    results = iter(new.ops(op, node.inputs, len(used), **node.attributes))
    return [next(results) if value.name else value for value in node.outputs]


def _apply_rules(editor: Editor, opset: int) -> bool:
    """Apply at most one rule to each node. Return whether anything changed."""
    changed = False
    for node in _standard_nodes(editor):
        with _refusing(node, opset):
            changed |= _rewrite(Replacement(editor, node), opset)
    if editor.model.functions:
        common.InlinePass()(editor.model)
        common.NameFixPass()(editor.model)
    return changed


def _rewrite(new: Replacement, opset: int) -> bool:
    op, old = new.node.op_type, new.network.opset
    for rule in RULES:
        if op not in rule.ops or not opset < rule.since <= old:
            continue
        if results := rule.write(new):
            new.finish(results)
            return True
    if _has_operator(opset, op):
        return False
    try:
        decompose_node(new)
    except MissingFeatureError:
        new.finish(call_definition(new))
    return True


def _has_operator(opset: int, op: str) -> bool:
    if op == "GroupNormalization":  # ONNX has withdrawn its first version.
        return opset >= PER_CHANNEL_GROUP_NORM_OPSET
    return onnx.defs.has(op, opset)


def with_constants_folded(editor: Editor) -> Editor:
    """Return an editor of the same graph, with its constants folded and its shapes known."""
    editor = _reopened(editor)
    while list(fold_constants(editor)) + list(inline_branches(editor)):
        editor = _reopened(editor)
    return editor


def _reopened(editor: Editor) -> Editor:
    return Editor(_with_shapes_in_bodies(trace(without_dead_code(editor.result()), {})))


def _with_shapes_in_bodies(network: Network) -> Network:
    """Let ONNX declare the tensors inside each If, Loop and Scan."""
    if not any(bodies(node.proto) for node in network.nodes):
        return network
    inferred = onnx.shape_inference.infer_shapes(network.to_proto(network.large_constants))
    return replace(network, nodes=Network.of(inferred).nodes)


def _standard_nodes(editor: Editor) -> list[ir.Node]:
    return [node for node in editor.model.graph.all_nodes() if node.domain == ""]


@contextmanager
def _refusing(node: ir.Node, opset: int) -> Iterator[None]:
    try:
        yield
    except MissingFeatureError as feature:
        raise QuantkitError(
            f"{node.op_type} {node.name or node.outputs[0].name!r}: opset {opset} does not have "
            f"{feature}. Export the model at the target's opset, or cut before this node with "
            "--outputs."
        ) from None


def _check_types(new: Replacement, older: onnx.defs.OpSchema) -> None:
    for value, formal in zip(new.node.inputs, older.inputs, strict=False):
        dtype = new.tensor(value).dtype if value else None
        if dtype:
            element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype))
            if f"tensor({element.lower()})" not in formal.types:
                raise MissingFeatureError(f"this operator for {dtype}")


def _fit_attributes(
    new: Replacement, present: onnx.defs.OpSchema, older: onnx.defs.OpSchema
) -> None:
    node = new.node
    for name, attribute in present.attributes.items():
        default = _default(attribute)
        value = new.attribute(name, default)
        if name not in older.attributes:
            if value != OLD_BEHAVIOUR.get((node.op_type, name), default) and name not in NO_EFFECT:
                raise MissingFeatureError(f"{name} = {value!r}")
            node.attributes.pop(name, None)
            continue
        has_other_default = default not in (None, _default(older.attributes[name]))
        if has_other_default and name not in node.attributes:
            node.attributes.add(ir.serde.deserialize_attribute(attribute.default_value))


def _default(attribute: onnx.defs.OpSchema.Attribute) -> Any:
    proto = attribute.default_value
    return ir.serde.deserialize_attribute(proto).value if proto.type else None


def _fit_inputs(new: Replacement, present: onnx.defs.OpSchema, older: onnx.defs.OpSchema) -> None:
    """Turn constant inputs into attributes again."""
    for index in reversed(range(older.max_input, len(new.node.inputs))):
        name, values = present.inputs[index].name, new.constant(index)
        if new.input(index) is not None and (values is None or name not in older.attributes):
            raise MissingFeatureError(f"its input {name!r}")
        if values is not None and older.attributes[name].type == older.AttrType.INT:
            new.node.attributes.add(ir.AttrInt64(name, values.item()))
        elif values is not None and values.size:
            new.node.attributes.add(ir.AttrInt64s(name, values.ravel().tolist()))
        new.node.resize_inputs(index)


def _definition(new: Replacement, schema: Any) -> bytes:
    """Return the serialized body. ONNX's type stubs lack these methods of a schema."""
    opset = new.network.opset
    if versions := [v for v in schema.function_opset_versions if v <= opset]:
        return bytes(schema.get_function_with_opset_version(max(versions)))
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        types = [
            new.tensor(value).declared("").type if value else onnx.TypeProto()
            for value in new.node.inputs
        ]
        definition = schema.get_context_dependent_function_with_opset_version(
            max(versions),
            ir.serde.serialize_node(new.node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
        if definition:
            return bytes(definition)
    raise MissingFeatureError("this operator")


def _give_ranges_scalars(function: ir.Function) -> None:
    """AffineGrid's definition gives vectors to a Range, which ONNX's shape inference rejects."""
    for node in [node for node in function.all_nodes() if node.op_type == "Range"]:
        for index, value in enumerate(node.inputs):
            squeeze = ir.node("Squeeze", [value])
            node.prepend(squeeze)
            node.replace_input_with(index, squeeze.outputs[0])
