"""Where a model's weights are stored: in its file, in files beside it, or in temporary files."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from quantkit.arrays import Array, raw_bytes
from quantkit.errors import QuantkitError
from quantkit.files.low_memory import on_disk
from quantkit.graph.network import (
    MAX_PARAMETER_SIZE,
    MOST_INLINE_BYTES,
    MOST_WEIGHT_BYTES_IN_MEMORY,
    Network,
    Node,
    Tensor,
    all_nodes,
    reads_of,
)

Pieces = list[bytes | memoryview]
LENGTH_DELIMITED = 2  # protobuf's wire type of messages and bytes
SUFFIX = ".data"  # of the file of external data
ALIGNMENT = 4096  # so that a runtime can memory-map each weight


def take_external_weights(model: onnx.ModelProto, path: Path) -> dict[str, Array]:
    """Load the model's external data.

    Large weights are returned, and become inputs of the model. The others are stored in the model.
    """
    external, graph = {}, model.graph
    declared = {value.name for value in graph.input}
    is_large = sum(map(_byte_count, graph.initializer)) > MOST_WEIGHT_BYTES_IN_MEMORY
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        if _is_external(tensor) and dtype.kind in "iuf" and math.prod(shape) > MAX_PARAMETER_SIZE:
            content = _read(tensor, path)[: _byte_count(tensor)].view(dtype).reshape(shape)
            external[tensor.name] = on_disk(content) if is_large else content
            if tensor.name not in declared:
                graph.input.append(Tensor(dtype, shape).declared(tensor.name))
            del graph.initializer[index]
    for tensor in filter(_is_external, _tensors(model)):
        tensor.raw_data = _read(tensor, path).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return external


def external_data_files(model: onnx.ModelProto, path: Path) -> set[Path]:
    return {_file(tensor, path) for tensor in _tensors(model) if _is_external(tensor)}


def has_external_data(model: onnx.ModelProto) -> bool:
    return any(map(_is_external, _tensors(model)))


def with_weights_on_disk(network: Network) -> Network:
    """Move the weights of a large model to temporary files, which onnxruntime reads too."""
    if network.weight_bytes <= MOST_WEIGHT_BYTES_IN_MEMORY:
        return network
    moved = {name: on_disk(array) for name, array in network.large_constants.items()}
    return replace(network, constants={**network.constants, **moved})


def with_dequantized_weights(network: Network) -> Network:
    """Fold the DequantizeLinear of each constant. The result of one on disk is on disk too.

    onnxruntime's optimizer computes the same values, but is slow, and holds them in memory twice.
    """
    folded = {
        node.output: network.stored(_dequantized(network, node))
        for node in network.nodes
        if _is_foldable(network, node)
    }
    nodes = [node for node in network.nodes if node.output not in folded]
    read = reads_of(nodes) | network.outputs.keys()
    constants = {n: a for n, a in {**network.constants, **folded}.items() if n in read}
    return replace(network, nodes=nodes, constants=constants)


def model_files(network: Network, name: str) -> dict[str, Pieces]:
    """Return the model's files as byte chunks. Only a very large model has external data."""
    external = network.large_constants if network.weight_bytes > MOST_INLINE_BYTES else {}
    if not external:
        return {name: serialized(network)}
    pieces: Pieces = []
    for array in external.values():
        pieces += [raw_bytes(array), bytes(_padding(array))]
    message = with_external_weights(network, external, name + SUFFIX).SerializeToString()
    return {name: [message], name + SUFFIX: pieces}


def serialized(network: Network) -> Pieces:
    """Return the bytes of `network.to_proto().SerializeToString()`, in pieces.

    The pieces refer to the weights, which protobuf would copy three times.
    """
    model = replace(network, constants={}).to_proto()
    tensors = [_tensor(network, name) for name in network.constants]
    graph = _with_field(model.graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensors)
    return _with_field(model, onnx.ModelProto.GRAPH_FIELD_NUMBER, [graph])


