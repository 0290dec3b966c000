"""What converters work with: one node with its TFLite values, and TFLite's sliding windows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.platforms import Platform
from quantkit.backends.tflite.tensors import FLOAT, INDEX, KERNELS, Format, Sizes
from quantkit.backends.tflite.values import Value, padded
from quantkit.graph.cut import run_node
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.windows import Window
from quantkit.quant.encoding import Encoding, Encodings


class Unwritable(Exception):
    """TFLite cannot express a node. The message says why."""


@dataclass(frozen=True)
class NodeCall:
    """A node, and the way in which it is to be computed: in integers or in float."""

    network: Network
    encodings: Encodings
    node: Node
    read: Callable[[str], Value]  # returns any earlier tensor, in the format that it is stored in
    platform: Platform
    encoding: Encoding | None = None  # of the result, if the node is computed in integers
    bias: str = ""  # of a quantized layer, whose Add may be a node of its own

    @property
    def format(self) -> Format:
        return self.encoding or plain_format(self.network.tensors[self.node.output].dtype)

    @property
    def shape(self) -> Sizes:
        return fixed_shape(self.network, self.node.output)

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.node.attributes

    def input(self, index: int = 0) -> Value:
        """Return an input: quantized if the node is computed in integers, or else plain."""
        name = self.node.inputs[index]
        value = self.read(name)
        if self.encoding and value.tensor.encoding:
            return value
        return value.to(plain_format(self.network.tensors[name].dtype))

    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(len(self.node.inputs))]

    def moved(self) -> Value:
        """Return the first input in whatever format it has, for a node that only moves values."""
        return self.read(self.node.inputs[0])

    def is_constant(self, index: int) -> bool:
        return self.node.input(index) not in self.network.live

    def constant(self, index: int, default: Any = None) -> Array:
        """Return an input that TFLite needs as a constant."""
        name = self.node.input(index)
        if not name:
            return np.asarray(default)
        if name in self.encodings.constants:
            return self.encodings.constants[name].values()
        if name in self.network.constants:
            return self.network.constants[name]
        data = self.read(name).tensor.data
        if data is None:
            raise Unwritable(f"its input {name!r} is computed, and must be a constant")
        return data

    def axes(self, index: int) -> Sequence[int]:
        """Return `axes`, which is an attribute in older opsets and an input in newer ones."""
        return list(map(int, self.attributes.get("axes", self.constant(index, []))))

    def in_float(self) -> "NodeCall":
        """Return the same call in float, for a form of the node that no integer kernel has."""
        return replace(self, encoding=None)

    def probe(self, stand_ins: Mapping[int, Array]) -> Array:
        """Run the node with these floats as some of its inputs. The others must be constants."""
        names = [name and f"input {index}" for index, name in enumerate(self.node.inputs)]
        constants = {}
        for index, name in enumerate(names):
            if index in stand_ins:
                constants[name] = stand_ins[index].astype(FLOAT)
            elif name:
                constants[name] = self.constant(index)
        node = self.node.changed(names, [f"{self.node.output} probed"])
        segment = replace(self.network, constants=constants)
        return run_node(segment, node, {})[node.output]

    def has(self, code: str) -> bool:
        """Whether the platform has this operator for the node's type."""
        dtype = np.dtype(self.encoding.dtype) if self.encoding else FLOAT
        return not self.platform.lacks(code, dtype) and bool(KERNELS[code].version(dtype))


Converter = Callable[[NodeCall], Value | list[Value]]


@dataclass(frozen=True)
class Geometry:
    """The sizes of a convolution or a pool, with one number for each spatial axis."""

    kernel: Array
    strides: Array
    dilations: Array
    before: Array  # the padding
    fine: Array  # the input, or the output of a transposed convolution
    coarse: Array

    @classmethod
    def of(
        cls, node: Node, kernel: Sequence[int], fine: Sequence[int], coarse: Sequence[int]
    ) -> "Geometry":
        window = Window.of(node, kernel, fine, coarse)
        dilations = np.array(node.attributes.get("dilations", [1] * len(kernel)))
        before = -window.offsets[0]
        return cls(np.array(kernel), window.strides, dilations, before, window.fine, window.coarse)

    @classmethod
    def unpadded(cls, kernel: Sequence[int], fine: Sequence[int]) -> "Geometry":
        """A window that takes steps of 1, and stays inside."""
        sizes, whole, ones = np.array(kernel), np.array(fine), np.ones(len(kernel), int)
        return cls(sizes, ones, ones, 0 * ones, whole, whole - sizes + 1)

    @property
    def extent(self) -> Array:
        return np.asarray((self.kernel - 1) * self.dilations + 1)

    @property
    def after(self) -> Array:
        """The padding that the last window needs; negative if a window must be left out."""
        needed = (self.coarse - 1) * self.strides + self.extent - self.fine - self.before
        return np.asarray(np.where(needed > -self.strides, needed.clip(0), needed))

    @property
    def padding(self) -> str | None:
        """TFLite's name for this padding, if it has one."""
        if not (self.before.any() or self.after.any()):
            return "VALID"
        total = ((self.coarse - 1) * self.strides + self.extent - self.fine).clip(0)
        is_same = (self.coarse == -(-self.fine // self.strides)) & (self.before == total // 2)
        return "SAME" if is_same.all() else None

    def as_2d(self, axes: slice = slice(None)) -> "Geometry":
        """Return the geometry of one or two of the axes. A single axis becomes the width."""

        def widened(numbers: Array, neutral: int = 1) -> Array:
            return np.array([neutral, *numbers[axes]][-2:])

        kernel, strides, dilations = map(widened, (self.kernel, self.strides, self.dilations))
        before, fine, coarse = widened(self.before, 0), widened(self.fine), widened(self.coarse)
        return Geometry(kernel, strides, dilations, before, fine, coarse)

    def pad(self, x: Value, fill: float = 0) -> Value:
        return padded(x, list(self.before), list(self.after), fill)

    def options(self, padding: str) -> dict[str, int | str]:
        return {"padding": padding, "strideH": self.strides[0], "strideW": self.strides[1]}


def plain_format(dtype: np.dtype[Any] | None) -> Format:
    """Return the type that holds an unquantized tensor. Few kernels take 64 bits, or float16."""
    if dtype is None or dtype.kind not in "biuf":
        raise Unwritable(f"it has a tensor of type {dtype or 'unknown'}")
    return {"b": dtype, "f": FLOAT}.get(dtype.kind, INDEX)


def fixed_shape(network: Network, name: str) -> Sizes:
    sizes = network.tensors[name].sizes
    if sizes is None:
        raise Unwritable(f"the shape of {name!r} depends on the data")
    return sizes


def as_images(x: Value) -> Value:
    """Return a tensor of one to three spatial axes as N x C x H x W. The depth joins the batch."""
    if x.rank == 5:
        x = x.transpose((0, 2, 1, 3, 4))
        return x.reshape((x.shape[0] * x.shape[1], *x.shape[2:]))
    return x.reshape((*x.shape[:2], 1, x.shape[2])) if x.rank == 3 else x


def from_images(y: Value, shape: Sequence[int]) -> Value:
    """Undo `as_images`."""
    if len(shape) == 5:
        return y.reshape((shape[0], shape[2], shape[1], *shape[3:])).transpose((0, 2, 1, 3, 4))
    return y.reshape(shape)
