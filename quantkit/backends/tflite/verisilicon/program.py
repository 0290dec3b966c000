"""Translate a TFLite graph into operations of TIM-VX, as the converters for this NPU do.

The NPU's windows need the channels first, and a reshape needs the file's order. `Value` adds the
transposes between the two. TIM-VX lists the innermost axis first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.tensors import (
    Operator,
    Tensor,
    before_reshape,
    call,
    reshaped,
    reshaped_copy,
)
from quantkit.backends.tflite.values import Value, broadcast, concatenated, inverse, pick
from quantkit.backends.tflite.writer import Graph

NCHW = (0, 3, 1, 2)  # of a TFLite image, whose own order is NHWC
PAD_MODES = {"CONSTANT": 0, "SYMMETRIC": 2, "REFLECT": 3}


@dataclass(frozen=True)
class Program:
    """A graph for the NPU, and the TFLite tensors that its outputs hold."""

    graph: Graph
    results: Sequence[Value]

    @classmethod
    def of(cls, source: Graph) -> "Program":
        """The outputs are the file's, and the NPU puts them in the file's layout."""
        wanted = [value.tensor for value in source.outputs.values()]
        values = _values(source)
        results = [Value.plain(values[t].stored_as(range(len(t.shape)))) for t in wanted]
        return cls._giving(source, values, results)

    @classmethod
    def showing(cls, source: Graph, wanted: Iterable[Tensor]) -> "Program":
        """The outputs are these tensors of the file, as the NPU stores them."""
        values = _values(source)
        return cls._giving(source, values, [values[tensor] for tensor in wanted])

    @classmethod
    def _giving(
        cls, source: Graph, values: Mapping[Tensor, Value], results: Sequence[Value]
    ) -> "Program":
        inputs = {name: values[value.tensor] for name, value in source.inputs.items()}
        named = {source.purposes[each]: values[each.outputs[0]] for each in source.operators}
        ports = dict.fromkeys(_port(value) for value in results)
        outputs = {f"output {number}": Value.plain(port) for number, port in enumerate(ports)}
        return cls(Graph(inputs, outputs, named, {}), results)

    def read(self, file: BinaryIO) -> list[Array]:
        """Read the outputs of one sample, and return the `results`."""
        ports = (value.tensor for value in self.graph.outputs.values())
        stored = {port: np.fromfile(file, port.dtype, port.size) for port in ports}
        return [
            stored[_port(value)].reshape(value.tensor.shape).transpose(inverse(value.layout))
            for value in self.results
        ]

    def write(self, folder: Path) -> None:
        """Write graph.txt and constants.bin, which run_graph.cc reads."""
        inputs = [value.tensor for value in self.graph.inputs.values()]
        outputs = [value.tensor for value in self.graph.outputs.values()]
        operations = [_operation(operator) for operator in self.graph.operators]
        used = [tensor for each in operations for tensor in (*each.inputs, each.result)]
        numbers = {tensor: number for number, tensor in enumerate(dict.fromkeys(inputs + used))}
        roles = dict.fromkeys(inputs, "input") | dict.fromkeys(outputs, "output")

        def listed(tensors: Iterable[Tensor]) -> str:
            return _list([numbers[tensor] for tensor in tensors])

        lines = [_tensor_line(tensor, roles.get(tensor)) for tensor in numbers]
        lines.append(f"ports {listed(inputs)} {listed(outputs)}")
        for each in operations:
            ends = f"{listed(each.inputs)} {listed([each.result])}"
            lines.append(f"{each.name} {_list(each.numbers)} {ends}")
        (folder / "graph.txt").write_text("\n".join(lines), encoding="ascii")
        constants = (tensor.data.tobytes() for tensor in numbers if tensor.data is not None)
        (folder / "constants.bin").write_bytes(b"".join(constants))


@dataclass(frozen=True)
class _Operation:
    name: str  # of its class in TIM-VX
    numbers: Sequence[float]  # in the order in which run_graph.cc reads them
    inputs: Sequence[Tensor]
    result: Tensor


def _values(source: Graph) -> dict[Tensor, Value]:
    values = {v.tensor: Value.plain(_unconnected(v.tensor)) for v in source.inputs.values()}
    for operator in source.operators:
        operands = [values.get(t) or Value.plain(_unconnected(t)) for t in operator.inputs]
        values[operator.outputs[0]] = _translated(operator, operands)
    return values


def _port(value: Value) -> Tensor:
    """A reshape is only a view, and the driver fills just one of two outputs that share data."""
    tensor = before_reshape(value.tensor)
    if tensor.source:
        return tensor
    return tensor.derived.setdefault("output", reshaped_copy(tensor, tensor.shape))


def _unconnected(tensor: Tensor) -> Tensor:
    return replace(tensor, derived={})


def _translated(operator: Operator, operands: Sequence[Value]) -> Value:
    y = _OPERATIONS[operator.code].translate(operator, operands)
    activation = operator.options.get("fusedActivationFunction")
    return y.apply(activation) if activation else y


def _operation(operator: Operator) -> _Operation:
    """`Value` writes its reshapes, transposes and joins with TFLite's parameters."""
    code, inputs, result = operator.code, operator.inputs, operator.outputs[0]
    name = operator.options.get("name", _OPERATIONS[code].name)
    numbers, last = operator.options.get("numbers", ()), len(result.shape) - 1
    if code == "RESHAPE":
        numbers, inputs = result.shape[::-1] or (1,), inputs[:1]
    elif code == "TRANSPOSE":
        numbers, inputs = [last - axis for axis in _integers(inputs[1])[::-1]], inputs[:1]
    elif code == "CONCATENATION":
        numbers = (last - operator.options["axis"], len(inputs))
    return _Operation(name, numbers, inputs, result)


