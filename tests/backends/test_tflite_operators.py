"""Write each operator as TFLite, and compare LiteRT's result with the simulator's."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nets import Net
from tflite_cases import (
    FLOAT,
    IMAGE,
    PARTLY_FLOAT,
    QUANTIZED,
    between_convs,
    case,
    gelu,
    graph,
    shuffle,
)
from tflite_runs import Sampled, Written, cached_target, written

from quantkit.backends.tflite.checks import MOST_STEPS, LiteRT, drift_notes
from quantkit.backends.tflite.converters import CONVERTERS
from quantkit.backends.tflite.refusals import broken_rules
from quantkit.backends.tflite.values import NHWC
from quantkit.backends.tflite.writer import to_graph
from quantkit.graph.operators.table import Kind, operators_with
from quantkit.graph.shapes import trace
from quantkit.quant.encoding import Encoding, Encodings

CASES = QUANTIZED | PARTLY_FLOAT | FLOAT
# These need a scale for each channel.
FLOAT_IN_UINT8 = ("BatchNormalization", "PRelu with wild slopes")
TFLITE = cached_target("tflite")
IMAGES = {"x": "nchw"}


@pytest.mark.parametrize("name", QUANTIZED | PARTLY_FLOAT)
def test_a_quantized_operator_is_within_one_step(name):
    sampled = Sampled(CASES[name]())
    for target, bits in (("tflite", 8), ("tflite-uint8", 8), ("tflite-16x8", 16)):
        model = sampled.written(target)
        assert (model.graph.refused, list(broken_rules(model.graph))) == ({}, [])
        if name in QUANTIZED:
            has_floats = any(tensor.dtype == np.float32 for tensor in model.graph.names)
            assert has_floats == (target == "tflite-uint8" and name in FLOAT_IN_UINT8)
        assert max(map(model.steps, ("built-in", "reference"))) <= min(MOST_STEPS[bits], 8)
        assert model.sqnr("XNNPACK") > 30


@pytest.mark.parametrize("name", CASES)
def test_a_float_operator_gives_the_same_values(name):
    sampled = Sampled(CASES[name](), quantized=name == "Resize cubic")
    model = sampled.written(quantized=False)
    assert model.graph.refused == {}
    assert model.sqnr("built-in") > 100
    if name in FLOAT:  # Now between quantized operators.
        model = sampled.written()
        assert model.steps("built-in") <= 1
        assert model.sqnr("XNNPACK") > 30


def test_every_operator_has_a_case():
    tested = {node.op_type for build in CASES.values() for node in build().nodes}
    assert {*operators_with(*Kind), *CONVERTERS} - tested == set()


def test_the_comparison_sees_an_operator_that_is_wrong():
    model = written(QUANTIZED["LeakyRelu"]())
    model.graph.operators[0].options["alpha"] = 0.05
    assert model.steps("built-in") > 1


@pytest.mark.parametrize("ratio", [0.23, 0.41, 1.37])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("LeakyRelu", [], {"alpha": 0.2}),
        ("LeakyRelu", [], {"alpha": -0.3}),
        ("LeakyRelu", [], {"alpha": 1.5}),
        ("PRelu", [np.array([0.2])], {}),
        ("Relu", [], {}),
        ("Abs", [], {}),
        ("Clip", [-1.0, 3.0], {}),
    ],
)
def test_a_kernel_does_not_shift_the_mean(op, inputs, attributes, ratio):
    """Every level goes through the operator. The kernels alone are off by up to a quarter step."""
    net = Net((1, 1, 16, 16), opset=20)
    net.op(op, net.x, *inputs, out="y", **attributes)
    net.op("ReduceMean", "y", out="mean")
    network = trace(net.network().with_outputs(["y", "mean"]), {})
    data, result = Encoding(2**-5, 0, "int8"), Encoding(2**-5 / ratio, -20, "int8")
    encodings = Encodings({"x": data, "y": result})
    feed = {"x": np.float32(data.dequantize(np.arange(-128, 128))).reshape(1, 1, 16, 16)}
    model = Written(network, encodings, to_graph(network, encodings, TFLITE, {}), feed)
    levels = LiteRT(model.file, "built-in").run(model.inputs)[0].astype(int)
    errors = levels.ravel() - result.quantize(model.simulated["y"]).ravel()
    assert np.abs(errors.reshape(2, -1).mean(axis=1)).max() < 0.04


def test_a_global_mean_is_not_shifted():
    """The zero point is 0.4 steps from a whole number, on the result's scale."""
    net = Net((1, 200, 4, 4))
    net.op("GlobalAveragePool", net.x, out="y")
    data, result = Encoding(0.01, 44, "int8"), Encoding(0.01 / 2.6, 0, "int8")
    network, encodings = net.network(), Encodings({"x": data, "y": result})
    feed = {"x": np.float32(data.fake_quantize(net.feeds(1)[0]["x"] * 0.8))}
    model = Written(network, encodings, to_graph(network, encodings, TFLITE, IMAGES), feed)
    levels = LiteRT(model.file, "built-in").run(model.inputs)[0].astype(int)
    assert abs((levels.ravel() - result.quantize(model.simulated["y"]).ravel()).mean()) < 0.1


def test_a_leaky_relu_that_no_mean_follows_keeps_its_fast_kernel():
    assert written(case("LeakyRelu", alpha=0.2)()).codes == ["LEAKY_RELU"]


def test_a_normalization_multiplies_by_the_reciprocal_of_its_root():
    codes = written(CASES["LayerNormalization"](), quantized=False).codes
    assert "RSQRT" in codes
    assert not {"SQRT", "DIV"} & set(codes)


