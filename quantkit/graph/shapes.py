"""Shape inference: find every tensor's type and shape without running the model.

ONNX's whole-graph inference fails at a Reshape to a computed shape, and does not say where it
failed. This module therefore visits the nodes one by one, and evaluates their shape arithmetic.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantkit.arrays import Array, Feed, Shape, numeric
from quantkit.errors import QuantkitError
from quantkit.formatting import shape_text, size_text
from quantkit.graph.network import Network, Node, Tensor, declared_shape
from quantkit.graph.operators.table import Trait, operators_with
from quantkit.graph.session import Session

# A computed constant, such as an anchor grid, may grow to this many elements and still be stored.
MAX_GROWN_CONSTANT_SIZE = 2**20
MAX_SHAPE_OPERAND_SIZE = 64
NEVER_EVALUATED = (*operators_with(Trait.RANDOM), "DequantizeLinear", "Loop")
# If one of these makes an empty tensor, its input is too small. A Slice, say, may well be empty.
NEVER_EMPTY = (*operators_with(Trait.WINDOW), "LpPool", "Resize")
# ONNX cannot infer these in some opsets or releases. Each gives the type and shape of another.
INFERRED_AS = {
    "GreaterOrEqual": "Greater",
    "LessOrEqual": "Less",
    "GroupNormalization": "Identity",
    "MeanVarianceNormalization": "Identity",
}
FIX = "Check --input-shape and the shape of the samples."


def trace(network: Network, shapes: Mapping[str, Shape], max_bytes: float = math.inf) -> Network:
    """Return the network with its `tensors` filled in, for inputs of these shapes."""
    return replace(network, tensors=ShapeInference(network, shapes, max_bytes).tensors)


def trace_with_ranks(network: Network, shapes: Mapping[str, Shape], feed: Feed) -> Network:
    """Infer shapes, and use one real run for the types and ranks that inference cannot find.

    Inference fails after a Loop, for example.
    """
    traced = trace(network, shapes)
    unknown = [name for name in network.producer if traced.tensors[name].rank is None]
    if not unknown:
        return traced
    actual = numeric(Session(network.with_outputs(unknown), optimize=False).run(feed))
    hints = {name: Tensor(array.dtype, (None,) * array.ndim) for name, array in actual.items()}
    return replace(network, tensors=ShapeInference(network, shapes, hints=hints).tensors)


class ShapeInference:
    """Shape inference that proceeds one node at a time.

    `tensors` holds the type and shape of every tensor. `values` holds the values that depend only
    on constants and shapes.
    """

    def __init__(
        self,
        network: Network,
        shapes: Mapping[str, Shape],
        max_bytes: float = math.inf,
        hints: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.values: dict[str, Array] = dict(network.constants)
        self.tensors = {name: Tensor(v.dtype, v.shape) for name, v in self.values.items()}
        self._network = replace(network, tensors=self.tensors)
        self._max_bytes, self._hints = max_bytes, hints or {}
        for name, value in network.inputs.items():
            shape = shapes.get(name, declared_shape(value))
            self.tensors[name] = Tensor(Tensor.of(value.type).dtype, shape)
            self._check_size(f"the input {name!r} is", self.tensors[name])
        for node in network.nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        if missing := [name for name in node.reads if name not in self.tensors]:
            raise QuantkitError(
                f"{node} reads {missing[0]!r}, which nothing makes. Export the model again."
            )
        self._check_window(node)
        inferred = self._infer(node)
        for name in node.outputs:
            tensor = inferred.get(name, Tensor())
            self.tensors[name] = self._hints.get(name, tensor) if tensor.rank is None else tensor
            self._check_output(node, self.tensors[name])
        for name, value in self._evaluate(node).items():
            self.set_value(name, value)

    def set_value(self, name: str, value: Array) -> None:
        self.values[name], self.tensors[name] = value, Tensor(value.dtype, value.shape)

    def _infer(self, node: Node) -> dict[str, Tensor]:
        if any(self.tensors[name].dtype is None for name in node.reads):
            return {}
        if not onnx.defs.has(node.op, self._network.opset):
            return self._infer_with_runtime(node)
        types = {name: self.tensors[name].declared(name).type for name in node.reads}
        operands = {
            name: numpy_helper.from_array(self.values[name], name)
            for name in node.reads
            if name in self.values and self.values[name].size <= MAX_SHAPE_OPERAND_SIZE
        }
        schema = onnx.defs.get_schema(INFERRED_AS.get(node.op, node.op), self._network.opset)
        proto = node.proto
        if node.op in INFERRED_AS:
            proto = helper.make_node(schema.name, node.inputs[: schema.max_input], node.outputs)
        imports = list(self._network.header.opset_import)
        try:
            output_types = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, operands, opset_imports=imports
            )
        except onnx.shape_inference.InferenceError as error:
            raise self._shape_error(node, str(error).rpartition("] ")[2].strip()) from error
        except onnx.checker.ValidationError as error:
            raise QuantkitError(f"{node} is malformed: {error}. Export the model again.") from error
        tensors = {name: Tensor.of(declared) for name, declared in output_types.items()}
        if node.op == "Reshape" and node.input(1) and tensors[node.output].rank is None:
            rank = self.tensors[node.inputs[1]].size  # A computed shape still has a known length.
            shape = (None,) * rank if rank else None
            return {node.output: replace(tensors[node.output], shape=shape)}
        return tensors

    def _infer_with_runtime(self, node: Node) -> dict[str, Tensor]:
        """Ask onnxruntime for the output types of an operator outside the ONNX standard."""
        try:
            session = Session(self._network.segment([node], node.outputs), False)
        except QuantkitError as error:
            raise QuantkitError(
                f"{node}: {error} Export the model without it, or cut before it with --outputs."
            ) from error
        tensors = {}
        for name, (type_name, _) in session.output_types().items():
            element = type_name.removeprefix("tensor(").removesuffix(")").upper()
            if element in onnx.TensorProto.DataType.keys():  # noqa: SIM118 (not a dict)
                number = onnx.TensorProto.DataType.Value(element)
                tensors[name] = Tensor(helper.tensor_dtype_to_np_dtype(number))
        return tensors

    def _evaluate(self, node: Node) -> dict[str, Array]:
        """Return the node's output values if they depend only on constants and shapes."""
        sizes = self.tensors[node.inputs[0]].sizes if node.has(Trait.READS_SHAPE) else None
        if sizes is not None:
            part = sizes[node.attributes.get("start") : node.attributes.get("end")]
            return {node.output: np.array(part if node.op == "Shape" else math.prod(part), "int64")}
        if (value := node.constant_value()) is not None:
            return {node.output: value}
        if node.op in NEVER_EVALUATED or any(n not in self.values for n in node.reads):
            return {}
        max_size = max(MAX_GROWN_CONSTANT_SIZE, sum(self.values[name].size for name in node.reads))
        outputs = [self.tensors[name] for name in node.outputs]
        if any(tensor.dtype is None or tensor.size > max_size for tensor in outputs):
            return {}
        subgraph = replace(self._network, constants=self.values).segment([node], node.outputs)
        return Session(subgraph, optimize=False).run({})

    def _check_window(self, node: Node) -> None:
        """Raise an error if the node's window or weight does not fit its input.

        ONNX rounds a negative size toward zero, and so it misses a window that is too large.
        """
        if node.op not in ("Conv", "MaxPool", "AveragePool") or node.attributes.get("ceil_mode"):
            return
        shape, attributes = self.tensors[node.inputs[0]].shape, node.attributes
        weight = self.tensors.get(node.input(1), Tensor()).sizes or ()
        kernel = attributes.get("kernel_shape", weight[2:])
        if shape is None or len(shape) != len(kernel) + 2:
            return
        channels = weight[1] * attributes.get("group", 1) if weight else None
        if weight and shape[1] not in (None, channels):
            raise self._shape_error(node, f"its weight expects {channels} channels")
        if attributes.get("auto_pad", "").startswith("SAME"):
            return
        rank = len(kernel)
        pads, dilations = attributes.get("pads", [0] * 2 * rank), attributes.get("dilations")
        for axis, size in enumerate(shape[2:]):
            window = (kernel[axis] - 1) * (dilations[axis] if dilations else 1) + 1
            if size is not None and size + pads[axis] + pads[axis + rank] < window:
                cause = f"axis {axis + 2} becomes zero or negative under a window of {window}"
                raise self._shape_error(node, cause)

    def _check_output(self, node: Node, tensor: Tensor) -> None:
        data = [self.tensors[name] for name in node.reads if name in self._network.live]
        if data and all(source.size for source in data):
            is_only_output = self._network.outputs.keys() == set(node.outputs[:1])
            smallest = 1 if node.op in NEVER_EMPTY or is_only_output else 0
            for axis, size in enumerate(tensor.shape or ()):
                if size is not None and size < smallest:
                    raise self._shape_error(node, f"axis {axis} of its output becomes {size}")
            if node.op == "Reshape" and tensor.size not in (0, data[0].size):
                raise self._shape_error(node, f"it reshapes to {shape_text(tensor.shape)}")
        self._check_size(f"{node} makes", tensor)

    def _check_size(self, subject: str, tensor: Tensor) -> None:
        if tensor.nbytes > self._max_bytes:
            raise QuantkitError(
                f"{subject} a tensor of {shape_text(tensor.shape)}, {size_text(tensor.nbytes)}, "
                f"past --max-memory ({size_text(self._max_bytes)}). "
                "Give a smaller --input-shape, or raise --max-memory."
            )

    def _shape_error(self, node: Node, cause: str) -> QuantkitError:
        data = [name for name in node.reads if name not in self.values] or node.reads
        shapes = " and ".join(shape_text(self.tensors[name].shape) for name in data)
        return QuantkitError(f"{node} cannot take {shapes}: {cause.rstrip('.')}. {FIX}")
