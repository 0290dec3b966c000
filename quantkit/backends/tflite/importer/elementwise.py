"""Operators that work on each element alone: activations, other functions, and arithmetic."""

from functools import partial, reduce
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from quantkit.backends.tflite.importer.call import Call, Converter
from quantkit.backends.tflite.importer.contents import dtype_of, encoding_of
from quantkit.backends.tflite.importer.values import Value, broadcast
from quantkit.graph.operators.decompositions import gelu

FUSED_ACTIVATIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"}
CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
# The operators that are one ONNX operator, with no attributes.
FUNCTIONS = {
    **{op.upper(): op for op in ("Abs", "Ceil", "Cos", "Elu", "Exp", "Floor", "Log", "Neg")},
    **{op.upper(): op for op in ("Relu", "Round", "Sign", "Sin", "Sqrt", "Tanh")},
    "LOGISTIC": "Sigmoid",
    "LOGICAL_NOT": "Not",
}
COMBINATIONS = {
    **{op.upper(): op for op in ("Add", "Sub", "Mul", "Pow", "Equal", "Greater", "Less")},
    "PRELU": "PRelu",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "SELECT_V2": "Where",
}


def activated(code: str, x: Value) -> Value:
    if code in CLIPS:
        return x.map("Clip", *(np.array(bound, x.dtype) for bound in CLIPS[code]))
    return x.map(FUNCTIONS[code])


def cast(x: Value, dtype: np.dtype[Any]) -> Value:
    return x if x.dtype == dtype else x.map("Cast", to=np_dtype_to_tensor_dtype(dtype))


def _function(call: Call) -> Value:
    return activated(call.operator.code, call.input())


def _combination(op: str, call: Call) -> Value:
    return broadcast(op, *call.inputs())


def _hard_swish(call: Call) -> Value:
    x = call.input()
    return x.map("Mul", x.map("HardSigmoid", alpha=1 / 6, beta=0.5).tensor)


def _gelu(call: Call) -> Value:
    x = call.input()
    return x.holding(gelu(call.draft, x.tensor, "tanh" if call.option("approximate") else "none"))


def _square(x: Value) -> Value:
    return x.map("Mul", x.tensor)


def _divide(op: str, x: Value, divisor: Value) -> Value:
    """Add a Div or a Mod. For some integers, the processor would stop the program."""
    if x.dtype.kind != "f" and divisor.is_constant:
        constants = x.draft.constants
        is_lowest = x.is_constant and (constants[x.tensor] == np.iinfo(x.dtype).min).any()
        if is_lowest or not constants[divisor.tensor].all():
            raise ZeroDivisionError
    return broadcast(op, x, divisor)


def _floor_divide(call: Call) -> Value:
    x, divisor = call.inputs()
    if x.dtype.kind == "f":
        return broadcast("Div", x, divisor).map("Floor")
    return _divide("Div", broadcast("Sub", x, _remainder(call)), divisor)


def _remainder(call: Call) -> Value:
    x, divisor = call.inputs()
    if x.dtype.kind == "f":
        return broadcast("Sub", x, broadcast("Mul", _floor_divide(call), divisor))
    return _divide("Mod", x, divisor)


def _select(call: Call) -> Value:
    """A condition with one axis selects whole rows."""
    condition, first, second = call.inputs()
    ones = (1,) * (first.rank - condition.rank)
    return broadcast("Where", condition.reshape(condition.shape + ones), first, second)


def _cast(call: Call) -> Value:
    """A CAST reads the integers of a quantized tensor, for example as the indices of a table."""
    x, source = call.input(), call.operator.inputs[0]
    if source and (encoding := encoding_of(source)):
        x = x.map("Div", encoding.scale).map("Round").map("Add", float(encoding.zero_point))
    return cast(x, dtype_of(call.operator.outputs[0]))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys((*FUNCTIONS, *CLIPS), _function),
    **{code: partial(_combination, op) for code, op in COMBINATIONS.items()},
    # Every value is held as real numbers, so these have nothing to compute.
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY"), Call.input),
    "LEAKY_RELU": lambda call: call.input().map("LeakyRelu", alpha=float(call.option("alpha"))),
    "HARD_SWISH": _hard_swish,
    "GELU": _gelu,
    "RSQRT": lambda call: call.input().map("Sqrt").map("Reciprocal"),
    "SQUARE": lambda call: _square(call.input()),
    "SQUARED_DIFFERENCE": lambda call: _square(_combination("Sub", call)),
    "ADD_N": lambda call: reduce(partial(broadcast, "Add"), call.inputs()),
    "NOT_EQUAL": lambda call: _combination("Equal", call).map("Not"),
    "DIV": lambda call: _divide("Div", *call.inputs()),
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": _remainder,
    "SELECT": _select,
    "CAST": _cast,
}
