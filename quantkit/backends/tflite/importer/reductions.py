"""Operators that combine the values along some axes: reductions, Softmax and normalizations."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from quantkit.backends.tflite.importer.call import Call, Converter
from quantkit.backends.tflite.importer.contents import dtype_of
from quantkit.backends.tflite.importer.elementwise import cast
from quantkit.backends.tflite.importer.layers import NCHW
from quantkit.backends.tflite.importer.values import Value, broadcast

SMALLEST_L2_NORM = 1e-6
REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
}


def _reduced(op: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduce these axes to size 1."""
    positions = sorted(set(map(x.position, axes)))
    return Value.of(x.draft, x.draft.along(op, x.stored(), positions), x.layout) if axes else x


def _without(x: Value, axes: Sequence[int]) -> Value:
    return x.reshape(np.delete(x.shape, list(axes)).tolist())


def _reduce(op: str, call: Call) -> Value:
    axes = call.integers(1) if call.input().rank else []
    y = _reduced(op, call.input(), axes)
    return y if call.option("keepDims") else _without(y, axes)


def _index_of(op: str, call: Call) -> Value:
    x, [axis] = call.input(), call.integers(1)
    indices = x.apply(op, axis=x.position(axis))
    return _without(cast(indices, dtype_of(call.operator.outputs[0])), [axis])


def _softmax(op: str, call: Call) -> Value:
    x, beta = call.input(), call.option("beta") if op == "Softmax" else 1
    x = x if beta == 1 else x.map("Mul", float(beta))
    return x.apply(op, axis=x.position(-1))


def _top_k(call: Call) -> list[Value]:
    x, [count] = call.input(), call.integers(1)
    results = call.draft.ops("TopK", [x.stored(), [count]], 2, axis=x.position(-1))
    values, indices = (Value.of(call.draft, name, x.layout) for name in results)
    return [values, cast(indices, dtype_of(call.operator.outputs[1]))]


def _cumulative_sum(call: Call) -> Value:
    x, [axis] = call.input(), call.integers(1)
    flags = {name: int(call.option(name)) for name in ("exclusive", "reverse")}
    return x.apply("CumSum", x.position(axis), **flags)


def _l2_normalization(call: Call) -> Value:
    x = call.input()
    return broadcast("Div", x, _reduced("ReduceL2", x, [-1]).map("Clip", SMALLEST_L2_NORM))


def _local_response_normalization(call: Call) -> Value:
    size = 2 * call.option("radius") + 1
    alpha, beta, bias = (float(call.option(name)) for name in ("alpha", "beta", "bias"))
    return call.input().to(NCHW).apply("LRN", size=size, alpha=alpha * size, beta=beta, bias=bias)


CONVERTERS: dict[str, Converter] = {
    **{code: partial(_reduce, op) for code, op in REDUCTIONS.items()},
    "ARG_MAX": partial(_index_of, "ArgMax"),
    "ARG_MIN": partial(_index_of, "ArgMin"),
    "SOFTMAX": partial(_softmax, "Softmax"),
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
    "TOPK_V2": _top_k,
    "CUMSUM": _cumulative_sum,
    "L2_NORMALIZATION": _l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
}