def test_an_id_that_comes_from_outside_may_be_negative():
    net = Net((1,))
    net.op("Gather", net.weights(9, 4), net.input("ids", (3,), np.int64), out="rows")
    net.op("Add", "rows", net.x)
    network, feed = net.network(), {"x": np.float32([1]), "ids": np.array([-1, 8, -9])}
    model = Written(network, Encodings(), to_graph(network, Encodings(), TFLITE, {}), feed)
    assert model.sqnr("built-in") > 100


def squeeze_and_excite(net, x):
    means = net.op("Flatten", net.op("GlobalAveragePool", x))
    gate = net.op("HardSigmoid", net.op("Gemm", means, net.weights(4, 4)))
    net.op("Mul", x, net.op("Reshape", gate, [1, 4, 1, 1]))


def convnext(net, x):
    last = net.op("LayerNormalization", net.op("Transpose", x, perm=NHWC), np.ones(4))
    last = gelu(net, net.op("MatMul", last, net.weights(4, 4)))
    net.op("Add", x, net.op("Transpose", last, perm=[0, 3, 1, 2]))


def float_then_gemm(net, x):
    net.op("Gemm", net.op("Flatten", net.op("Sin", x)), net.weights(5, 168), transB=1)


def detection_head(net, x):
    net.op("Softmax", net.op("Transpose", net.op("Reshape", x, [1, 4, -1]), perm=[0, 2, 1]))


@pytest.mark.parametrize(
    ("build", "transposes"),
    [
        (QUANTIZED["Gemm of an image"], 0),
        (QUANTIZED["Softmax"], 0),
        (between_convs(squeeze_and_excite), 0),
        (between_convs(convnext), 0),
        (between_convs(detection_head), 0),
        (between_convs(float_then_gemm), 0),
        (between_convs(shuffle), 1),
    ],
)
def test_only_a_real_transpose_is_written(build, transposes):
    model = written(build(), images=IMAGES)
    assert model.codes.count("TRANSPOSE") == transposes
    assert all(len(tensor.shape) <= 4 for tensor in model.graph.names)
    assert model.sqnr("built-in") > 30


def test_an_input_that_is_no_image_gets_the_layout_that_needs_no_transpose():
    first = written(QUANTIZED["Conv same"]())
    last = written(
        graph(lambda net: net.conv(net.op("Transpose", net.x, perm=[0, 3, 1, 2]), 7, 4))()
    )
    assert [first.graph.inputs["x"].layout, last.graph.inputs["x"].layout] == [NHWC, (0, 1, 2, 3)]
    assert first.codes == last.codes == ["CONV_2D"]


def test_the_ports_of_one_shape_have_one_layout_so_that_states_can_be_fed_back():
    net = Net(IMAGE)
    net.conv(net.x, 4, 4, out="next_x")
    net.op("MatMul", net.input("b", IMAGE), net.weights(7, 7), out="next_b")
    net.model = lambda: Net.model(net, "next_x", "next_b")
    graph = written(net).graph
    assert len({port.layout for port in (*graph.inputs.values(), *graph.outputs.values())}) == 1


def test_the_drift_of_a_bilinear_resize_is_noted():
    [note] = drift_notes(written(CASES["Resize by a third"]()).graph)
    assert "'resize0' up to 0.04 pixels off" in note
    assert drift_notes(written(CASES["Resize bilinear"]()).graph) == []


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("HardSwish spelled out", ["HARD_SWISH"]),
        ("Gelu spelled out", ["GELU"]),
        ("Conv grouped", ["CONV_2D"]),
        ("Relu after Add", ["CONV_2D", "ADD"]),
        ("Resize at half pixels", ["RESIZE_NEAREST_NEIGHBOR"]),
        ("Swish", ["MUL", "LOGISTIC", "MUL"]),
    ],
)
def test_the_operators_that_chips_know_are_used(name, codes):
    assert written(QUANTIZED[name](), images=IMAGES).codes == codes


def test_a_relu_that_symmetric_integers_do_not_give_is_fused():
    model = written(QUANTIZED["Relu after Add"](), "tflite-16x8", images=IMAGES)
    assert model.graph.operators[-1].options["fusedActivationFunction"] == "RELU"


@given(st.data())
def test_any_chain_of_moves_keeps_every_element_in_its_place(data):
    net, shape = Net(IMAGE), [*IMAGE]
    x = net.conv(net.x, 4, 4)
    for op in data.draw(st.lists(st.sampled_from("TTRRSCP"), min_size=1, max_size=5)):
        axis = data.draw(st.integers(0, len(shape) - 1))
        if op == "T":
            order = data.draw(st.permutations(range(len(shape))))
            x, shape = net.op("Transpose", x, perm=order), [shape[each] for each in order]
        elif op == "R":
            shape = [math.prod(shape)]
            for _ in range(data.draw(st.integers(0, 4))):
                size = data.draw(st.sampled_from([n for n in range(1, 9) if shape[-1] % n == 0]))
                shape[-1:] = size, shape[-1] // size
            x = net.op("Reshape", x, shape)
        elif op == "S":
            x, shape[axis] = net.op("Slice", x, [-1], [-999], [axis], [-2]), (shape[axis] + 1) // 2
        elif op == "C":
            x, shape[axis] = net.op("Concat", x, net.op("Neg", x), axis=axis), 2 * shape[axis]
        else:
            x, shape[axis] = (
                net.op("Pad", x, np.eye(2 * len(shape), dtype=int)[axis]),
                shape[axis] + 1,
            )
    assert written(net, quantized=False).sqnr("built-in") > 100
