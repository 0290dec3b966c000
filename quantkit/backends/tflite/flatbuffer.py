"""Write a graph as a .tflite file, with the schema that `ai-edge-litert` ships."""

import hashlib
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantkit import __version__
from quantkit.arrays import Array
from quantkit.backends.tflite.tensors import KERNELS, Operator, Tensor
from quantkit.backends.tflite.writer import Graph

SCHEMA_VERSION, IDENTIFIER, SIGNATURE = 3, b"TFL3", "serving_default"
ALIGNMENT = 16  # Microcontrollers and NPUs read the constants in place.
ENUMS = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    "outputType": schema.TensorType,
}
# The versions in which operators got plain types, and broadcasts of more than four axes.
LATER_TYPES = {
    "bool": {"GATHER": 3, "PAD": 5, "PADV2": 5, "STRIDED_SLICE": 3, "TRANSPOSE": 3},
    "int32": {"ABS": 5, "SIGN": 2},
}
BROADCASTS_MANY_AXES = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}


class AlignedBuffer:
    """A buffer that the schema's `ModelT` can pack. Its own `BufferT` does not align the data."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> Any:
        builder.Prep(ALIGNMENT, len(self.data))
        vector = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def to_flatbuffer(graph: Graph) -> bytes:
    index = {tensor: number for number, tensor in enumerate(graph.names)}
    buffers: dict[bytes, tuple[int, AlignedBuffer]] = {}  # by digest: equal constants share one
    codes: dict[tuple[str, int], int] = {}

    def buffer_of(array: Array | None) -> int:
        if array is None:
            return 0
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        entry = (len(buffers) + 1, AlignedBuffer(data))
        return buffers.setdefault(hashlib.sha256(data).digest(), entry)[0]

    operators = [
        _table(
            "Operator",
            opcodeIndex=codes.setdefault((operator.code, _version(operator)), len(codes)),
            inputs=[index[tensor] for tensor in operator.inputs],
            outputs=[index[tensor] for tensor in operator.outputs],
            **_options(operator),
        )
        for operator in graph.operators
    ]
    tensors = [
        _tensor(tensor, name, buffer_of(tensor.data)) for tensor, name in graph.names.items()
    ]
    inputs = {name: index[value.tensor] for name, value in graph.inputs.items()}
    outputs = {name: index[value.tensor] for name, value in graph.outputs.items()}
    subgraph = _table(
        "SubGraph",
        name="main",
        tensors=tensors,
        operators=operators,
        inputs=list(inputs.values()),
        outputs=list(outputs.values()),
    )
    signature = _table(
        "SignatureDef",
        signatureKey=SIGNATURE,
        inputs=_tensor_maps(inputs, graph.signature),
        outputs=_tensor_maps(outputs, graph.signature),
    )
    model = _table(
        "Model",
        version=SCHEMA_VERSION,
        description=f"quantkit {__version__}",
        operatorCodes=[_operator_code(*pair) for pair in codes],
        subgraphs=[subgraph],
        buffers=[schema.BufferT(), *(buffer for _, buffer in buffers.values())],
        signatureDefs=[signature],
    )
    builder = flatbuffers.Builder(sum(len(buffer.data) for _, buffer in buffers.values()) + 2**20)
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


def _table(kind: str, /, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    assert vars(table).keys() >= fields.keys(), (kind, fields.keys())
    vars(table).update(fields)
    return table


def _tensor_maps(ports: dict[str, int], names: Mapping[str, str]) -> list[Any]:
    return [_table("TensorMap", name=names.get(n, n), tensorIndex=i) for n, i in ports.items()]


def _tensor(tensor: Tensor, name: str, buffer: int) -> Any:
    quantization = None
    if stored := tensor.parameter or tensor.encoding:
        quantization = _table(
            "QuantizationParameters",
            scale=np.asarray(stored.scale, np.float32).ravel(),
            zeroPoint=np.asarray(stored.zero_point, np.int64).ravel(),
            quantizedDimension=tensor.parameter.axis if tensor.parameter else 0,
        )
    return _table(
        "Tensor",
        name=name,
        shape=np.array(tensor.shape, np.int32),
        hasRank=True,
        type=getattr(schema.TensorType, tensor.dtype.name.upper()),
        buffer=buffer,
        quantization=quantization,
    )


def _options(operator: Operator) -> dict[str, Any]:
    kind = KERNELS[operator.code].options
    if not kind:
        return {}
    fields = {
        key: getattr(ENUMS[key], value) if key in ENUMS else np.asarray(value).item()
        for key, value in operator.options.items()
    }
    return {
        "builtinOptionsType": getattr(schema.BuiltinOptions, kind),
        "builtinOptions": _table(kind, **fields),
    }


def _operator_code(code: str, version: int) -> Any:
    """Older runtimes read the code from a field of one byte."""
    number = getattr(schema.BuiltinOperator, code)
    in_one_byte = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table(
        "OperatorCode", builtinCode=number, deprecatedBuiltinCode=in_one_byte, version=version
    )


def _version(operator: Operator) -> int:
    """Return the version for the operator's type, or a later one that added a feature in use."""
    code = operator.code
    typed = operator.outputs[0] if code in ("QUANTIZE", "TRANSPOSE_CONV") else operator.inputs[0]
    for_type = LATER_TYPES.get(typed.dtype.name, {}).get(code, KERNELS[code].version(typed.dtype))
    return max(for_type, _feature_version(operator))


def _feature_version(operator: Operator) -> int:
    code, options, inputs = operator.code, operator.options, operator.inputs
    has_many_axes = len(operator.outputs[0].shape) > 4
    is_dilated = options.get("dilationHFactor", 1) * options.get("dilationWFactor", 1) > 1
    scales = [tensor.encoding.scale for tensor in (*inputs, *operator.outputs) if tensor.encoding]
    if code == "CONV_2D" and inputs[0].shape[-1] != inputs[1].shape[-1]:
        return 6  # It has groups.
    if code in ("PAD", "PADV2", "STRIDED_SLICE", "TRANSPOSE") and has_many_axes:
        return 4
    if code in BROADCASTS_MANY_AXES and has_many_axes and inputs[0].shape != inputs[1].shape:
        return BROADCASTS_MANY_AXES[code]
    if code == "MUL" and len(scales) == 3:
        first, second, result = np.array(scales, np.float32)
        return 3 if first * second / result >= 1 else 1
    if code == "RESIZE_NEAREST_NEIGHBOR" and options:
        return 3
    return 2 if code == "DEPTHWISE_CONV_2D" and is_dilated else 1
