"""Build an ONNX graph node by node, with shape inference after each node."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

from quantkit.errors import QuantkitError
from quantkit.graph.network import Network, Node, Tensor
from quantkit.graph.opsets import with_oldest_ir
from quantkit.graph.shapes import ShapeInference
from quantkit.utils.arrays import Array, Shape

OPSET = 13


class Builder:
    """A graph under construction.

    Methods take and return tensor names. An operand that is not a name becomes a constant.
    """

    def __init__(self, inputs: Mapping[str, Shape], reserved: Sequence[str]) -> None:
        header = onnx.ModelProto(opset_import=[helper.make_opsetid("", OPSET)])
        declared = {n: Tensor(np.dtype(np.float32), s).declared(n) for n, s in inputs.items()}
        self._empty = with_oldest_ir(Network(header, [], {}, declared, {}))
        self._inference, self._used_names = ShapeInference(self._empty, {}), set(reserved)
        self._nodes: list[Node] = []
        self._constants: dict[str, Array] = {}
        self.name_prefix = ""  # the names of new tensors start with this

    def shape(self, name: str) -> Shape:
        if (shape := self._inference.tensors[name].shape) is None:
            raise QuantkitError("the shape of its input is not known. Give --input-shape.")
        return shape

    def size(self, name: str, axis: int) -> int:
        if (size := self.shape(name)[axis]) is None:
            raise QuantkitError("it needs the size of its input. Give --input-shape.")
        return size

    def constant(self, value: ArrayLike) -> str:
        array, name = np.asarray(value), self._unique_name("constant")
        self._constants[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self._inference.set_value(name, self._constants[name])
        return name

    def op(self, op: str, *inputs: str | ArrayLike, node: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return the output's name."""
        return self.ops(op, inputs, [self._unique_name(op)], node, **attributes)[0]

    def ops(
        self, op: str, inputs: Sequence[Any], outputs: list[str], node: str = "", **attributes: Any
    ) -> list[str]:
        """Add a node with these output names, and return them."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self._nodes.append(Node(helper.make_node(op, names, outputs, node, **attributes)))
        self._inference.add(self._nodes[-1])
        return outputs

    def rename(self, old: str, new: str) -> None:
        """Make the value of tensor `old` available under the name `new`.

        If the last node produced `old` under the current prefix, its output is renamed. Otherwise
        an Identity node is added.
        """
        if (
            self._nodes
            and self._nodes[-1].outputs == (old,)
            and old.startswith(f"{self.name_prefix}/")
        ):
            last = self._nodes.pop()
            self._nodes.append(
                last.changed(outputs=[new], name=last.proto.name or self.name_prefix)
            )
            self._inference.add(self._nodes[-1])
        else:
            self.ops("Identity", [old], [new])

    def network(self, outputs: Sequence[str]) -> Network:
        declared = {name: self._inference.tensors[name].declared(name) for name in outputs}
        return replace(self._empty, nodes=self._nodes, constants=self._constants, outputs=declared)

    def _unique_name(self, word: str) -> str:
        names = (f"{self.name_prefix}/{word}{number or ''}" for number in count())
        self._used_names.add(name := next(name for name in names if name not in self._used_names))
        return name