def _tensor_line(tensor: Tensor, role: str | None) -> str:
    role = role or ("inner" if tensor.data is None else "constant")
    stored = tensor.parameter or tensor.encoding
    scale, zero_point = (
        (np.ravel(stored.scale), np.ravel(stored.zero_point)) if stored else ([0], [0])
    )
    shape = _list(tensor.shape[::-1] or (1,))
    return f"{role} {tensor.dtype} {float(scale[0])} {int(zero_point[0])} {shape}"


def _list(numbers: Sequence[float]) -> str:
    return " ".join(map(str, (len(numbers), *numbers)))


def _integers(tensor: Tensor) -> list[int]:
    assert tensor.data is not None
    return [int(number) for number in tensor.data.ravel()]


def _like(operator: Operator, x: Value, *others: Tensor, **options: object) -> Value:
    """Apply the operator to `x` in the layout that it has. `options` are for `_operation`."""
    result = operator.outputs[0]
    return x.apply(operator.code, *others, shape=result.shape, format=result.format, **options)


def _image(x: Value) -> Value:
    return Value(x.stored_as(NCHW), NCHW) if x.rank == 4 else x


def _kernel(weight: Tensor) -> Tensor:
    assert weight.data is not None
    data = weight.data.transpose(NCHW)
    return replace(weight, shape=data.shape, data=data)


def _axis(x: Value, axis: int) -> int:
    return x.rank - 1 - x.position(axis)


def _innermost_first(x: Value, by_axis: Sequence[int]) -> tuple[int, ...]:
    return pick(by_axis, x.layout[::-1])


