"""`Draft`: the ONNX graph under construction. It is in float, and notes its encodings aside."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.tables import DAMAGED, Allowance
from quantkit.backends.tflite.tensors import Sizes
from quantkit.backends.tflite.values import Layout, keeps_order, pick
from quantkit.errors import Capacity, QuantkitError
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.network import Node, Tensor
from quantkit.graph.opsets import empty_network
from quantkit.graph.shapes import ShapeInference
from quantkit.quant.encoding import Encoding, QuantizedArray

ELEMENTS = Capacity(2**31, "elements", DAMAGED)


class Draft(NetworkBuilder):
    """A builder that knows every shape, and computes at once what depends only on constants."""

    def __init__(
        self, opset: int, inputs: Mapping[str, Tensor], names: Iterable[str], allowance: Allowance
    ) -> None:
        declared = {name: tensor.declared(name) for name, tensor in inputs.items()}
        super().__init__(replace(empty_network(opset, {}), inputs=declared))
        self.reserved.update(names)
        self.encodings: dict[str, Encoding] = {}
        self.integers: dict[str, QuantizedArray] = {}  # of the constants that the file quantized
        self.producer: dict[str, Node] = {}
        self.views: dict[str, str] = {}  # the input of each reshape, Transpose and copy
        self._allowance, self._inference = allowance, ShapeInference(self.network, {})
        self._made: dict[tuple[str, str, Sizes], str] = {}
        self.tensors = self._inference.tensors

    def add(self, node: Node) -> str:
        self._inference.add(node)
        for name in node.outputs:
            if min(self.shape(name), default=0) < 0:
                raise ValueError("a negative size")
            ELEMENTS.check(math.prod(self.shape(name)), "its result")
        if node.output not in self._inference.values:
            self.producer |= dict.fromkeys(node.outputs, node)
            return super().add(node)
        for name in node.outputs:
            self.add_constant(name, self._inference.values[name])
        return node.output

    def add_constant(self, name: str, values: ArrayLike) -> str:
        self._allowance.spend(np.asarray(values).nbytes)
        super().add_constant(name, values)
        self._inference.set_value(name, self.constants[name])
        return name

    def stored(self, content: Array | QuantizedArray) -> str:
        """Add a constant that may be quantized."""
        if not isinstance(content, QuantizedArray):
            return self.value(content)
        name = self.value(content.values())
        self.integers[name] = replace(content, integers=np.asarray(content.integers, order="C"))
        return name

    def shape(self, name: str) -> Sizes:
        sizes = self.tensors[name].sizes
        if sizes is None:
            raise QuantkitError("the shape of its result depends on the data.")
        return sizes

    def before_views(self, name: str) -> str:
        while name in self.views:
            name = self.views[name]
        return name

    def copied(self, name: str) -> str:
        return self._view(name, self.op("Identity", name))

    def reshaped(self, name: str, shape: Sizes) -> str:
        if self.shape(name) != shape and name in self.views:
            name = name if self.producer[name].op == "Transpose" else self.views[name]
        if self.shape(name) == shape:
            return name
        if (name, "Reshape", shape) not in self._made:
            self._made[name, "Reshape", shape] = self._reshape(name, shape)
        return self._made[name, "Reshape", shape]

    def transposed(self, name: str, permutation: Layout) -> str:
        if name in self.views and self.producer[name].op == "Transpose":
            first = self.producer[name].attributes["perm"]
            name, permutation = self.views[name], pick(first, permutation)
        if keeps_order(self.shape(name), permutation):
            return self.reshaped(name, pick(self.shape(name), permutation))
        if (name, "Transpose", permutation) not in self._made:
            self._made[name, "Transpose", permutation] = self._transpose(name, permutation)
        return self._made[name, "Transpose", permutation]

    def _transpose(self, name: str, permutation: Layout) -> str:
        if stored := self.integers.get(name):
            integers, axis = stored.integers.transpose(permutation), permutation.index(stored.axis)
            return self.stored(replace(stored, integers=integers, axis=axis))
        if name in self.constants:
            return self.value(self.constants[name].transpose(permutation))
        return self._view(name, self.op("Transpose", name, perm=permutation))

    def _reshape(self, name: str, new: Sizes) -> str:
        """Use the operator that an exporter would write, since the passes know those best."""
        old = self.shape(name)
        if name in self.constants:
            return self._reshaped_constant(name, new)
        if len(new) == 2 < len(old) and new[0] == old[0]:
            return self._view(name, self.op("Flatten", name))
        if axes := _extra_ones(old, new):
            return self._view(name, self.along("Squeeze", name, axes))
        if axes := _extra_ones(new, old):
            return self._view(name, self.along("Unsqueeze", name, axes))
        return self._view(name, self.op("Reshape", name, np.array(new, np.int64)))

    def _reshaped_constant(self, name: str, new: Sizes) -> str:
        """It stays quantized, unless the axis of its scales is split or merged."""
        if stored := self.integers.get(name):
            before = math.prod(self.shape(name)[: stored.axis])
            axes = [axis for axis, size in enumerate(new) if size == stored.scale.size]
            axes = [axis for axis in axes if math.prod(new[:axis]) == before]
            if axes or not stored.scale.ndim:
                integers, axis = stored.integers.reshape(new), axes[0] if stored.scale.ndim else 0
                return self.stored(replace(stored, integers=integers, axis=axis))
        return self.value(self.constants[name].reshape(new))

    def _view(self, source: str, result: str) -> str:
        self.views[result] = source
        return result


def _extra_ones(longer: Sizes, shorter: Sizes) -> list[int]:
    """Return the axes of size 1 without which `longer` is `shorter`, if there are such axes."""
    rest, extra = list(shorter), []
    for axis, size in enumerate(longer):
        if rest[:1] == [size]:
            rest.pop(0)
        else:
            extra.append(axis)
    return extra if not rest and all(longer[axis] == 1 for axis in extra) else []
