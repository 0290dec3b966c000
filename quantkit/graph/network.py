"""`Network`: a read-only view of an ONNX graph, keyed by tensor name."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper
from typing_extensions import Self

from quantkit.arrays import Array, Shape
from quantkit.files.low_memory import is_on_disk, on_disk
from quantkit.graph.operators.table import Trait, has_trait

# A constant with more elements than this is a weight, never a parameter such as a shape.
MAX_PARAMETER_SIZE = 1024
# The maximum size of the constants in one protobuf message, which must stay under 2 GiB.
MOST_INLINE_BYTES = 15 * 2**27
# The steps make several versions of each weight. Those of a larger model go to temporary files.
MOST_WEIGHT_BYTES_IN_MEMORY = 2**28

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True)
class Tensor:
    """The type and shape of a tensor, as far as they are known without running the model."""

    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None

    @classmethod
    def of(cls, declared: onnx.TypeProto) -> Self:
        tensor = declared.tensor_type
        if not tensor.elem_type:
            return cls()
        sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return cls(dtype, tuple(sizes) if tensor.HasField("shape") else None)

    def declared(self, name: str) -> onnx.ValueInfoProto:
        """Return the ONNX declaration of this tensor under the given name."""
        if self.dtype is None:
            return onnx.ValueInfoProto(name=name)
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(name, element, self.shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if every axis is known."""
        known = tuple(size for size in self.shape or () if size is not None)
        return known if len(known) == self.rank else None

    @property
    def size(self) -> int:
        """The number of elements; 0 if it is not known."""
        return 0 if self.sizes is None else math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.size * (self.dtype.itemsize if self.dtype else 0)


class Node:
    """A read-only view of an ONNX node."""

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        standard = proto.domain in ("", "ai.onnx")
        self.op: str = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(name for name in proto.output if name)
        self.output = self.outputs[0]
        self.name: str = proto.name or self.output
        # The inputs, and the tensors of this graph that the node's subgraphs read.
        self.reads = tuple(dict.fromkeys(_reads(proto)))

    def input(self, index: int) -> str:
        """Return the name of an optional input, or "" if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def has(self, trait: Trait) -> bool:
        return has_trait(self.op, trait)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {item.name: helper.get_attribute_value(item) for item in self.proto.attribute}
        return {key: v.decode() if isinstance(v, bytes) else v for key, v in values.items()}

    def constant_value(self) -> Array | None:
        """Return the tensor of a Constant node, or None for any other node."""
        if self.op == "Constant" and "value" in self.attributes:
            return numpy_helper.to_array(self.attributes["value"])
        return None

    def changed(
        self,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        name: str | None = None,
        **attributes: Any,
    ) -> "Node":
        """Return a copy with different inputs, outputs, name or attribute values."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        if inputs is not None:
            proto.input[:] = inputs
        if outputs is not None:
            proto.output[:] = outputs
        if name is not None:
            proto.name = name
        del proto.attribute[:]
        proto.attribute.extend(a for a in self.proto.attribute if a.name not in attributes)
        proto.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        return Node(proto)

    def with_defaults(self, attributes: Mapping[str, Any]) -> "Node":
        """Return a copy that also has those of these attributes that it lacks."""
        missing = {key: value for key, value in attributes.items() if key not in self.attributes}
        return self.changed(**missing)

    def renamed(self, names: Mapping[str, str]) -> "Node":
        """Return the node with new names for the inputs and outputs that are in `names`."""
        if names.keys().isdisjoint(self.inputs + self.outputs):
            return self
        inputs = [names.get(name, name) for name in self.inputs]
        return self.changed(inputs, [names.get(name, name) for name in self.proto.output])

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"


NodeTest = Callable[[Node], bool]


class _Readers(dict[str, list[Node]]):
    """A dict that returns no readers for an unknown tensor. A defaultdict would add the key."""

    def __missing__(self, name: str) -> list[Node]:
        return []


