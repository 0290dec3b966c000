import numpy as np
import pytest
from nets import Net, keyword_spotter, plain_net
from onnx import numpy_helper
from prepared_graphs import ops, prepared

from quantkit.errors import QuantkitError
from quantkit.graph.editing import constant
from quantkit.graph.equivalence import EquivalenceCheck
from quantkit.graph.opsets import with_ir_at_most, with_oldest_ir
from quantkit.graph.passes import prepare as preparation
from quantkit.graph.passes.prepare import PASSES, Preparation
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.quant.lowering import lower


def batch_norm(net, x, channels):
    return net.op("BatchNormalization", x, *net.rng.uniform(0.5, 2, (4, channels)), epsilon=0.1)


def test_weights_in_constant_nodes_and_behind_operators_are_folded():
    net = Net()
    held = net.op("Constant", value=numpy_helper.from_array(net.weights(3, 5).astype(np.float32)))
    net.op("Conv", net.x, net.op("Unsqueeze", net.op("Transpose", held), [2, 3]))
    assert ops(net) == ["Conv"]


@pytest.mark.parametrize(("batch", "left"), [(1, []), ("n", ["Shape", "Slice", "Concat"])])
def test_shape_arithmetic_is_folded_only_where_the_shape_is_fixed(batch, left):
    net = Net((batch, 3, 4, 4))
    net.shapes["x"] = (1, 3, 4, 4)
    rows = net.op("Slice", net.op("Shape", net.x), [0], [1])
    net.op("Reshape", net.x, net.op("Concat", rows, [-1], axis=0))
    assert ops(net) == [*left, "Reshape"]


def test_a_constant_that_would_grow_large_keeps_its_node():
    net = Net((1, 1))
    net.op("Add", net.x, net.op("Expand", [1.0], [2048, 1024]))
    assert ops(net) == ["Expand", "Add"]


@pytest.mark.parametrize(
    ("op", "data", "weight", "attributes"),
    [
        ("Conv", (1, 4, 6, 6), (6, 2, 3, 3), {"group": 2}),
        ("Conv", (1, 4, 9), (6, 4, 3), {}),
        ("ConvTranspose", (1, 4, 6, 6), (4, 3, 2, 2), {"group": 2}),
        ("Gemm", (5, 4), (6, 4), {"transB": 1, "alpha": 3.0}),
        ("Gemm", (5, 4), (4, 6), {}),
        ("MatMul", (5, 4), (4, 6), {}),
    ],
)
def test_bias_batch_norm_and_scale_fold_into_the_layer(op, data, weight, attributes):
    net, per_channel = Net(data), (6,) + (1,) * (len(data) - 2)
    y = net.op(op, net.x, net.weights(*weight), **attributes)
    y = batch_norm(net, net.op("Add", net.rng.normal(size=per_channel), y), 6)
    net.op("Add", net.op("Div", y, net.rng.uniform(1, 2, per_channel)), 0.5)
    assert ops(net) == ["Gemm" if op == "MatMul" else op]


def test_nothing_folds_into_a_layer_that_has_another_reader():
    net = Net()
    raw = net.conv(net.x, 3, 4)
    assert ops(net, raw, batch_norm(net, raw, 4)) == ["Conv", "BatchNormalization"]


def test_a_constant_along_another_axis_is_not_a_bias():
    net = Net()
    net.op("Add", net.conv(net.x, 3, 12), net.rng.normal(size=12))
    assert ops(net) == ["Conv", "Add"]


def test_folding_leaves_a_shared_weight_to_its_other_reader():
    net = Net()
    weight = net.const(net.weights(4, 3, 3, 3))
    first, second = (net.op("Conv", net.x, weight) for _ in range(2))
    assert ops(net, batch_norm(net, first, 4), second) == ["Conv", "Conv"]


