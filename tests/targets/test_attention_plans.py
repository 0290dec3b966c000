"""How the parts of real attention layers are planned."""

import numpy as np
import pytest
from nets import Net, run_model, sqnr

from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import load_target

SHAPE = (1, 12, 8)


def linear(net, x):
    return net.op("Add", net.op("MatMul", x, net.weights(8, 8)), net.weights(1, 8)[0])


def swapped(net, x):
    return net.op("Transpose", x, perm=[0, 2, 1])


def in_float(net):
    plan = make_plan(net.network(), load_target("uint8"), PlanOptions())
    return [fused.nodes[0].op for fused in plan.fused_ops if fused.float_reason]


def test_linear_attention_divides_by_sums_that_were_not_rounded():
    net = Net(SHAPE)
    queries, keys = (net.op("Relu", net.op("Sub", linear(net, "x"), 0.7)) for _ in "qk")
    values = net.op("Pad", linear(net, "x"), [0, 0, 0, 0, 0, 1], 1.0)
    sums = net.op("MatMul", queries, net.op("MatMul", swapped(net, keys), values))
    weighted, total = (net.op("Slice", sums, [a], [b], [2]) for a, b in ((0, 8), (8, 9)))
    linear(net, net.op("Div", weighted, net.op("Add", total, 1e-5)))
    assert in_float(net) == ["MatMul", "MatMul", "Slice", "Slice", "Add", "Div"]
    run, [feed] = net.calibrate(no_report=True), net.feeds(1)
    assert sqnr(run_model("model.onnx", feed), run_model(run.model_path, feed)) > 15


def test_a_variance_stays_in_float_but_a_gate_that_divides_does_not():
    net = Net(SHAPE)
    x = linear(net, "x")
    variance = net.op("ReduceMean", net.op("Mul", x, x), axes=[1])
    x = linear(net, net.op("Div", linear(net, x), net.op("Sqrt", variance)))
    linear(net, net.op("Div", x, net.op("Add", net.op("Sigmoid", x), 1.0)))
    assert in_float(net) == ["Mul", "ReduceMean", "Sqrt", "Div", "Div"]


@pytest.mark.parametrize("is_rounded_anyway", [True, False])
def test_a_move_after_a_norm_rounds_its_values_only_once(is_rounded_anyway):
    net = Net(SHAPE)
    normalized = net.op("LayerNormalization", linear(net, "x"), np.ones(8))
    first = linear(net, net.op("Slice", normalized, [0], [1], [1]))
    if is_rounded_anyway:
        net.op("Mul", first, linear(net, normalized))
    assert ("Slice" in in_float(net)) != is_rounded_anyway


def test_a_cache_that_a_layer_reads_is_no_result():
    net = Net(SHAPE)
    newest = net.op("ReduceMean", linear(net, "x"), axes=[1])
    cache = net.op("Concat", net.op("Slice", "x", [1], [12], [1]), newest, axis=1)
    answer = linear(net, cache)

    def results(*outputs):
        return make_plan(net.network(*outputs), load_target("uint8"), PlanOptions()).results

    assert results(cache, newest, answer) == [newest, answer]
    assert results(cache) == [cache]