def _window(
    operator: Operator, extent: Sequence[int], fine: Sequence[int], coarse: Sequence[int]
) -> list[int]:
    """Return the pads at the left, right, top and bottom, and the strides."""
    strides, pads = (operator.options["strideW"], operator.options["strideH"]), []
    for axis, size, stride in zip((2, 1), extent, strides, strict=True):
        total = max((coarse[axis] - 1) * stride + size - fine[axis], 0)
        pads += [total // 2, total - total // 2]
    return [*pads, *strides]


def _convolution(operator: Operator, operands: Sequence[Value]) -> Value:
    x, weight, bias = operands
    _, height, width, inputs = weight.shape
    dilations = [operator.options.get(f"dilation{side}Factor", 1) for side in "WH"]
    extent = [(size - 1) * step + 1 for size, step in zip((width, height), dilations, strict=True)]
    numbers = [*_window(operator, extent, x.shape, operator.outputs[0].shape), *dilations]
    groups = x.shape[-1] // inputs
    parameters = (_kernel(weight.tensor), bias.tensor)
    if operator.code == "CONV_2D" and groups > 1:
        options = {"name": "GroupedConv2d", "numbers": [*numbers, groups]}
    else:
        options = {"numbers": [*numbers, operator.options.get("depthMultiplier", 0)]}
    return _like(operator, _image(x), *parameters, **options)


def _transposed_convolution(operator: Operator, operands: Sequence[Value]) -> Value:
    _, weight, x, bias = operands
    outputs, height, width, _ = weight.shape
    shape = operator.outputs[0].shape
    window = _window(operator, (width, height), shape, x.shape)
    gaps = [max(stride - size, 0) for stride, size in zip(window[4:], (width, height), strict=True)]
    beyond = gaps if operator.options["padding"] == "SAME" else [0, 0]
    numbers = [*window, width, height, *beyond, outputs]
    return _like(operator, _image(x), _kernel(weight.tensor), bias.tensor, numbers=numbers)


def _pool(operator: Operator, operands: Sequence[Value]) -> Value:
    [x], kernel = operands, (operator.options["filterWidth"], operator.options["filterHeight"])
    window = _window(operator, kernel, x.shape, operator.outputs[0].shape)
    is_average = int(operator.code == "AVERAGE_POOL_2D")
    return _like(operator, _image(x), numbers=[*window, *kernel, is_average])


def _fully_connected(operator: Operator, operands: Sequence[Value]) -> Value:
    x, weight, bias = operands
    rows = Value.plain(x.stored_as((0, 1)))
    return _like(operator, rows, weight.tensor, bias.tensor, numbers=weight.shape[:1])


def _in_file_order(operator: Operator, operands: Sequence[Value]) -> Value:
    """For an operator that changes the number of axes, or reads two tensors by position."""
    stored, result = [x.stored_as(range(x.rank)) for x in operands], operator.outputs[0]
    numbers, last = [], operands[0].rank - 1
    if operator.code == "GATHER":
        numbers = [last - operator.options["axis"]]
    elif operator.code.startswith("ARG"):
        numbers = [last - _integers(stored.pop())[0]]
    return Value.plain(call(operator.code, stored, result.shape, result.format, numbers=numbers))


def _resize(operator: Operator, operands: Sequence[Value]) -> Value:
    placement = [int(key in operator.options) for key in ("alignCorners", "halfPixelCenters")]
    numbers = [int(operator.code == "RESIZE_BILINEAR"), *placement, *operator.outputs[0].shape[1:3]]
    return _like(operator, _image(operands[0]), numbers=numbers)


def _blocks(operator: Operator, operands: Sequence[Value]) -> Value:
    return _like(operator, _image(operands[0]), numbers=[operator.options["blockSize"]] * 2)


def _pad(operator: Operator, operands: Sequence[Value]) -> Value:
    x, pads = operands[0], _integers(operands[1].tensor)
    numbers = [PAD_MODES[operator.options.get("mode", "CONSTANT")]]
    numbers += [*_innermost_first(x, pads[::2]), *_innermost_first(x, pads[1::2])]
    return _like(operator, x, numbers=numbers)


def _slice(operator: Operator, operands: Sequence[Value]) -> Value:
    x, *parameters = operands
    # A range of channels is a view there. With transposes around other slices, the driver crashes.
    if x.shape[:-1] == operator.outputs[0].shape[:-1] and _integers(parameters[2].tensor)[-1] == 1:
        x = _image(x)
    starts, stops, steps = (_innermost_first(x, _integers(each.tensor)) for each in parameters)
    to_the_start = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
    return _like(operator, x, numbers=[to_the_start, *starts, *stops, *steps])


def _tile(operator: Operator, operands: Sequence[Value]) -> Value:
    x, repeats = operands
    return _like(operator, x, numbers=_innermost_first(x, _integers(repeats.tensor)))


def _reduction(operator: Operator, operands: Sequence[Value]) -> Value:
    x, result, axes = operands[0], operator.outputs[0], _integers(operands[1].tensor)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    numbers = [1, *sorted(_axis(x, axis) for axis in axes)]
    reduced = x.apply(operator.code, shape=shape, format=result.format, numbers=numbers)
    return reduced.reshape(result.shape)


def _softmax(operator: Operator, operands: Sequence[Value]) -> Value:
    return _like(operator, operands[0], numbers=[_axis(operands[0], -1)])


def _prelu(operator: Operator, operands: Sequence[Value]) -> Value:
    x, slopes = operands
    slopes = slopes.reshape((1,) * (x.rank - slopes.rank) + slopes.shape)
    return _like(operator, x, slopes.stored_as(x.layout), numbers=[0])


def _function(operator: Operator, operands: Sequence[Value]) -> Value:
    number = operator.options.get("alpha", operator.options.get("approximate", 0))
    return _like(operator, operands[0], numbers=[float(number)])


def _arithmetic(operator: Operator, operands: Sequence[Value]) -> Value:
    return broadcast(operator.code, operands, operator.outputs[0].format)


def _concatenation(operator: Operator, operands: Sequence[Value]) -> Value:
    return concatenated(operands, operator.options["axis"])


def _reshape(operator: Operator, operands: Sequence[Value]) -> Value:
    x = operands[0]
    return Value.plain(reshaped(x.stored_as(range(x.rank)), operator.outputs[0].shape))


def _transpose(operator: Operator, operands: Sequence[Value]) -> Value:
    return operands[0].transpose(_integers(operands[1].tensor))


@dataclass(frozen=True)
class _Row:
    name: str  # of the class in TIM-VX
    translate: Callable[[Operator, Sequence[Value]], Value] = _function


_OPERATIONS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _Row("Conv2d", _convolution)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _Row("Pool2d", _pool)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _Row("Resize", _resize)),
    **dict.fromkeys(("PAD", "MIRROR_PAD"), _Row("Pad", _pad)),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), _Row("DataConvert")),
    "TRANSPOSE_CONV": _Row("DeConv2d", _transposed_convolution),
    "FULLY_CONNECTED": _Row("FullyConnected", _fully_connected),
    "BATCH_MATMUL": _Row("Matmul", _in_file_order),
    "GATHER": _Row("Gather", _in_file_order),
    "ARG_MAX": _Row("ArgMax", _in_file_order),
    "ARG_MIN": _Row("ArgMin", _in_file_order),
    "DEPTH_TO_SPACE": _Row("DepthToSpace", _blocks),
    "SPACE_TO_DEPTH": _Row("SpaceToDepth", _blocks),
    "CONCATENATION": _Row("Concat", _concatenation),
    "RESHAPE": _Row("Reshape", _reshape),
    "TRANSPOSE": _Row("Transpose", _transpose),
    "STRIDED_SLICE": _Row("StridedSlice", _slice),
    "TILE": _Row("Tile", _tile),
    "MEAN": _Row("ReduceMean", _reduction),
    "SUM": _Row("ReduceSum", _reduction),
    "REDUCE_MAX": _Row("ReduceMax", _reduction),
    "REDUCE_MIN": _Row("ReduceMin", _reduction),
    "SOFTMAX": _Row("Softmax", _softmax),
    "LOG_SOFTMAX": _Row("LogSoftmax", _softmax),
    "PRELU": _Row("Prelu", _prelu),
    "MUL": _Row("Multiply", _arithmetic),
    **{
        code: _Row(code.title(), _arithmetic)
        for code in ("ADD", "SUB", "DIV", "MAXIMUM", "MINIMUM")
    },
    "LOGISTIC": _Row("Sigmoid"),
    "HARD_SWISH": _Row("HardSwish"),
    "LEAKY_RELU": _Row("LeakyRelu"),
    **{code: _Row(code.title()) for code in ("ABS", "ELU", "GELU", "RELU", "RELU6", "TANH")},
    **{code: _Row(code.title()) for code in ("CAST", "EXP", "LOG", "RSQRT", "SQRT")},
}
TRANSLATED = frozenset(_OPERATIONS)