@pytest.mark.parametrize(
    ("inputs", "mode", "folds"),
    [
        ([[0, 0, 1, 0, 0, 0, 2, 3]], "constant", True),
        ([[0, 0, 1, 1, 0, 0, 1, 1], 0.5], "constant", False),
        ([[0, 0, 1, 1, 0, 0, 1, 1]], "reflect", False),
        ([[0, 0, -1, 1, 0, 0, 1, 1]], "constant", False),
        ([[1, 0, 1, 1, 0, 0, 1, 1]], "constant", False),
    ],
)
def test_only_spatial_zeros_fold_into_a_conv(inputs, mode, folds):
    net = Net()
    net.conv(net.op("Pad", net.x, *inputs, mode=mode), 3, 4)
    assert ops(net) == (["Conv"] if folds else ["Pad", "Conv"])


def test_identities_and_dead_code_are_removed_and_the_output_keeps_its_name():
    net = Net()
    net.op("Exp", net.conv(net.x, 3, 2))
    net.op("Identity", net.op("Dropout", net.conv(net.op("Cast", net.x, to=1), 3, 4)), out="y")
    network = prepared(net)
    assert [(node.op, node.output) for node in network.nodes] == [("Conv", "y")]
    assert len(network.constants) == 2


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda op, x: op("Max", 0.0, x), ["Relu"]),
        (lambda op, x: op("Min", op("Max", x, [0.0]), 0.6), ["Clip"]),
        (lambda op, x: op("Max", op("Min", x, 0.6), 0.0), ["Clip"]),
        (lambda op, x: op("Min", 0.6, op("Relu", x)), ["Clip"]),
        (lambda op, x: op("Max", x, op("Mul", x, 0.1)), ["LeakyRelu"]),
        (lambda op, x: op("Max", op("Div", x, 5.0), x), ["LeakyRelu"]),
        (lambda op, x: op("Max", x, 0.1), ["Max"]),
        (lambda op, x: op("Max", x, np.zeros((1,) * 5)), ["Max"]),
        (lambda op, x: op("Max", x, op("Mul", x, 2.0)), ["Mul", "Max"]),
        (lambda op, x: op("Min", op("Relu", x), -1.0), ["Relu", "Min"]),
    ],
)
def test_a_relu_that_is_spelled_with_max_or_min_becomes_one_operator(activation, expected):
    net = Net()
    activation(net.op, net.conv(net.x, 3, 4))
    assert ops(net) == ["Conv", *expected]


def test_a_relu_with_other_readers_stays_with_its_layer():
    net = Net()
    relu = net.op("Relu", net.conv(net.x, 3, 4))
    assert ops(net, relu, net.op("Min", relu, 0.6)) == ["Conv", "Relu", "Min"]


@pytest.mark.parametrize("gate_first", [False, True])
def test_hard_swish_is_fused_in_either_form(gate_first):
    net = Net()
    gate = net.op("Clip", net.op("Add", 3.0, net.x), 0.0, 6.0)
    if gate_first:
        net.op("Mul", net.x, net.op("Div", gate, 6.0))
    else:
        net.op("Div", net.op("Mul", gate, net.x), 6.0)
    assert ops(net) == ["HardSigmoid", "Mul"]


def mean(net, x, axes, keepdims=1):
    if net.opset < 18:
        return net.op("ReduceMean", x, axes=axes, keepdims=keepdims)
    return net.op("ReduceMean", x, axes, keepdims=keepdims)


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (lambda net: mean(net, net.x, [-1, -2]), ["GlobalAveragePool"]),
        (lambda net: mean(net, net.x, [2, 3], 0), ["GlobalAveragePool", "Flatten"]),
        (lambda net: mean(net, mean(net, net.x, [2]), [3]), ["GlobalAveragePool"]),
        (lambda net: mean(net, mean(net, net.x, [3], 0), [2], 0), ["GlobalAveragePool", "Flatten"]),
        (
            lambda net: mean(net, net.op("Reshape", net.x, [0, 0, -1]), [-1]),
            ["GlobalAveragePool", "Squeeze"],
        ),
        (lambda net: mean(net, net.x, [3]), ["ReduceMean"]),
        (lambda net: mean(net, net.x, [1, 2], 0), ["ReduceMean"]),
        (lambda net: mean(net, net.x, [1, 2, 3]), ["ReduceMean"]),
        (
            lambda net: mean(net, net.op("Reshape", net.x, [0, 6, -1]), [2]),
            ["Reshape", "ReduceMean"],
        ),
    ],
)
def test_a_mean_over_the_image_becomes_a_global_pool(spelling, expected, opset):
    net = Net(opset=opset)
    spelling(net)
    assert ops(net) == expected