@dataclass(frozen=True)
class Network:
    """An ONNX graph that is never changed. Every pass and method returns a new one."""

    header: onnx.ModelProto  # the model without its graph
    nodes: Sequence[Node]  # in topological order
    constants: Mapping[str, Array]
    inputs: Mapping[str, onnx.ValueInfoProto]
    outputs: Mapping[str, onnx.ValueInfoProto]
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # filled by `shapes.trace`

    @classmethod
    def of(cls, model: onnx.ModelProto, apart: Mapping[str, Array] | None = None) -> Self:
        """Wrap an ONNX model. `apart` holds the constants that are not stored in the protobuf."""
        graph = model.graph
        fields = {entry.name: value for entry, value in model.ListFields() if entry.name != "graph"}
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        constants |= apart or {}
        # Copy these parts, so that the view does not keep a second copy of the weights in memory.
        bare = onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output)
        return cls(
            onnx.ModelProto(**fields),
            [Node(node) for node in bare.node],
            constants,
            {value.name: value for value in bare.input if value.name not in constants},
            {value.name: value for value in bare.output},
        )

    def to_proto(self, apart: Collection[str] = ()) -> onnx.ModelProto:
        """Return the ONNX model. The constants named in `apart` become inputs, without values."""
        model = onnx.ModelProto()
        model.CopyFrom(self.header)
        model.graph.name = "main"
        model.graph.node.extend(node.proto for node in self.nodes)
        model.graph.input.extend(self.inputs.values())
        model.graph.output.extend(self.outputs.values())
        for name, value in self.constants.items():
            if name in apart:
                model.graph.input.append(Tensor(value.dtype, value.shape).declared(name))
            else:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
        names = set()
        for node in model.graph.node:  # onnxruntime rejects two nodes with the same name.
            if node.name in names:
                node.ClearField("name")
            names.add(node.name)
        return model

    @cached_property
    def large_constants(self) -> dict[str, Array]:
        """The numeric constants that have more than `MAX_PARAMETER_SIZE` elements."""
        return {
            name: array
            for name, array in self.constants.items()
            if array.size > MAX_PARAMETER_SIZE
            and np.issubdtype(array.dtype, np.number)
            and array.dtype.kind != "c"
        }

    @cached_property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.constants.values())

    @cached_property
    def has_weights_on_disk(self) -> bool:
        """Whether the model is so large that its weights are in temporary files."""
        return any(map(is_on_disk, self.large_constants.values()))

    def stored(self, constant: Array) -> Array:
        """Return a new constant for this network, on disk if it is a weight and the others are."""
        is_weight = constant.size > MAX_PARAMETER_SIZE
        return on_disk(constant) if is_weight and self.has_weights_on_disk else constant

    @cached_property
    def opset(self) -> int:
        imports = self.header.opset_import
        return max((item.version for item in imports if item.domain in ("", "ai.onnx")), default=0)

    @property
    def metadata(self) -> dict[str, str]:
        return {item.key: item.value for item in self.header.metadata_props}

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        """The nodes that read each tensor's values, not only its shape."""
        readers = _Readers()
        for node in self.nodes:
            if node.has(Trait.READS_SHAPE):
                continue
            for name in node.reads:
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def live(self) -> set[str]:
        """The tensors that depend on the values of the inputs."""
        nodes = self.downstream(self.inputs, through=lambda node: not node.has(Trait.READS_SHAPE))
        return {*self.inputs, *outputs_of(nodes)}

    def upstream(self, names: Iterable[str], through: NodeTest | None = None) -> list[Node]:
        """Return the nodes that compute these tensors, directly or not, in the graph's order.

        The walk does not enter a node for which `through` is false.
        """
        needed, nodes = set(names), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) and (through is None or through(node)):
                needed.update(node.reads)
                nodes.append(node)
        return nodes[::-1]

    def downstream(self, names: Iterable[str], through: NodeTest | None = None) -> list[Node]:
        """Return the nodes that read these tensors, directly or not, in the graph's order.

        The walk does not enter a node for which `through` is false.
        """
        reached, nodes = set(names), []
        for node in self.nodes:
            if not reached.isdisjoint(node.reads) and (through is None or through(node)):
                reached.update(node.outputs)
                nodes.append(node)
        return nodes

    def fixed_value(self, name: str) -> Array | None:
        """Return the value of a constant. Before preparation, it may still be a Constant node."""
        node = self.producer.get(name)
        return node.constant_value() if node else self.constants.get(name)

    def sole_reader(self, name: str) -> Node | None:
        """Return the tensor's reader, if it has exactly one and is not a graph output."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def before_cast(self, name: str) -> str:
        """Return the input of the Cast that produces this tensor, or else the tensor itself."""
        node = self.producer.get(name)
        return node.inputs[0] if node and node.op == "Cast" else name

    def with_header(self, **fields: Any) -> Self:
        """Return the same graph, with new values for these fields of the ONNX model."""
        current = {entry.name: value for entry, value in self.header.ListFields()}
        return replace(self, header=onnx.ModelProto(**current | fields))

    def with_metadata(self, key: str, value: str) -> Self:
        metadata = self.metadata | {key: value}
        entries = [onnx.StringStringEntryProto(key=k, value=v) for k, v in metadata.items()]
        return self.with_header(metadata_props=entries)

    def with_outputs(self, names: Iterable[str]) -> Self:
        """Return the same graph, with these tensors as its outputs."""
        return replace(self, outputs={name: onnx.ValueInfoProto(name=name) for name in names})

    def segment(self, nodes: Sequence[Node], outputs: Iterable[str]) -> Self:
        """Return a network of only these nodes.

        The tensors that they read from other nodes become inputs, which accept any shape.
        """
        produced = outputs_of(nodes)
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in produced)
        constants = {name: self.constants[name] for name in read if name in self.constants}
        inputs = {
            name: Tensor(self.tensors[name].dtype).declared(name)
            for name in read
            if name not in constants
        }
        return replace(self, nodes=nodes, constants=constants, inputs=inputs).with_outputs(outputs)


class DisjointSets(Generic[Item]):
    """Groups of tensors or channels that belong together (union-find), in insertion order.

    scipy has such a class too, but importing it takes longer than calibrating a small model.
    """

    def __init__(self) -> None:
        self._parent: dict[Item, Item] = {}

    def add(self, *items: Item) -> None:
        for item in items:
            self._parent.setdefault(item, item)

    def root(self, item: Item) -> Item:
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def together(self, first: Item, second: Item) -> bool:
        """Return whether both items are known and in the same set."""
        known = first in self._parent and second in self._parent
        return known and self.root(first) == self.root(second)

    def join(self, first: Item, *others: Item) -> None:
        self.add(first, *others)
        for other in others:
            self._parent[self.root(other)] = self.root(first)

    def groups(self) -> list[list[Item]]:
        groups: dict[Item, list[Item]] = {}
        for item in self._parent:
            groups.setdefault(self.root(item), []).append(item)
        return list(groups.values())


def outputs_of(nodes: Iterable[Node]) -> set[str]:
    return {name for node in nodes for name in node.outputs}


def reads_of(nodes: Iterable[Node]) -> set[str]:
    return {name for node in nodes for name in node.reads}


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node, including those in functions and in the bodies of If, Loop and Scan."""
    pending = [model.graph.node, *(function.node for function in model.functions)]
    while pending:
        for node in pending.pop():
            yield node
            pending += [body.node for body in bodies(node)]


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the graphs inside an If, Loop or Scan."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in bodies(node):
        local_names = {value.name for value in graph.input} | {t.name for t in graph.initializer}
        local_names.update(name for inner in graph.node for name in inner.output)
        for inner in graph.node:
            yield from (name for name in _reads(inner) if name not in local_names)


def declared_shape(value: onnx.ValueInfoProto) -> Shape | None:
    """Return the declared shape, with None for dynamic axes. Some exporters write -1 or 0."""
    shape = Tensor.of(value.type).shape
    return None if shape is None else tuple(n if n and n > 0 else None for n in shape)
