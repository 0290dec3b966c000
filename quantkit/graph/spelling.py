"""Replace spellings that onnxruntime accepts, but on which ONNX's own tools fail."""

import onnx
from onnx import helper

from quantkit.graph.nesting import all_nodes

DOMAIN_ALIAS = "ai.onnx"


def standardize(model: onnx.ModelProto) -> None:
    """Edit the model in place. Its meaning stays the same."""
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        versions = {
            "" if item.domain == DOMAIN_ALIAS else item.domain: item.version for item in imports
        }
        del imports[:]
        imports.extend(helper.make_opsetid(*pair) for pair in versions.items())
    graphs = [model.graph]
    for node in all_nodes(model):
        graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        if node.domain == DOMAIN_ALIAS:
            node.domain = ""
        if node.op_type == "MeanVarianceNormalization" and not node.attribute:
            # ONNX's shape inference forgets this default.
            node.attribute.append(helper.make_attribute("axes", [0, 2, 3]))
    for graph in graphs:
        _clear_sizes_under(0, *graph.input, *graph.value_info)
        _clear_sizes_under(1, *graph.output)


def _clear_sizes_under(smallest: int, *values: onnx.ValueInfoProto) -> None:
    """Some exporters declare a dynamic axis as -1, or that of an output as 0."""
    for dim in (dim for value in values for dim in value.type.tensor_type.shape.dim):
        if dim.dim_value < smallest:
            dim.ClearField("dim_value")
