"""Read the main graph of a .tflite file: its tensors, operators and ports."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.schema import OPERATORS, OPTIONS, TYPES
from quantkit.backends.tflite.importer.tables import DAMAGED, Allowance, DamagedError, Table
from quantkit.backends.tflite.tensors import Sizes
from quantkit.errors import GRAPH_NODES, Capacity, QuantkitError
from quantkit.graph.provenance import SUFFIXES

FILE_BYTES = Capacity(2**31, "bytes", "Split the model, or give it as ONNX.")
AXES = Capacity(8, "axes", DAMAGED)
IDENTIFIER = b"TFL3"
OMITTED = -1  # as the number of an input

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor as the file declares it. The shape of a computed one is often a placeholder."""

    name: str  # No other tensor has it.
    type: str
    shape: Sizes = ()
    dynamic_axes: Sequence[int] = ()
    data: Array | None = None  # the bytes of a constant
    quantization: Table | None = None
    sparsity: Table | None = None
    number: int | None = None  # None: a rewrite made it


@dataclass(frozen=True, eq=False)
class FileOperator:
    code: str  # the name of a builtin operator, or of a custom one
    inputs: Sequence[FileTensor | None]
    outputs: Sequence[FileTensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    number: int = 0

    def __str__(self) -> str:
        return f"{self.code} {self.outputs[0].name!r}"


@dataclass(frozen=True)
class FileModel:
    inputs: Sequence[FileTensor]
    outputs: Sequence[FileTensor]
    operators: Sequence[FileOperator]
    signature: Mapping[str, str]  # the names that it gives to the ports, by their tensors' names
    description: str
    allowance: Allowance
    needed: Sequence[int] = ()  # the numbers of the file's operators that are left, after a cut


def read_file(path: Path) -> FileModel:
    FILE_BYTES.check(path.stat().st_size)
    file = path.read_bytes()
    if file[4:8] != IDENTIFIER:
        raise QuantkitError(f"is not a TFLite model. {DAMAGED}")
    model = Table.root(file, "Model")
    graph = next(model.tables("subgraphs", "SubGraph"), None)
    if graph is None:
        raise DamagedError("it holds no graph")
    tensors = _tensors(model, graph)
    codes = list(map(_code, model.tables("operatorCodes", "OperatorCode")))
    operators = list(graph.tables("operators", "Operator"))
    GRAPH_NODES.check(len(operators))
    return FileModel(
        [_item(tensors, number) for number in graph.integers("inputs")],
        [_item(tensors, number) for number in graph.integers("outputs")],
        [_operator(table, number, codes, tensors) for number, table in enumerate(operators)],
        _signature(model, tensors),
        model.text("description"),
        model.allowance,
    )


def _tensors(model: Table, graph: Table) -> list[FileTensor]:
    buffers = list(map(_buffer, model.tables("buffers", "Buffer")))
    tensors = []
    for number, table in enumerate(graph.tables("tensors", "Tensor")):
        name = table.text("name").replace("\0", "") or f"tensor_{number}"
        shape, kind, buffer = table.integers("shape"), table.number("type"), table.number("buffer")
        AXES.check(len(shape), f"the tensor {name!r}")
        if min(shape, default=0) < 0:
            raise DamagedError(f"the tensor {name!r} has a negative size")
        data = _item(buffers, buffer) if buffer else np.zeros(0, np.uint8)
        tensor = FileTensor(
            name,
            TYPES[kind] if kind < len(TYPES) else f"number {kind}",
            tuple(shape),
            [axis for axis, size in enumerate(table.integers("shapeSignature")) if size < 0],
            data if data.size or not math.prod(shape) else None,
            table.table("quantization", "QuantizationParameters"),
            table.table("sparsity", "SparsityParameters"),
            number,
        )
        tensors.append(tensor)
    return _renamed(tensors, {*graph.integers("inputs"), *graph.integers("outputs")})


def short_name(name: str) -> str:
    """TensorFlow joins the names of all operators that it has fused. The first is the result's."""
    return name.partition(";")[0] or name


def _renamed(tensors: Sequence[FileTensor], ports: Collection[int]) -> list[FileTensor]:
    """Make the names short and unique. Those of the ports stay, and constants choose last."""
    names: dict[FileTensor, str] = {}
    taken: set[str] = set()
    for tensor in sorted(tensors, key=lambda x: (x.number not in ports, x.data is not None)):
        name = tensor.name if tensor.number in ports else short_name(tensor.name)
        name = tensor.name if name in taken else name
        while name in taken or name.endswith(SUFFIXES):
            name += f"_{tensor.number}"
        names[tensor] = name
        taken.add(name)
    return [replace(tensor, name=names[tensor]) for tensor in tensors]


def _buffer(table: Table) -> Array:
    """Some tools put the weights behind the FlatBuffer. The offset 1 is only a placeholder."""
    offset = table.number("offset")
    return table.bytes_at(offset, table.number("size")) if offset > 1 else table.array("data", "u1")


def _code(table: Table) -> str:
    number = max(table.number("deprecatedBuiltinCode"), table.number("builtinCode"))
    code = OPERATORS[number] if 0 <= number < len(OPERATORS) else f"operator {number}"
    return f"custom {table.text('customCode')!r}" if code == "CUSTOM" else code


def _operator(
    table: Table, number: int, codes: Sequence[str], tensors: Sequence[FileTensor]
) -> FileOperator:
    code = _item(codes, table.number("opcodeIndex"))
    options: dict[str, Any] = {"custom": table.array("customOptions", "u1")}
    if given := table.table("builtinOptions", OPTIONS.get(code, "")):
        for name, each in given.fields.items():
            options[name] = given.integers(name) if each.code == "list" else given.number(name)
    inputs = [None if i == OMITTED else _item(tensors, i) for i in table.integers("inputs")]
    outputs = [_item(tensors, i) for i in table.integers("outputs")]
    return FileOperator(code, inputs, outputs, options, number)


def _signature(model: Table, tensors: Sequence[FileTensor]) -> dict[str, str]:
    for signature in model.tables("signatureDefs", "SignatureDef"):
        if not signature.number("subgraphIndex"):
            sides = (signature.tables(side, "TensorMap") for side in ("inputs", "outputs"))
            ports = (port for side in sides for port in side)
            return {_item(tensors, p.number("tensorIndex")).name: p.text("name") for p in ports}
    return {}


def _item(items: Sequence[Item], number: int) -> Item:
    if not 0 <= number < len(items):
        raise DamagedError(f"it refers to item {number} of a list of {len(items)}")
    return items[number]
