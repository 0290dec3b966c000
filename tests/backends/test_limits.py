"""The limits of QNN, OpenVINO and Paddle-Lite: a form is rewritten, or refused before the work."""

import numpy as np
import pytest
from nets import Net, run_model, skip_if_pools_are_wrong, sqnr
from tflite_cases import FLOAT, PARTLY_FLOAT, QUANTIZED, case

import quantkit
from quantkit.backends.openvino import OPENVINO
from quantkit.backends.paddle import PADDLE_LITE
from quantkit.backends.paddle.forms import in_paddle_forms
from quantkit.backends.qnn import QNN
from quantkit.graph.load import load_network
from quantkit.graph.network import declared_shape
from quantkit.graph.shapes import trace

TOOLCHAINS = {"qnn": QNN, "openvino": OPENVINO, "paddle-lite": PADDLE_LITE}
CASES = QUANTIZED | PARTLY_FLOAT | FLOAT
CASES |= {
    "Det": case("Det", shape=(2, 3, 3)),
    "Conv3d": case("Conv", np.ones((1,) * 5), shape=(1, 1, 2, 2, 2)),
}


def resized(net, x, scale, **attributes):
    return net.op("Resize", x, "", [1.0, 1.0, scale, scale], **attributes)


def spelled_norm(net, x):
    """Its squares are too large for float16."""
    large = net.conv(x, 4, 4, gains=500)
    centred = net.op("Sub", large, net.op("ReduceMean", large, [1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, 2.0), [1])
    return net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-6)))


def windows(net, x):
    parts = net.op("Transpose", net.op("Reshape", x, [2, 2, 2, 4, 2, 4]), perm=[0, 1, 2, 4, 3, 5])
    return net.op("Reshape", parts, [1, 4, 8, 8])


def five_axes(net, x):
    y = net.op("MatMul", net.op("Reshape", x, [2, 2, 2, 4, 8]), net.weights(8, 8))
    return net.op(
        "Reshape",
        net.op("Sum", y, net.op("GlobalMaxPool", y), net.op("ReduceSum", y, [1, -1])),
        [1, 4, 8, 8],
    )


def dense_layers(net, x):
    rows = net.op("Relu", net.op("MatMul", net.op("Reshape", x, [8, 32]), net.weights(32, 32)))
    return net.op("Reshape", net.op("MatMul", rows, net.weights(32, 32)), [1, 4, 8, 8])


def unequal_parts(net, x):
    _, wide = net.op("Split", x, [2, 6], axis=3, out=["narrow", "wide"])
    return net.op("Mul", wide, net.op("Add", wide, net.weights(8, 6)))


def best_values(net, x):
    return net.op("TopK", x, [8], out=["best", "places"])[0]


POOL = {"kernel_shape": [3, 3], "strides": [2, 2]}
# Each of these fails or gives a wrong result in one of the toolchains, unless it is rewritten.
HARD_FORMS = (
    lambda net, x: resized(net, x, 1.5),
    lambda net, x: resized(net, x, 1.3, mode="linear"),
    lambda net, x: resized(net, x, 0.5, mode="linear", antialias=1),
    lambda net, x: net.op("Resize", x, "", "", [1, 4, 16, 12], mode="linear"),
    lambda net, x: net.op("AveragePool", x, ceil_mode=1, **POOL),
    lambda net, x: net.op("AveragePool", x, pads=[1] * 4, count_include_pad=1, **POOL),
    lambda net, x: net.op("MaxPool", x, pads=[0, 0, 1, 1], dilations=[1, 1], **POOL),
    lambda net, x: net.op("Pad", x, [1, 2], 1.5, [2]),
    lambda net, x: net.op("Pad", x, [0, 0, 2, 0, 0, 0, 0, 1], mode="wrap"),
    lambda net, x: net.op("Clip", net.conv(x, 4, 4), -0.5, 0.7),
    lambda net, x: net.op("Celu", net.op("LeakyRelu", x)),
    lambda net, x: net.op("Softmax", x),
    lambda net, x: net.op("PRelu", x, np.linspace(-1, 1, 8)),
    lambda net, x: net.op(
        "Slice", net.op("Gather", x, [-1, 0, 3], axis=2), [-2], [-99], [-1], [-1]
    ),
    lambda net, x: net.op("InstanceNormalization", x, np.ones(4), np.zeros(4)),
    lambda net, x: net.op("Einsum", x, net.weights(4, 4), equation="bchw,kc->bkhw"),
    lambda net, x: net.op("Where", np.tri(8, dtype=bool), x, 0.0),
    lambda net, x: net.op("Concat", net.weights(1, 4, 1, 8), x, axis=2),
    spelled_norm,
    windows,
    five_axes,
    dense_layers,
    unequal_parts,
    best_values,
    lambda net, x: net.op("AveragePool", x, auto_pad="SAME_UPPER", count_include_pad=1, **POOL),
    lambda net, x: net.op("Pad", x, [0, 0, -1, 1, 0, 0, 1, -2], 1.5),
    lambda net, x: net.op("AveragePool", x, pads=[0, 1, 1, 0], **POOL),
    lambda net, x: net.op("AveragePool", x, pads=[1] * 4, count_include_pad=1, ceil_mode=1, **POOL),
)


def hard_net():
    net = Net((1, 4, 8, 8), opset=20)
    x = net.conv(net.x, 4, 4, 1)
    return net, [net.conv(form(net, x), 4, 4, 1) for form in HARD_FORMS]


