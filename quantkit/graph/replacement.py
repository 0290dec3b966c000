"""Write the nodes that replace one node, in the main graph or in the body of an If or Loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantkit.graph.editor import Editor, has_input, operand
from quantkit.graph.network import Tensor
from quantkit.utils.arrays import Array

Operand = ir.Value | ArrayLike | None


class Replacement:
    """Adds nodes in front of `node`, in the graph's present opset.

    An operand that is not a value becomes a constant. A float gets the type of the node's input.
    """

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node = editor, node

    @property
    def x(self) -> ir.Value:
        """The node's first input."""
        return operand(self.node, 0)

    def input(self, index: int) -> ir.Value | None:
        return self.node.inputs[index] if has_input(self.node, index) else None

    def constant(self, index: int) -> Array | None:
        """Return the value of one of the node's inputs, if it is a constant."""
        value = self.input(index)
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def tensor(self, value: ir.Value) -> Tensor:
        """Return the type and shape of a value. In a body, only ONNX's inference knows them."""
        if value.graph is self.editor.model.graph:
            return self.editor.tensor(value)
        sizes = (size if isinstance(size, int) else None for size in value.shape or ())
        dtype = value.dtype.numpy() if value.dtype else None
        return Tensor(dtype, None if value.shape is None else tuple(sizes))

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Add a node with one output, and return that output."""
        return self.ops(op, inputs, 1, **attributes)[0]

    def ops(
        self, op: str, inputs: Sequence[Operand], count: int, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node with `count` outputs, and return them."""
        stem = f"{next(value.name for value in self.node.outputs if value.name)}_{op}"
        outputs = [ir.val(self.editor.unique_name(stem)) for _ in range(count)]
        values = [None if item is None else self.value(item) for item in inputs]
        self.node.prepend(
            ir.node(op, values, attributes, domain=domain, outputs=outputs, name=outputs[0].name)
        )
        return outputs

    def again(self, *inputs: Operand, **changes: Any) -> ir.Value:
        """Add the node's own operator, with other inputs. A change to None removes an attribute."""
        attributes = {**self.node.attributes, **changes}
        return self.op(self.node.op_type, *inputs, **attributes)

    def value(self, item: ir.Value | ArrayLike) -> ir.Value:
        if isinstance(item, ir.Value):
            return item
        array = np.asarray(item)
        if array.dtype.kind == "f" and not isinstance(item, np.ndarray):
            array = array.astype(self.tensor(self.x).dtype or np.float32)
        return self.editor.add_constant("number", array)

    def along(self, op: str, x: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """Add an operator whose axes are an attribute in old opsets, and an input in new ones."""
        if "axes" in onnx.defs.get_schema(op, self.editor.network.opset).attributes:
            return self.op(op, x, axes=list(axes), **attributes)
        return self.op(op, x, list(axes), **attributes)

    def size(self, axis: int) -> ir.Value:
        """Return the size of one axis of the node's first input, as a vector of one element."""
        shape = self.tensor(self.x).shape
        if shape is not None and (size := shape[axis]) is not None:
            return self.value([size])
        return self.op("Gather", self.op("Shape", self.x), [axis])

    def finish(self, results: Sequence[ir.Value]) -> None:
        """Remove the node. New values take the places and the names of its outputs."""
        for old, new in zip(self.node.outputs, results, strict=False):
            if old.name:
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                new.name, new.type, new.shape = old.name, old.type, old.shape
        assert self.node.graph is not None
        self.node.graph.remove(self.node, safe=True)
