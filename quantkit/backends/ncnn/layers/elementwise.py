"""ncnn's layers that work on each value, or on pairs of values."""

import math
from functools import reduce

import numpy as np

from quantkit.backends.ncnn.layers.converter import Converter, LayerContext
from quantkit.graph.builder import Builder

LARGEST = float(np.finfo(np.float32).max)
BINARY = dict(enumerate(["Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Sub", "Div", "Pow"]))
FIRST_REVERSED = 7
UNARY = {0: "Abs", 1: "Neg", 2: "Floor", 3: "Ceil", 5: "Sqrt", 7: "Exp", 8: "Log", 9: "Sin"}
UNARY |= {10: "Cos", 11: "Tan", 12: "Asin", 13: "Acos", 14: "Atan", 15: "Reciprocal", 16: "Tanh"}


def fused_activation(at: LayerContext, x: str) -> str:
    graph, values = at.graph, at.layer.numbers(10)
    return {
        0: lambda: x,
        1: lambda: graph.op("Relu", x),
        2: lambda: graph.op("LeakyRelu", x, alpha=values[0]),
        3: lambda: graph.op("Clip", x, values[0], values[1]),
        4: lambda: graph.op("Sigmoid", x),
        5: lambda: _mish(graph, x),
        6: lambda: graph.op("Mul", x, graph.op("HardSigmoid", x, alpha=values[0], beta=values[1])),
    }[at.layer.whole(9)]()


def _mish(graph: Builder, x: str) -> str:
    return graph.op("Mul", x, graph.op("Tanh", graph.op("Softplus", x)))


def _hard_sigmoid(at: LayerContext, x: str) -> str:
    return at.graph.op(
        "HardSigmoid", x, alpha=at.layer.number(0, 0.2), beta=at.layer.number(1, 0.5)
    )


def _relu(at: LayerContext, x: str) -> str:
    slope = at.layer.number(0)
    return at.graph.op("LeakyRelu", x, alpha=slope) if slope else at.graph.op("Relu", x)


def _gelu(at: LayerContext, x: str) -> str:
    op = at.graph.op
    if at.layer.whole(0):
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        gate = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = op("Erf", op("Mul", x, math.sqrt(0.5)))
    return op("Mul", op("Mul", x, op("Add", gate, 1.0)), 0.5)


def _unary(at: LayerContext, x: str) -> str:
    match kind := at.layer.whole(0):
        case 4:
            return at.graph.op("Mul", x, x)
        case 6:
            return at.graph.op("Reciprocal", at.graph.op("Sqrt", x))
    return at.graph.op(UNARY[kind], x)


def _binary(at: LayerContext, a: str, b: str = "") -> str:
    kind, scalar = at.layer.whole(0), at.layer.number(2)
    pair = (a, scalar) if at.layer.whole(1) else (_lifted(at, a, b), _lifted(at, b, a))
    return at.graph.op(BINARY[kind], *(pair[::-1] if kind >= FIRST_REVERSED else pair))


def _lifted(at: LayerContext, x: str, other: str) -> str:
    """Fewer axes line up with the outer ones, unless they are a vector that does not fit there."""
    own, rank = at.graph.shape(x), at.rank(other)
    if len(own) >= rank or (len(own) == 2 and own[1] != at.graph.shape(other)[1]):
        return x
    return at.graph.op("Unsqueeze", x, list(range(len(own), rank)))


def _eltwise(at: LayerContext, *blobs: str) -> str:
    op, factors = {0: "Mul", 1: "Add", 2: "Max"}[at.layer.whole(0)], at.layer.numbers(1)
    if op == "Add" and factors:
        pairs = zip(blobs, factors, strict=True)
        blobs = tuple(x if factor == 1 else at.graph.op("Mul", x, factor) for x, factor in pairs)
    return reduce(lambda a, b: at.graph.op(op, a, b), blobs)


def _dropout(at: LayerContext, x: str) -> str:
    return x if (scale := at.layer.number(0, 1)) == 1 else at.graph.op("Mul", x, scale)


def _softmax(at: LayerContext, x: str) -> str:
    at.layer.whole(1)  # It marks that the axis is counted as it is today.
    return at.graph.op("Softmax", x, axis=at.axis(x, at.layer.whole(0)))


CONVERTERS: dict[str, Converter] = {
    "AbsVal": lambda at, x: at.graph.op("Abs", x),
    "BinaryOp": _binary,
    "Clip": lambda at, x: at.graph.op(
        "Clip", x, at.layer.number(0, -LARGEST), at.layer.number(1, LARGEST)
    ),
    "Dropout": _dropout,
    "ELU": lambda at, x: at.graph.op("Elu", x, alpha=at.layer.number(0, 0.1)),
    "Eltwise": _eltwise,
    "GELU": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda at, x: at.graph.op("Mul", x, _hard_sigmoid(at, x)),
    "Mish": lambda at, x: _mish(at.graph, x),
    "ReLU": _relu,
    "Sigmoid": lambda at, x: at.graph.op("Sigmoid", x),
    "Softmax": _softmax,
    "Softplus": lambda at, x: at.graph.op("Softplus", x),
    "Swish": lambda at, x: at.graph.op("Mul", x, at.graph.op("Sigmoid", x)),
    "TanH": lambda at, x: at.graph.op("Tanh", x),
    "UnaryOp": _unary,
}