def prepared(target):
    net, outputs = hard_net()
    run = net.calibrate(*outputs, feeds=net.feeds(4), target=target, no_report=True)
    return run, trace(load_network(run.folder / "model.float.onnx"), {})


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(
            name, marks=pytest.mark.skipif(not tool.python(), reason=f"needs `make {name}`")
        )
        for name, tool in TOOLCHAINS.items()
    ],
)
def test_the_toolchain_runs_every_hard_form(target):
    run, _ = prepared(target)
    assert [check.found for check in quantkit.export(run, target).checks if not check.passed] == []


def test_qnn_gets_only_forms_that_the_htp_has():
    run, network = prepared("qnn")
    ops = [node.op for node in network.nodes]
    assert (ops.count("Resize"), ops.count("LayerNormalization")) == (1, 1)
    assert not {"Celu", "Einsum", "Pow"} & {*ops}
    for node in network.nodes:
        assert not node.attributes.get("ceil_mode")
        assert network.tensors[node.output].rank <= (4 if node.op == "MatMul" else 5)
    model = load_network(run.model_path)
    [clip] = (node for node in model.nodes if node.op == "Clip")
    scale, zero_point = (
        model.constants[name] for name in model.sole_reader(clip.output).inputs[1:]
    )
    limits = [model.constants[name] for name in clip.inputs[1:]]
    assert limits == pytest.approx(scale * (np.array([0, 255]) - zero_point))


def test_openvino_gets_no_padding_that_it_would_fill_wrongly():
    skip_if_pools_are_wrong()
    for node in prepared("openvino")[1].nodes:
        assert not {"antialias", "axes"} & {*node.attributes}
        assert not (node.op == "Pad" and node.input(2))
        assert not (node.attributes.get("count_include_pad") and node.attributes.get("pads"))


def test_paddles_forms_compute_the_same():
    skip_if_pools_are_wrong()
    _, network = prepared("paddle-lite")
    written, feed = in_paddle_forms(network), hard_net()[0].feeds(1)[0]
    assert min(map(sqnr, run_model(network, feed), run_model(written, feed))) > 100
    assert not {"Einsum", "InstanceNormalization", "PRelu"} & {node.op for node in written.nodes}
    reduced = [node.inputs[0] for node in written.nodes if node.op.startswith("Reduce")]
    assert max(written.tensors[name].rank for name in reduced) == 4


@pytest.mark.parametrize(
    ("target", "name", "message"),
    [
        ("qnn", "MaxPool dilated", "MaxPool 'maxpool0_node', a DilatedMaxPool"),
        ("qnn", "ConvTranspose grouped", "a DilatedConvTranspose"),
        ("qnn", "CumSum", "a ReverseCumSum"),
        ("qnn", "Pad of six axes", "Pad 'pad0_node': 'x' has more than 5 axes"),
        ("qnn", "Concat of an empty tensor", "'a' is empty"),
        ("qnn", "Gemm with a bias for each row", "a bias for each row"),
        ("qnn", "Gemm of two inputs", "alpha or beta"),
        ("qnn-a16", "LRN", "only for 8 bits"),
        ("openvino", "Det", "Det 'det0_node'"),
        ("paddle-lite", "GRU", "GRU 'gru1_node'"),
        ("paddle-lite", "Conv3d", "Conv 'conv0_node': it is 3-D"),
    ],
)
def test_what_has_no_rewrite_is_refused_by_its_name(target, name, message):
    assert message in quantkit.inspect(CASES[name]().save(), target=target).refusals[0]


def with_batch(net, x, sizes):
    batch = net.op("Unsqueeze", net.op("Gather", net.op("Shape", x), 0), [0])
    return net.op("Concat", batch, sizes, axis=0)


def tiled_queries(net, x):
    rows = net.op("Reshape", x, with_batch(net, x, [4, -1]))
    queries = net.op("Tile", net.weights(1, 4, 5), with_batch(net, rows, [1, 1]))
    net.op("MatMul", net.op("Concat", rows, queries, axis=2), net.weights(69, 69))


def more_channels(net, x):
    padded = net.conv(net.op("Pad", x, [0, 2, 0, 0, 0, 2, 0, 0]), 8, 4)
    expanded = net.op("Expand", net.weights(1, 4, 1, 1), with_batch(net, x, [4, 8, 8]))
    net.op("Concat", padded, expanded, axis=1)


@pytest.mark.skipif(not OPENVINO.python(), reason="needs `make openvino`")
@pytest.mark.parametrize("head", [tiled_queries, more_channels])
def test_openvino_keeps_the_constant_of_each_channel_with_a_dynamic_batch(head):
    net = Net(("batch", 4, 8, 8), opset=20)
    net.shapes["x"] = (1, 4, 8, 8)
    head(net, net.conv(net.op("Relu", net.conv(net.x, 4, 4, 1)), 4, 4))
    run = net.calibrate(target="openvino", no_report=True)
    assert [c.found for c in quantkit.export(run, "openvino").checks if not c.passed] == []


def test_a_pool_whose_last_window_is_all_padding_keeps_its_size():
    net = Net((1, 4, 5, 5))
    pool = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    net.op("MaxPool", net.conv(net.x, 4, 4), **pool)
    model = load_network(net.calibrate(target="qnn", no_report=True).model_path)
    assert [declared_shape(value) for value in model.outputs.values()] == [(1, 4, 3, 3)]


def test_a_grouped_transposed_convolution_is_refused_only_with_4_bits():
    net = Net((1, 4, 5, 5))
    net.conv(net.op("ConvTranspose", net.conv(net.x, 4, 4), net.weights(4, 2, 2, 2), group=2), 4, 4)
    assert not quantkit.inspect(net.save(), target="qnn").refusals
    assert "with 4-bit weights" in quantkit.inspect(net.save(), target="qnn-w4a8").refusals[0]
