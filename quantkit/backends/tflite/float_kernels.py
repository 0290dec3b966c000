"""Compute in float where a platform has an operator for floats, but not for the type in use."""

from collections.abc import Iterable

import numpy as np

from quantkit.backends.tflite.platforms import Platform
from quantkit.backends.tflite.tensors import FLOAT, NUMBERS, Operator, call, converted

# The inputs that have the result's type, where that is not the first one alone.
DATA_INPUTS = {"FLOOR_MOD": (0, 1), "PADV2": (0, 2), "SELECT_V2": (1, 2)}


def use_float_kernels(operators: Iterable[Operator], platform: Platform) -> None:
    """Change the operators in place, in the order of execution. Their results stay the same.

    float32 holds each boolean, each quantized value, and each integer up to 2**24.
    """
    for operator in operators:
        code, dtype = operator.code, operator.outputs[0].dtype
        has_only_floats = platform.lacks(code, dtype) and not platform.lacks(code, FLOAT)
        if has_only_floats and dtype != np.uint8:  # TFLite Micro cannot quantize floats to uint8.
            _wrap_in_conversions(operator)
        operator.number = next(NUMBERS)  # It runs after those that were added.


def _wrap_in_conversions(operator: Operator) -> None:
    """Add the operator for floats. The old one becomes the conversion of that result."""
    inputs, [result] = list(operator.inputs), operator.outputs
    for index in DATA_INPUTS.get(operator.code, (0,)):
        inputs[index].derived.clear()  # A conversion that exists may run too late.
        inputs[index] = converted(inputs[index], FLOAT)
    floats = call(operator.code, inputs, result.shape, FLOAT, **operator.options)
    back = converted(floats, result.format).source
    assert back
    operator.code, operator.inputs, operator.options = back.code, back.inputs, back.options
