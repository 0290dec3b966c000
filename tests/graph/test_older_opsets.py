"""Lowering the opset keeps the function, at every size of a dynamic axis."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import Net, needs_opset_24, run_model
from onnx import helper
from onnx.reference import ReferenceEvaluator

from quantkit.errors import QuantkitError
from quantkit.graph.equivalence import EquivalenceCheck
from quantkit.graph.load import load_network
from quantkit.graph.passes.prepare import Preparation
from quantkit.graph.shapes import trace

pytestmark = needs_opset_24

FIXED, DYNAMIC = (2, 4, 7, 6), ("n", 4, "h", "w")
SIZES = {FIXED: [FIXED], DYNAMIC: [FIXED, (1, 4, 10, 9), (3, 4, 8, 13)]}
RANDOM = np.random.default_rng(0)
GAIN, OFFSET = RANDOM.uniform(0.5, 2, (2, 4))
GRID = RANDOM.uniform(-1, 1, (2, 5, 5, 2))
BOXES = np.array([[0.5, 1, 7, 9], [2, 2.5, 6, 8]])
NO_AXES = np.zeros(0, np.int64)


def one(op, *inputs, **attributes):
    return lambda net: net.op(op, net.x, *inputs, **attributes)


def resize(scales="", sizes="", coordinates="half_pixel", mode="linear", roi="", **attributes):
    attributes |= {"mode": mode, "coordinate_transformation_mode": coordinates}
    return one("Resize", roi, scales, sizes, **attributes)


def dilated(op, **attributes):
    return one(op, kernel_shape=[2, 3], dilations=[2, 1], **attributes)


def integers(net, dtype=onnx.TensorProto.INT32):
    return net.op("Cast", net.op("Mul", net.op("Abs", net.x), 5.0), to=dtype)


def split_by_shape(net):
    rest = net.op("Sub", net.op("Shape", net.x, start=-1), [2])
    return net.op("Split", net.x, net.op("Concat", rest, [2], axis=0), axis=3, out=["a", "b"])


def attention(net):
    return net.op("Attention", net.x, net.x, net.x, is_causal=1, scale=0.7)


def last_axis_first(net):
    return net.op("Transpose", net.x, perm=[0, 2, 3, 1])


ANY_SIZE = {
    "Celu": one("Celu", alpha=0.4),
    "Gelu": one("Gelu"),
    "Gelu tanh": one("Gelu", approximate="tanh"),
    "HardSwish": one("HardSwish"),
    "Mish": one("Mish"),
    "Swish alpha": one("Swish", alpha=1.7),
    "Softmax default": one("Softmax"),
    "LogSoftmax axis": one("LogSoftmax", axis=1),
    "Hardmax default": one("Hardmax"),
    "Hardmax axis": one("Hardmax", axis=-3),
    "LayerNormalization": lambda net: net.op(
        "LayerNormalization", last_axis_first(net), GAIN, OFFSET, epsilon=0.1, out=["y", "m", "r"]
    ),
    "RMSNormalization": lambda net: net.op("RMSNormalization", last_axis_first(net), GAIN, axis=3),
    "GroupNormalization": one("GroupNormalization", GAIN, OFFSET, num_groups=2, epsilon=0.1),
    "Pad axes": one("Pad", [1, 2, 0, 3], 0.5, [-1, 2]),
    "Pad wrap": one("Pad", [0, 0, 2, 0, 0, 0, 1, 3], mode="wrap"),
    "Pad wrap axes": one("Pad", [2, 1], "", [3], mode="wrap"),
    "Reshape allowzero": lambda net: net.op(
        "Reshape", last_axis_first(net), net.op("Shape", net.x), allowzero=1
    ),
    "Reshape to empty": lambda net: net.op(
        "Reshape", net.op("Slice", net.x, [0], [0], [1]), [0, 5], allowzero=1
    ),
    "Shape": one("Shape", start=1, end=-1),
    "Split uneven": one("Split", axis=2, num_outputs=3, out=["a", "b", "c"]),
    "Split computed": split_by_shape,
    "Trilu": one("Trilu"),
    "Trilu lower": one("Trilu", -1, upper=0),
    "ReduceMean": one("ReduceMean", [2, -1], keepdims=0),
    "ReduceMax all": one("ReduceMax", NO_AXES),
    "ReduceSum noop": one("ReduceSum", NO_AXES, noop_with_empty_axes=1),
    "ReduceL1 noop": one("ReduceL1", noop_with_empty_axes=1),
    "ReduceMin noop with axes": one("ReduceMin", [1], noop_with_empty_axes=1),
    "ArgMax last": lambda net: net.op("ArgMax", integers(net), axis=2, select_last_index=1),
    "AveragePool undilated": one("AveragePool", kernel_shape=[2, 2], dilations=[1, 1]),
    "AveragePool": dilated("AveragePool", strides=[2, 2]),
    "AveragePool pads": dilated("AveragePool", pads=[1, 1, 1, 0]),
    "AveragePool counted pads": dilated("AveragePool", pads=[1, 1, 1, 0], count_include_pad=1),
    "LpPool": dilated("LpPool", p=3),
    "Resize axes": resize([1.5, 2.0], axes=[3, -2]),
    "Resize axes sizes": resize(sizes=[5, 11], axes=[2, 3], mode="nearest"),
    "Resize region": resize(
        sizes=[5, 5], axes=[2, 3], coordinates="tf_crop_and_resize", roi=[0.1, 0.2, 0.9, 0.7]
    ),
    "Resize not larger": resize(sizes=[9, 9], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    "Resize not smaller": resize(sizes=[5, 4], axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
    "Resize antialias up": resize([1, 1, 2.0, 1.5], antialias=1),
    "Resize symmetric whole": resize([1, 1, 2.0, 3.0], coordinates="half_pixel_symmetric"),
    "CastLike": lambda net: net.op("CastLike", integers(net), net.x),
    "GreaterOrEqual": lambda net: net.op("GreaterOrEqual", integers(net), np.int32(2)),
    "Clip of integers": lambda net: net.op("Clip", integers(net), np.int32(1), np.int32(3)),
    "Add of bytes": lambda net: net.op("Add", integers(net, onnx.TensorProto.UINT8), np.uint8(3)),
    "ReduceMax of booleans": lambda net: net.op("ReduceMax", net.op("Greater", net.x, 1.5), [1]),
    "Pow of integer": one("Pow", 3),
    "CenterCropPad": one("CenterCropPad", [9, 5], axes=[2, 3]),
    "Attention": attention,
    "AffineGrid": lambda net: net.op(
        "AffineGrid",
        RANDOM.normal(size=(2, 2, 3)),
        net.op("Concat", [2], net.op("Shape", net.x, start=1), axis=0),
    ),
}
FIXED_SIZE = {
    "Resize antialias": resize([1, 1, 0.5, 0.4], antialias=1),
    "Resize antialias cubic": resize(sizes=[3, 4], axes=[2, 3], mode="cubic", antialias=1),
    "Resize symmetric": resize([1, 1, 1.5, 0.6], coordinates="half_pixel_symmetric"),
    "Resize whole ratio": resize(
        sizes=[14, 20], axes=[2, 3], keep_aspect_ratio_policy="not_larger"
    ),
    "Resize symmetric shrinking": resize(
        [0.6, 0.7], axes=[2, 3], coordinates="half_pixel_symmetric", antialias=1
    ),
    "LpPool ceil": one("LpPool", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    "AveragePool ceil": dilated("AveragePool", strides=[3, 2], ceil_mode=1),
    "RoiAlign": one("RoiAlign", BOXES, [0, 1], output_height=2, output_width=2, spatial_scale=0.5),
    "RoiAlign old": one(
        "RoiAlign", BOXES, [0, 1], coordinate_transformation_mode="output_half_pixel"
    ),
    "ScatterND": one("ScatterND", [[0, 1], [1, 3]], RANDOM.normal(size=(2, 7, 6)), reduction="max"),
    "ScatterElements": one(
        "ScatterElements", [[[[4, 0]]]], [[[[1.0, 2]]]], axis=3, reduction="add"
    ),
}


def lowered(net, outputs, opset):
    """Without samples, as for `inspect`: the result must not rely on the equivalence check."""
    model = Preparation(
        net.network(*outputs), opset, EquivalenceCheck([], []), ()
    ).network.to_proto()
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    onnx.checker.check_model(model)
    return model


def check(build, shape, opset, source=24):
    net = Net(shape, opset=source)
    outputs = np.atleast_1d(build(net)).tolist()
    model = lowered(net, outputs, opset)
    for size in SIZES[shape]:
        feed = {"x": RANDOM.normal(size=size).astype(np.float32)}
        pairs = zip(run_model(net.model(*outputs), feed), run_model(model, feed), strict=True)
        for expected, found in pairs:
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(("shape", "opset"), [(FIXED, 12), (DYNAMIC, 11), (DYNAMIC, 18)])
@pytest.mark.parametrize("name", ANY_SIZE)
def test_an_operator_keeps_its_meaning(name, shape, opset):
    check(ANY_SIZE[name], shape, opset)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", FIXED_SIZE)
def test_an_operator_of_fixed_size_keeps_its_meaning(name, opset):
    check(FIXED_SIZE[name], FIXED, opset, source=19)


@pytest.mark.parametrize("mode", [None, "linear", "nearest", "cubic"])
def test_grid_sample_modes_get_their_old_names(mode):
    check(one("GridSample", GRID, mode=mode), FIXED, 19, source=20)


@pytest.mark.parametrize("axis", [(), ("", 1)])
def test_the_axis_of_a_dft_stays(axis):
    check(lambda net: net.op("DFT", net.op("Unsqueeze", net.x, [-1]), *axis), FIXED, 17)


@pytest.mark.parametrize("name", ["Gelu tanh", "LogSoftmax axis", "Split uneven", "Resize axes"])
def test_nodes_inside_a_body_are_lowered(name):
    def build(net):
        inner = Net(opset=net.opset)
        result = np.atleast_1d(ANY_SIZE[name](inner))[0]
        nodes = [helper.make_node("Constant", [], [c.name], value=c) for c in inner.constants]
        declared = [helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)]
        body = helper.make_graph(nodes + inner.nodes, "body", [], declared)
        condition = net.op(
            "Greater", net.op("ReduceMax", net.x, keepdims=0), net.const(0.0, "zero")
        )
        return net.op("If", condition, then_branch=body, else_branch=body)

    check(build, DYNAMIC, 11)


def test_rotary_embedding_keeps_its_meaning():
    angles = RANDOM.normal(size=(2, 7, 3))
    check(one("RotaryEmbedding", np.cos(angles), np.sin(angles), interleaved=1), FIXED, 12)


def test_a_batch_first_lstm_is_transposed():
    """onnxruntime cannot run this layout, so ONNX's reference gives the expected values."""
    net = Net((2, 5, 3))
    weights = net.weights(1, 16, 3), net.weights(1, 16, 4)
    outputs = net.op("LSTM", net.x, *weights, hidden_size=4, layout=1, out=["y", "h"])
    [feed] = net.feeds(1)
    expected = ReferenceEvaluator(net.model(*outputs)).run(None, feed)
    for wanted, found in zip(expected, run_model(lowered(net, outputs, 13), feed), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (FIXED_SIZE["Resize antialias"], "Resize .* antialias, except for fixed sizes"),
        (one("GridSample", GRID), "GridSample .* this operator"),
        (one("ScatterND", [[0], [0]], "x", reduction="add"), "ScatterND .* reduction 'add'"),
        (one("GatherND", [[0], [1]], batch_dims=1), "GatherND .* batch_dims = 1"),
        (one("RoiAlign", BOXES / 10, [0, 0]), "RoiAlign .* 'half_pixel'"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(build, message):
    net = Net(DYNAMIC, opset=20)
    with pytest.raises(QuantkitError, match=message):
        lowered(net, [build(net)], 11)


def test_a_softmax_of_unknown_rank():
    def build(net):
        squeezed = net.op("Squeeze", net.op("ReduceMax", net.x, [0]))  # of every axis of size 1
        return net.op("Softmax", squeezed, axis=1)

    check(build, DYNAMIC, 12)


def test_one_group_normalization_after_another():
    def build(net):
        y = net.op("GroupNormalization", net.x, GAIN, OFFSET, num_groups=2)
        return net.op("GroupNormalization", y, GAIN, OFFSET, num_groups=1)

    check(build, DYNAMIC, 19, source=21)


def test_the_deprecated_group_normalization_is_replaced_as_it_is_read():
    net = Net(FIXED, opset=18)
    net.op("GroupNormalization", net.x, GAIN[:2], OFFSET[:2], num_groups=2)
    [feed], network = net.feeds(1), load_network(Path(net.save()))
    groups = feed["x"].reshape(2, 2, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = (normal * GAIN[:2, None] + OFFSET[:2, None]).reshape(FIXED)
    assert trace(network, {}).tensors[net.nodes[-1].output[0]].shape == FIXED
    np.testing.assert_allclose(run_model(network, feed)[0], expected, atol=1e-5)
