"""An ONNX graph under construction, whose shapes are known as it grows."""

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
    """Methods take and give tensor names. Anything else becomes a constant."""

    def __init__(self, inputs: Mapping[str, Shape], reserved: Sequence[str]) -> None:
        header = onnx.ModelProto(opset_import=[helper.make_opsetid("", OPSET)])
        declared = {n: Tensor(np.dtype(np.float32), s).declared(n) for n, s in inputs.items()}
        self._empty = with_oldest_ir(Network(header, [], {}, declared, {}))
        self._inference, self._taken = ShapeInference(self._empty, {}), set(reserved)
        self._nodes: list[Node] = []
        self._constants: dict[str, Array] = {}
        self.stem = ""  # of the names of what is added

    def shape(self, name: str) -> Shape:
        if (shape := self._inference.tensors[name].shape) is None:
            raise QuantkitError("the shape of its input is not known. Give --input-shape.")
        return shape

    def size(self, name: str, axis: int) -> int:
        if (size := self.shape(name)[axis]) is None:
            raise QuantkitError("it needs the size of its input. Give --input-shape.")
        return size

    def constant(self, value: ArrayLike) -> str:
        array, name = np.asarray(value), self._fresh("constant")
        self._constants[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self._inference.know(name, self._constants[name])
        return name

    def op(self, op: str, *inputs: str | ArrayLike, node: str = "", **attributes: Any) -> str:
        return self.ops(op, inputs, [self._fresh(op)], node, **attributes)[0]

    def ops(
        self, op: str, inputs: Sequence[Any], outputs: list[str], node: str = "", **attributes: Any
    ) -> list[str]:
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self._nodes.append(Node(helper.make_node(op, names, outputs, node, **attributes)))
        self._inference.add(self._nodes[-1])
        return outputs

    def rename(self, old: str, new: str) -> None:
        """If `old` was made last, and for this stem, it takes the name; else it is copied."""
        if self._nodes and self._nodes[-1].outputs == (old,) and old.startswith(f"{self.stem}/"):
            last = self._nodes.pop()
            self._nodes.append(last.changed(outputs=[new], name=last.proto.name or self.stem))
            self._inference.add(self._nodes[-1])
        else:
            self.ops("Identity", [old], [new])

    def network(self, outputs: Sequence[str]) -> Network:
        declared = {name: self._inference.tensors[name].declared(name) for name in outputs}
        return replace(self._empty, nodes=self._nodes, constants=self._constants, outputs=declared)

    def _fresh(self, word: str) -> str:
        names = (f"{self.stem}/{word}{number or ''}" for number in count())
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name
