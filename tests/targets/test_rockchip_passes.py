"""The passes that Rockchip's targets list, and what those targets refuse."""

import itertools

import numpy as np
import pytest
from nets import Net, run_model

import quantkit
from quantkit.graph.editing import Editor
from quantkit.targets.passes import load_pass

SHAPE, DOUBLE = (1, 2, 7, 8), np.array([1, 1, 2, 1.5])


def rewritten(net, name):
    """Return the nodes after the pass, which must keep the result."""
    editor, feed = Editor(net.network()), net.feeds(1)[0]
    list(load_pass(name)[1](editor))
    result = editor.result()
    np.testing.assert_allclose(run_model(result, feed), run_model(net.model(), feed), atol=1e-5)
    return result.nodes


def single(op, *inputs, opset=19, **attributes):
    net = Net(SHAPE, opset=opset)
    net.op(op, net.x, *inputs, **attributes)
    return net


@pytest.mark.parametrize(
    "net",
    [
        single("Ceil"),
        single("Celu"),
        single("Celu", alpha=0.4),
        single("Selu"),
        single("Selu", alpha=0.5, gamma=2.0),
        single("Softsign"),
        single("Max", 0.2),
        single("Min", 0.2),
        single("Min", np.zeros((1,) * 5)),
        single("Min", np.linspace(-1, 1, 8), "x"),
        single("ReduceL1"),
        single("ReduceL1", [1], keepdims=0),
        single("ReduceL1", axes=[2], opset=13),
        single("ReduceSumSquare", axes=[1, 3], keepdims=0, opset=12),
    ],
)
def test_rare_operators_are_replaced(net):
    assert net.nodes[0].op_type not in {n.op for n in rewritten(net, "rare_operators_as_common")}


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("cubic", ("", DOUBLE), {"mode": "cubic"}),
        ("cubic", ("", np.ones(4)), {"mode": "cubic"}),
        ("cubic", ("", "", [5, 11]), {"mode": "cubic", "axes": [-1, 2], "exclude_outside": 1}),
        (
            "aligned",
            ("", DOUBLE),
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        ),
    ],
)
def test_a_resize_becomes_matmuls(name, inputs, attributes):
    nodes = rewritten(single("Resize", *inputs, **attributes), f"{name}_resize_as_matmuls")
    assert {node.op for node in nodes} <= {"MatMul", "Transpose", "Identity"}


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_becomes_padding(op):
    for kernel, stride, pad in itertools.product((2, 3), (1, 2, 3), (0, 1)):
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        counts = {"count_include_pad": 1 - pad} if op == "AveragePool" else {}
        [node] = rewritten(single(op, ceil_mode=1, **window, **counts), "pools_without_ceil_mode")
        assert "ceil_mode" not in node.attributes


def test_an_average_pool_counts_its_pads():
    net = single("AveragePool", kernel_shape=[3, 2], strides=[2, 1], auto_pad="SAME_UPPER")
    pool, _ = rewritten(net, "average_pools_with_pads")
    assert pool.attributes["count_include_pad"] == 1


POOL = {"kernel_shape": [3, 3], "strides": [2, 2]}


@pytest.mark.parametrize(
    ("target", "net", "words"),
    [
        ("rk3562", single("Atan"), "cannot run Atan"),
        ("rv1126b", single("MaxPool", dilations=[2, 2], **POOL), "a DilatedMaxPool"),
        ("rv1126", single("MaxPool", dilations=[2, 2], **POOL), "a DilatedMaxPool"),
    ],
)
def test_what_cannot_be_rewritten_is_refused(target, net, words):
    [refusal] = quantkit.inspect(net.model(), target=target).refusals
    assert words in refusal