def test_a_normalization_over_the_image_keeps_its_means():
    net = Net()
    centred = net.op("Sub", net.x, mean(net, net.x, [2, 3]))
    variance = mean(net, net.op("Pow", centred, 2.0), [2, 3])
    net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-5)))
    assert ops(net).count("ReduceMean") == 2


def test_each_layer_gets_its_own_weight_and_a_bias():
    net = Net()
    weight = net.const(net.weights(3, 3, 1, 1), "w")
    net.op("Conv", net.op("Conv", net.x, weight), weight)
    first, second = (node.inputs[1:] for node in prepared(net).nodes)
    assert first[0] == "w"
    assert len({*first, *second}) == 4


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_raising_the_opset_keeps_the_meaning_of_old_operators(mode):
    net = Net(opset=9)
    y = net.op("Upsample", net.op("Clip", net.x, min=0.0, max=0.5), [1, 1, 2.0, 3.0], mode=mode)
    net.op("Softmax", y, axis=1)
    assert prepared(net, opset=13).opset == 13


def test_an_opset_that_cannot_be_reached_is_refused():
    net = Net()
    net.op("Einsum", net.x, equation="nchw->nhw")
    with pytest.raises(QuantkitError, match=r"Einsum.*opset 11 does not have"):
        prepared(net, opset=11)


def corrupt_weight(editor):
    conv = editor.nodes("Conv")[0]
    editor.set_constant(conv, 1, constant(conv, 1) * 1.05)
    yield conv.name


def test_a_pass_that_changes_the_result_is_undone(monkeypatch):
    monkeypatch.setattr(preparation, "PASSES", [("corrupt", corrupt_weight)])
    assert ops(plain_net(), undone=["corrupt"]) == ["Conv", "Relu", "Conv"]


def test_a_saturated_output_does_not_hide_a_wrong_pass(monkeypatch):
    monkeypatch.setattr("quantkit.methods.preparation.PASSES", (("corrupt", corrupt_weight),))
    net = Net()
    net.op("Sigmoid", net.op("Conv", net.x, net.weights(2, 3, 1, 1), [25.0, 30.0]))
    [rewrite] = net.calibrate().report.rewrites
    assert (rewrite.kept, rewrite.note) == (False, "changed the result")


def test_the_report_has_the_error_of_each_rewrite():
    net = Net()
    batch_norm(net, net.conv(net.x, 3, 4), 4)
    [rewrite] = net.calibrate().report.rewrites
    assert (rewrite.name, rewrite.kept) == ("fold BatchNorm", True)
    assert 0 < rewrite.worst_error < 1e-5
    assert 100 < rewrite.sqnr_db < 200


def test_no_pass_changes_the_network_that_it_is_given():
    network = keyword_spotter("paddle", 30).network().with_header(ir_version=10)
    before = network.to_proto().SerializeToString()
    result = Preparation(network, 13, EquivalenceCheck([], []), PASSES).network
    with_ir_at_most(with_oldest_ir(network), 4)
    lower(network, Encodings({"y": Encoding(1.0, 0)}))
    assert len(result.nodes) < len(network.nodes)
    assert network.to_proto().SerializeToString() == before
