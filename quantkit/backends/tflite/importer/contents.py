"""What a tensor of the file holds: its type, its scales and, for a constant, its elements."""

import math
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.files import FileTensor
from quantkit.backends.tflite.importer.schema import SPARSE_INDEX_TYPES
from quantkit.backends.tflite.importer.tables import Allowance, DamagedError, Table
from quantkit.backends.tflite.tensors import FLOAT
from quantkit.errors import QuantkitError
from quantkit.quant.encoding import Encoding, QuantizedArray

FLOATS = ("float32", "float16", "bfloat16", "float64")
QUANTIZED = ("uint8", "int8", "int16", "int4")
PLAIN = ("bool", "uint8", "int8", "int16", "int32", "int64")


def is_quantized(tensor: FileTensor) -> bool:
    """A bias is not counted: the kernels ignore its scale."""
    table = tensor.quantization
    if not table or tensor.type not in QUANTIZED:
        return False
    if table.number("detailsType"):
        raise QuantkitError(f"{tensor.name!r} is quantized by blocks. Give the float model.")
    return bool(table.array("scale", "<f4").size)


def dtype_of(tensor: FileTensor) -> np.dtype[Any]:
    """Return the type of the tensor's real values in the ONNX graph."""
    if tensor.type in FLOATS or is_quantized(tensor):
        return FLOAT
    if tensor.type not in PLAIN:
        raise QuantkitError(f"quantkit cannot read {tensor.name!r}, whose type is {tensor.type}.")
    return np.dtype(tensor.type)


def encoding_of(tensor: FileTensor) -> Encoding | None:
    """Return the encoding of a computed tensor."""
    if not is_quantized(tensor):
        return None
    scale, zero_point = _scales(tensor)
    if scale.size > 1 or tensor.type == "int4":
        raise QuantkitError(f"{tensor.name!r} is computed, so it needs one scale and 8 or 16 bits.")
    if not scale:
        raise DamagedError(f"{tensor.name!r} has the scale 0")
    return Encoding(scale.item(), zero_point.item(), tensor.type)  # type: ignore[arg-type]


def constant_of(tensor: FileTensor, allowance: Allowance) -> Array | QuantizedArray:
    dtype, elements = dtype_of(tensor), _elements(tensor)
    if tensor.sparsity:
        allowance.spend(math.prod(tensor.shape) * dtype.itemsize)
        elements = _dense(elements, tensor.shape, tensor.sparsity)
    if elements.size != math.prod(tensor.shape):
        raise DamagedError(f"{tensor.name!r} has {elements.size} values, which is not its size")
    elements = elements.reshape(tensor.shape)
    if not is_quantized(tensor):
        return elements.astype(dtype, copy=False)
    assert tensor.quantization
    scale, zero_point = _scales(tensor)
    axis = tensor.quantization.number("quantizedDimension") if scale.ndim else 0
    if scale.ndim and (axis < 0 or tensor.shape[axis : axis + 1] != scale.shape):
        raise DamagedError(f"{tensor.name!r} has {scale.size} scales, which fit no axis")
    return QuantizedArray(elements, scale, zero_point.astype(elements.dtype), axis)


def _scales(tensor: FileTensor) -> tuple[Array, Array]:
    """Return the scale and the zero point: one of each, or a list of each."""
    assert tensor.quantization
    scale = tensor.quantization.array("scale", "<f4")
    zero_point = tensor.quantization.array("zeroPoint", "<i8")
    if zero_point.size <= 1:
        zero_point = np.full(scale.shape, zero_point.sum())
    limits = np.iinfo(tensor.type.replace("int4", "int8"))
    fit_the_type = (limits.min <= zero_point).all() and (zero_point <= limits.max).all()
    is_valid = np.isfinite(scale).all() and (scale >= 0).all() and zero_point.size == scale.size
    if not (is_valid and fit_the_type):
        raise DamagedError(f"{tensor.name!r} has an impossible scale or zero point")
    return scale.squeeze(), zero_point.squeeze()


def _elements(tensor: FileTensor) -> Array:
    data = tensor.data
    assert data is not None
    if tensor.type == "int4":  # Two share a byte, with the first in the low bits.
        halves = np.stack([data << 4, data], axis=1).view(np.int8) >> 4
        return halves.ravel()[: math.prod(tensor.shape)]
    if tensor.type == "bool":
        return np.asarray(data != 0)
    dtype = np.dtype(tensor.type)  # numpy knows bfloat16 from ml_dtypes, which onnx imports.
    return data[: data.size - data.size % dtype.itemsize].view(dtype)


def _dense(values: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    """Unpack the TACO format: each level is an axis, or the place within a block of an axis."""
    order, blocked = sparsity.integers("traversalOrder"), sparsity.integers("blockMap")
    levels = list(sparsity.tables("dimMetadata", "DimensionMetadata"))
    sizes = [
        *shape,
        *(levels[order.index(len(shape) + n)].number("denseSize") for n in range(len(blocked))),
    ]
    for block, axis in enumerate(blocked, len(shape)):
        sizes[axis] //= sizes[block]
    if min(sizes) < 1 or math.prod(sizes) != math.prod(shape):
        raise DamagedError("the blocks of a sparse weight do not fit its shape")
    stored = [sizes[axis] for axis in order]
    places = np.zeros(1, np.int64)
    for size, level in zip(stored, levels, strict=True):
        if level.number("format"):
            counts, indices = (
                np.diff(_indices(level, "arraySegments")),
                _indices(level, "arrayIndices"),
            )
            if counts.min() < 0 or counts.sum() != indices.size:
                raise DamagedError("the indices of a sparse weight do not fit each other")
            places = np.repeat(places * size, counts) + indices
        else:
            sparsity.allowance.spend(places.nbytes * size)
            places = (places[:, None] * size + np.arange(size)).ravel()
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values
    # Each block goes next to its axis.
    axes = sorted(range(len(sizes)), key=[*range(len(shape)), *blocked].__getitem__)
    return dense.reshape(stored).transpose([order.index(axis) for axis in axes]).ravel()


def _indices(level: Table, name: str) -> Array:
    vector = level.table(name, "Int32Vector")
    if vector is None:
        raise DamagedError("a sparse weight has no indices")
    return vector.array("values", SPARSE_INDEX_TYPES[level.number(f"{name}Type")]).astype(np.int64)
