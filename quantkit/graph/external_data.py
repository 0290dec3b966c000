"""ONNX external data: weights that are stored in files next to the model's file."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from quantkit.errors import QuantkitError
from quantkit.graph.nesting import all_nodes
from quantkit.graph.network import MAX_PARAMETER_SIZE, MOST_INLINE_BYTES, Network, Tensor
from quantkit.utils.arrays import Array

SUFFIX = ".data"
ALIGNMENT = 4096  # so that a runtime can memory-map each weight


def take_external_weights(model: onnx.ModelProto, path: Path) -> dict[str, Array]:
    """Load the model's external data.

    Large weights are returned, and become inputs of the model. The others are stored in the model.
    """
    external, graph = {}, model.graph
    declared = {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        if _is_external(tensor) and dtype.kind in "iuf" and math.prod(shape) > MAX_PARAMETER_SIZE:
            content = _read(tensor, path)[: math.prod(shape) * dtype.itemsize]
            external[tensor.name] = content.view(dtype).reshape(shape)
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


def model_files(network: Network, name: str) -> dict[str, list[bytes | memoryview]]:
    """Return the model's files as byte chunks. Only a very large model has external data."""
    size = sum(array.nbytes for array in network.constants.values())
    external = network.large_constants if size > MOST_INLINE_BYTES else {}
    pieces: list[bytes | memoryview] = []
    for array in external.values():
        pieces += [np.ravel(array).view(np.uint8).data, bytes(_padding(array))]
    message = with_external_weights(network, external, name + SUFFIX).SerializeToString()
    return {name: [message]} | ({name + SUFFIX: pieces} if pieces else {})


def with_external_weights(
    network: Network, external: Mapping[str, Array], file: str
) -> onnx.ModelProto:
    """Return a model that refers to the `external` constants as consecutive data in `file`."""
    model, offset = network.to_proto(external), 0
    del model.graph.input[len(network.inputs) :]
    for key, array in external.items():
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=key, data_type=data_type, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        entries = {"location": file, "offset": offset, "length": array.nbytes}
        for field, value in entries.items():
            tensor.external_data.add(key=field, value=str(value))
        offset += array.nbytes + _padding(array)
    return model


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
    if not any(
        file.is_relative_to(folder) for folder in (path.parent.resolve(), path.resolve().parent)
    ):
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
    if not 0 <= (length := int(_entry(tensor, "length", str(remaining)))) <= remaining:
        raise QuantkitError(f"its external data file {file.name!r} is cut short. Copy it again.")
    return np.fromfile(file, np.uint8, length, offset=offset)