def with_external_weights(
    network: Network, external: Mapping[str, Array], file: str
) -> onnx.ModelProto:
    """Return a model that refers to the `external` constants as consecutive data in `file`."""
    offsets = accumulate((a.nbytes + _padding(a) for a in external.values()), initial=0)
    places = {key: (file, offset) for key, offset in zip(external, offsets, strict=False)}
    return with_weights_at(network, places)


def with_weights_at(network: Network, places: Mapping[str, tuple[str, int]]) -> onnx.ModelProto:
    """Return a model that refers to some constants by their file and their offset in it."""
    model = network.to_proto(places)
    del model.graph.input[len(network.inputs) :]
    for key, (file, offset) in places.items():
        array = network.constants[key]
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=key, data_type=data_type, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        entries = {"location": file, "offset": offset, "length": array.nbytes}
        for field, value in entries.items():
            tensor.external_data.add(key=field, value=str(value))
    return model


def _tensor(network: Network, name: str) -> Pieces:
    array = network.constants[name]
    if name not in network.large_constants:
        return [numpy_helper.from_array(array, name).SerializeToString()]
    data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=data_type)
    return _with_field(tensor, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [[raw_bytes(array)]])


def _with_field(message: Message, number: int, values: list[Pieces]) -> Pieces:
    """Serialize the message with these values of one field. Fields are in the order of numbers."""
    fields = message.ListFields()
    before = type(message)(**{field.name: v for field, v in fields if field.number < number})
    after = type(message)(**{field.name: v for field, v in fields if field.number > number})
    pieces: Pieces = [before.SerializeToString()]
    for value in values:
        pieces += [_varint(number << 3 | LENGTH_DELIMITED) + _varint(sum(map(len, value))), *value]
    return [*pieces, after.SerializeToString()]


def _varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. The top bit says that more follow."""
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])


def _byte_count(tensor: onnx.TensorProto) -> int:
    return int(math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _padding(array: Array) -> int:
    return -array.nbytes % ALIGNMENT


def _is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)


def _entry(tensor: onnx.TensorProto, key: str, default: str) -> str:
    return next((str(item.value) for item in tensor.external_data if item.key == key), default)


def _file(tensor: onnx.TensorProto, path: Path) -> Path:
    """Return the tensor's external data file, which must be in the model's folder.

    The folder of the model's link target is also allowed, because download caches use such links.
    """
    location = _entry(tensor, "location", "")
    file = (path.parent / location).resolve()
    folders = (path.parent.resolve(), path.resolve().parent)
    if not any(map(file.is_relative_to, folders)):
        raise QuantkitError(
            f"its external data file {location!r} is outside the model's folder. "
            "Save the model again, with its weights beside it."
        )
    if not file.is_file():
        raise QuantkitError(
            f"its external data file {location!r} is missing. Copy it beside the model."
        )
    return file


def _read(tensor: onnx.TensorProto, path: Path) -> Array:
    file, offset = _file(tensor, path), int(_entry(tensor, "offset", "0"))
    remaining = file.stat().st_size - offset
    length = int(_entry(tensor, "length", str(remaining)))
    if not 0 <= length <= remaining:
        raise QuantkitError(f"its external data file {file.name!r} is cut short. Copy it again.")
    return np.fromfile(file, np.uint8, length, offset=offset)


def _is_foldable(network: Network, node: Node) -> bool:
    if node.op != "DequantizeLinear" or node.output in network.outputs:
        return False
    integers, scale, zero = (network.constants.get(node.input(index)) for index in range(3))
    if integers is None or scale is None or zero is None or not integers.ndim:
        return False
    is_plain = scale.dtype == np.float32 and scale.ndim < 2 and "block_size" not in node.attributes
    return is_plain and integers.dtype in (np.int8, np.uint8, np.int32)


def _dequantized(network: Network, node: Node) -> Array:
    integers, scale, zero = (network.constants[name] for name in node.inputs)
    shape = np.ones(integers.ndim, int)
    shape[node.attributes.get("axis", 1) % integers.ndim] = scale.size
    values = np.subtract(integers, zero.reshape(shape), dtype=np.float32, order="C")
    values *= scale.reshape(shape)
    return np.asarray(values)
