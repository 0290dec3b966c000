"""Tests of the export to RKNN. Those that need its toolkit run only after `make rknn`."""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from examples import run_example
from nets import Net, plain_net, run_model, sqnr, write_images

import quantkit
from quantkit import QuantkitError
from quantkit.backends.rknn import RKNN
from quantkit.backends.rknn.checks import (
    built_layers,
    compiler_errors,
    estimates,
    missing_operators,
)
from quantkit.run.export_file import read_contract

needs_toolkit = pytest.mark.skipif(not RKNN.python(), reason="needs `make rknn`")


@pytest.fixture
def no_toolkit(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.delenv(RKNN.variable, raising=False)


def read(run, name):
    return json.loads((run.folder / "rknn" / name).read_bytes())


def channels_last():
    write_images()
    net = Net((1, 12, 12, 3))
    first = net.conv(net.op("Transpose", net.x, perm=[0, 3, 1, 2]), 3, 8)
    net.conv(net.op("LeakyRelu", first), 8, 4, out="y")
    options = {"target": "rk3566", "effort": "fast", "no_report": True}
    return quantkit.calibrate(net.save(), "img", mean=[1, 2, 3], std=60, **options)


def transformer():
    """It has each form that the export writes in another way."""
    net = Net((1, 2, 30, 45), opset=18)

    def linear(x, inputs, outputs):
        product = net.op("MatMul", x, net.weights(outputs, inputs).T)
        return net.op("Add", product, net.weights(1, outputs)[0])

    patches = net.conv(net.x, 2, 8, 15, strides=[16, 8], pads=[3, 2, 1, 0], group=2)
    patches = net.op("Reshape", net.op("Mish", patches), [1, 8, -1])
    tokens = net.op("Transpose", patches, perm=[0, 2, 1])
    normalized = net.op("LayerNormalization", tokens, np.ones(8), np.zeros(8))
    x = linear(net.op("Relu", linear(normalized, 8, 16)), 16, 16)
    gate = net.op("Add", net.op("Erf", net.op("Div", x, 2**0.5)), 1.0)
    x = net.op("Mul", x, gate)  # GELU, without its 1/2
    scores = net.op("MatMul", x, net.op("Transpose", x, perm=[0, 2, 1]))
    net.op("MatMul", net.op("MatMul", scores, x), net.weights(4, 16).T, out="y")
    return net


def test_files_and_ports_without_the_toolkit(no_toolkit):
    run = channels_last()
    result = quantkit.export(run, "rknn")
    assert set(result.files) >= {"build.json", "build.py", "model.onnx"}
    assert (result.checks, "make rknn" in " ".join(result.notes)) == ([], True)
    assert read(run, "build.json") == {
        "target_platform": "rk3566",
        "optimization_level": 2,
        "mean_values": [[1, 2, 3]],
        "std_values": [[60, 60, 60]],
    }
    x = np.random.default_rng(0).uniform(0, 4, (1, 12, 12, 3)).astype(np.float32)
    from_nchw = run_model(run.folder / "rknn/model.onnx", {"x_nchw": x.transpose(0, 3, 1, 2)})
    assert np.array_equal(from_nchw, run_model(run.model_path, {"x": x}))
    [pixels], [y] = (read(run, "deploy.json")[side] for side in ("inputs", "outputs"))
    assert (pixels["name"], pixels["type"], pixels["layout"]) == ("x_nchw", "uint8", "nhwc")
    assert (y["type"], y["zero_point"]) == ("int8", run.encodings.tensors["y"].zero_point - 128)


def image_and_features():
    net = Net((1, 3, 6, 20))
    features = net.conv(net.input("features", (1, 20, 6, 20)), 20, 4)
    net.op("Mul", net.conv(net.x, 3, 4), features, out="y")
    net.op("Flatten", net.conv(features, 4, 2), out="flat")
    return net.calibrate("y", "flat", target="rv1106", no_report=True)


def test_an_rv1106_has_the_buffers_of_its_npu(no_toolkit):
    run = image_and_features()
    quantkit.export(run, "rknn")
    folder = run.folder / "rknn"
    contract = read_contract(folder)
    assert [(port.layout, port.shape) for port in (*contract.inputs, *contract.outputs)] == [
        ("nhwc", (1, 6, 32, 3)),
        ("nc1hwc2", (1, 2, 6, 20, 16)),
        ("nhwc", (1, 6, 20, 4)),
        (None, (1, 240)),
    ]
    assert "#define QUANTKIT_INPUT0_ROW_STRIDE 32\n" in (folder / "deploy.h").read_text()

    def read_as_the_guide_says(port, position):
        buffer = np.fromfile(folder / port.golden_file, np.int8).astype(np.float32)
        return (buffer[position(*np.indices(port.model_shape)[1:])] - port.zero_point) * port.scale

    image, features = contract.inputs
    feed = {
        "x": read_as_the_guide_says(image, lambda c, y, x: (y * 32 + x) * 3 + c),
        "features": read_as_the_guide_says(
            features, lambda c, y, x: ((c // 16 * 6 + y) * 20 + x) * 16 + c % 16
        ),
    }
    y = read_as_the_guide_says(contract.outputs[0], lambda c, y, x: (y * 20 + x) * 4 + c)
    np.testing.assert_allclose(y, run_model(run.model_path, feed)[0], atol=1e-5)
    assert quantkit.compare(run, shutil.copytree(folder / "golden", "dumps"))


@pytest.mark.parametrize(
    ("target", "channels", "step", "expected"),
    [
        ("rv1106", 4, 1, "uint8"),
        ("rk3588", 5, 1, "int8"),
        ("rk3588", 3, 0.5, "float32"),
        ("rv1106", 3, 0.5, "int8"),
    ],
)
def test_mean_and_std_are_built_in_only_where_the_runtime_applies_them(
    no_toolkit, target, channels, step, expected
):
    net = Net((1, channels, 8, 8))
    net.conv(net.x, channels, 4)
    np.save("pixels.npy", step * net.rng.integers(0, 256, (8, channels, 8, 8)).astype(np.float32))
    options = {"mean": [*range(channels)], "std": 60, "effort": "fast", "no_report": True}
    run = quantkit.calibrate(net.save(), "pixels.npy", target=target, layout="nchw", **options)
    quantkit.export(run, "rknn")
    [port] = read_contract(run.folder / "rknn").inputs
    assert port.type == expected
    assert (
        bool(port.built_in_mean)
        == ("mean_values" in read(run, "build.json"))
        == (expected != "int8")
    )


@pytest.mark.parametrize("target", ["rk3588", "rk3588-per-tensor"])
def test_the_toolkits_forms_compute_the_same_integers(no_toolkit, target):
    net = transformer()
    run = net.calibrate(target=target, no_report=True)
    quantkit.export(run, "rknn")
    model = onnx.load(run.folder / "rknn/model.onnx")
    onnx.checker.check_model(model)
    ops = [node.op_type for node in model.graph.node]
    assert [ops.count(op) for op in ("Conv", "MatMul", "Mish", "Div")] == [5, 2, 0, 1]
    attributes = [a for node in model.graph.node for a in node.attribute]
    assert max(size for a in attributes if a.name == "strides" for size in a.ints) == 4
    for feed in net.feeds(3):
        difference = np.subtract(run_model(model, feed), run_model(run.model_path, feed))
        assert np.abs(difference).max() <= 1.01 * run.encodings.tensors["y"].scale
        assert np.mean(difference != 0) < 0.1


def beyond_the_npu():
    """Without its rewrite, each operator here fails in the toolkit, or on an RV1106."""
    net = Net((1, 3, 52, 52), opset=20)
    x = net.op("SpaceToDepth", net.conv(net.x, 3, 2), blocksize=2)
    x = net.op("Add", x, net.conv(x, 8, 8))
    window = {"group": 2, "pads": [9, 33, 8, 35], "dilations": [1, 2], "strides": [2, 1]}
    x = net.op("Conv", x, net.weights(8, 4, 17, 35), **window)
    x = net.op("Max", net.weights(8, 1, 1) - 1, net.op("Mul", x, net.op("HardSigmoid", x)))
    x = net.op("Mul", x, net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), 8, 8, 1)))
    x = net.op("Gelu", net.op("Mul", net.op("Sigmoid", x), net.op("Tanh", x)), approximate="tanh")
    x = net.op("Slice", net.op("Tile", x, [1, 2, 1, 1]), [1], [99], [3], [2])
    net.conv(net.conv(x, 16, 4, dilations=[1, 36], pads=[1, 36] * 2), 4, 4, out="y")
    return net


@pytest.mark.parametrize(
    ("shape", "kernel", "window"),
    [
        ((300,), (251,), {}),
        ((90,), (41,), {"strides": [3], "pads": [20, 19], "group": 2}),
        ((700,), (512,), {"strides": [8], "auto_pad": "SAME_UPPER"}),
        ((20, 70), (17, 31), {"dilations": [1, 2], "strides": [2, 1], "pads": [8, 0, 3, 5]}),
    ],
)
def test_a_large_kernel_is_made_smaller_with_the_same_integers(no_toolkit, shape, kernel, window):
    net = Net((1, 2, *shape))
    net.op("Conv", net.x, net.weights(4, 2 // window.get("group", 1), *kernel), out="y", **window)
    run, [feed] = net.calibrate(target="rk3588", no_report=True), net.feeds(1)
    quantkit.export(run, "rknn")
    model = onnx.load(run.folder / "rknn/model.onnx")
    attributes = [a for node in model.graph.node for a in node.attribute]
    assert max(size for a in attributes if a.name == "kernel_shape" for size in a.ints) <= 15
    difference = np.subtract(run_model(model, feed), run_model(run.model_path, feed))
    assert np.abs(difference).max() <= 1.01 * run.encodings.tensors["y"].scale
    assert np.mean(difference != 0) < 0.02


def test_the_forms_for_an_rv1106_keep_the_answer(no_toolkit):
    net = beyond_the_npu()
    run, [feed] = net.calibrate(target="rv1106", no_report=True), net.feeds(1)
    quantkit.export(run, "rknn")
    model = onnx.load(run.folder / "rknn/model.onnx")
    assert not {"Pow", "SpaceToDepth", "Tile"} & {node.op_type for node in model.graph.node}
    assert sqnr(*run_model(run.model_path, feed), *run_model(model, feed)) > 30


def embedding(opset):
    net = plain_net(opset=opset)
    net.op("Div", "y", net.op("ReduceL2", "y", axes=[1]), out="unit")
    return net, net.calibrate("hidden", "unit", target="rk3588-per-tensor", no_report=True)


@pytest.mark.parametrize("opset", [12, 17])
def test_the_toolkit_gets_no_reduce_l2_and_no_output_that_is_read(no_toolkit, opset):
    net, run = embedding(opset)
    quantkit.export(run, "rknn")
    model, feed = onnx.load(run.folder / "rknn/model.onnx"), net.feeds(1)[0]
    assert not any(n.op_type == "ReduceL2" or "hidden" in n.input for n in model.graph.node)
    for pair in zip(run_model(model, feed), run_model(run.model_path, feed), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5)


def decoder():
    """Each part of it crashed the toolkit, or gave a wrong result in its simulator."""
    net = Net((1, 16, 16), opset=17)

    def linear(x):
        return net.op("MatMul", x, net.weights(16, 16))

    def rms_norm(x):
        power = net.op("ReduceMean", net.op("Pow", x, 2.0), axes=[-1])
        return net.op("Div", x, net.op("Sqrt", net.op("Add", power, 1e-5)))

    stream = linear(net.x)
    x = rms_norm(stream)
    left, right = (net.op("Slice", x, [at], [at + 8], [2]) for at in (0, 8))
    queries = net.op("Add", x, net.op("Concat", net.op("Neg", right), left, axis=2))
    scores = net.op("MatMul", linear(queries), net.op("Transpose", stream, perm=[0, 2, 1]))
    is_padding = net.op("Less", net.input("mask", (1, 16, 1)), 0.0)  # It hides whole rows.
    weights = net.op("Softmax", net.op("Where", is_padding, np.finfo("f").min, scores))
    stream = net.op("Add", stream, linear(net.op("MatMul", weights, stream)))
    net.op("LayerNormalization", stream, np.ones(16), np.zeros(16), out="tokens")
    net.op("MatMul", net.op("Gather", "tokens", 0, axis=1), net.weights(16, 4), out="pooled")
    return net, net.calibrate("tokens", "pooled", target="rk3588", no_report=True)


def test_the_forms_of_a_decoder_keep_the_answer(no_toolkit):
    net, run = decoder()
    quantkit.export(run, "rknn")
    model, [feed] = onnx.load(run.folder / "rknn/model.onnx"), net.feeds(1)
    for pair in zip(run_model(run.model_path, feed), run_model(model, feed), strict=True):
        assert sqnr(*pair) > 40
    assert "Neg" not in {node.op_type for node in model.graph.node}
    assert min(onnx.numpy_helper.to_array(c).min() for c in model.graph.initializer) > -65504
    readers = Counter(node.op_type for node in model.graph.node if "matmul0" in node.input)
    assert not {"Pow", "Div"} & readers.keys()
    assert readers["Add"] == 1


@needs_toolkit
def test_the_toolkit_builds_a_decoder():
    assert quantkit.export(decoder()[1], "rknn")


@needs_toolkit
@pytest.mark.parametrize("target", ["rk3588", "rv1106"])
def test_the_toolkit_builds_the_windows_of_a_swin(target):
    net = Net((1, 16, 24, 24))
    x = net.op("Transpose", net.conv(net.x, 16, 16, 1), perm=[0, 2, 3, 1])

    def regrouped(x, blocks, shape):
        x = net.op("Reshape", x, [1, *blocks, 16])
        return net.op("Reshape", net.op("Transpose", x, perm=[0, 1, 3, 2, 4, 5]), shape)

    windows = regrouped(x, [6, 4, 6, 4], [36, 16, 16])
    windows = net.op("MatMul", net.op("MatMul", windows, windows), net.weights(16, 16))
    net.op("Add", x, regrouped(windows, [6, 6, 4, 4], [1, 24, 24, 16]))
    assert quantkit.export(net.calibrate(target=target, no_report=True), "rknn")


def test_a_chip_without_float_refuses_a_float_operator_before_a_layer():
    net = plain_net()
    net.conv(net.op("Exp", "y", out="middle"), 4, 4)
    with pytest.raises(QuantkitError, match=r"rv1103 has no float.*Exp 'middle_node'.*--outputs"):
        net.calibrate(target="rv1103")
    with pytest.raises(QuantkitError, match="Remove it from --keep-float"):
        plain_net().calibrate(target="rv1106", keep_float="first")
    assert not quantkit.inspect(net.model(), target="rv1126b").refusals


MOCK_TOOLKIT = """
import logging
log = logging.getLogger("rknnLogger")
log.setLevel(logging.DEBUG)
class RKNN:
    def __init__(self, verbose): pass
    def config(self, disable_rules, **settings): self.disabled = disable_rules
    def load_onnx(self, path): pass
    def build(self, do_quantization):
        if "fuse_a" not in self.disabled:
            log.warning("You can add disable_rules=['fuse_a'] in rknn.config()")
            raise IndexError
        while "swap_b" not in self.disabled:
            log.debug("swap_b: remove node = ['x'], add node = ['x']")
        print("E no such operator", flush=True)
        return -1
"""


def test_faulty_rules_are_disabled_and_a_failed_build_keeps_its_script_and_log():
    Path("mock/rknn").mkdir(parents=True)
    Path("mock/rknn/api.py").write_text(MOCK_TOOLKIT)
    Path("python").write_text(
        f'#!/bin/sh\nshift\nPYTHONPATH={Path.cwd()}/mock exec {sys.executable} "$@"'
    )
    Path("python").chmod(0o755)
    run = channels_last()
    with pytest.raises(
        QuantkitError, match=r"(?s)rule fuse_a.*rule swap_b.*operator\s+rknn\.build returned -1"
    ):
        quantkit.export(run, "rknn", python=Path("python").resolve())
    assert "no such operator" in (run.folder / "rknn/build.log").read_text()
    assert {"build.py", "build.log"} <= set(read(run, "export.json")["files"])
    assert not read(run, "export.json")["checks"][0]["passed"]


def test_the_log_is_read():
    log = r"""
No lowering found for: a, b, node type = Selu, use CustomOperatorLower instead.
W RKNN: [07:40:44.9] Meet RKNN unsupport Operator: name = 'a', type = DeformConv, it will be
D RKNN: [07:40:44.9]      Network Layer Information Table
D RKNN: [07:40:44.9] 0 InputOperator INT8  CPU \  (1,3,8,8)  0/0/0       0  InputOperator:my x
D RKNN: [07:40:44.9] 1 Conv FLOAT16 NPU (1,3,8,8),(8,3,3,3) (1,8,8,8) 27/20/27 0% 28 Conv:a:0
D RKNN: [07:40:44.9] Total Internal Memory Size: 243KB
D RKNN: [07:40:44.9] Total Weight Memory Size: 0.5KB
"""
    assert built_layers(log) == [
        ("InputOperator", "INT8", "CPU", 0, "my x"),
        ("Conv", "FLOAT16", "NPU", 27, "a:0"),
    ]
    assert estimates(log) == {"activation_bytes": 248832, "weight_bytes": 512, "npu_cycles": 27}
    assert missing_operators(log) == ["Selu", "DeformConv"]


@pytest.mark.parametrize(
    ("values", "processor", "fails"),
    [
        (["0x2eff"], "CPU", False),
        (["0x2eff"], "NPU", True),
        (["0x2eff", "0x2eff"], "CPU", True),
        (["0x3fff"], "CPU", True),
    ],
)
def test_a_size_is_not_too_large_if_its_transpose_went_to_the_cpu(values, processor, fails):
    error = "E RKNN: [11:09:25.7] REGTASK: The bit width of field value exceeds the limit, target: "
    error += "v2, offset: 0x5014, shift = 0, limit: 0x1fff, value: {}\n"
    table = f"""D RKNN: [11:09:25.8]      Network Layer Information Table
D RKNN: [11:09:25.8] 5 Transpose INT8 {processor} (6,64,1,1500) (6,1500,1,64) 0/0/0 562 Transpose:t
"""
    log = "".join(map(error.format, values)) + table
    assert compiler_errors(log) == ["a size too large for the NPU"] * fails


@needs_toolkit
def test_the_toolkit_keeps_our_scales_and_its_example_runs():
    run = channels_last()
    result = quantkit.export(run, "rknn")
    assert [check.passed for check in result.checks] == [True] * 5
    assert "model.rknn" in result.files
    assert re.search("0 steps|1 step ", " ".join(result.notes))
    assert read(run, "deploy.json")["estimates"]["npu_cycles"] > 0
    run_example(run.folder / "rknn", RKNN.python(), min_db=60)


@needs_toolkit
def test_the_toolkit_runs_a_transformers_layers_in_int8():
    run = transformer().calibrate(target="rk3576", no_report=True)
    result = quantkit.export(run, "rknn")
    assert (bool(result), result.checks[1].found) == (True, "0")
    layers = built_layers((run.folder / "rknn/build.log").read_text())
    assert {"exGelu", "exMish", "exNorm"} <= {layer.op for layer in layers}
    run_example(run.folder / "rknn", RKNN.python(), min_db=60)


@needs_toolkit
def test_the_example_of_an_rv1106_answers_in_its_buffers():
    run = image_and_features()
    assert quantkit.export(run, "rknn")
    assert quantkit.compare(run, run_example(run.folder / "rknn", RKNN.python(), min_db=60))


@needs_toolkit
def test_the_toolkit_runs_all_forms_on_the_npu_of_an_rv1106():
    result = quantkit.export(beyond_the_npu().calibrate(target="rv1106", no_report=True), "rknn")
    assert [check.passed for check in result.checks] == [True] * 5


@needs_toolkit
def test_the_toolkit_builds_a_normalized_embedding():
    assert quantkit.export(embedding(17)[1], "rknn")


@needs_toolkit
def test_the_toolkit_is_caught_changing_scales_and_lacking_an_operator():
    Path("wrong.toml").write_text(
        'like = "rk3588"\nweights = "int8-symmetric"\navoid_middle_zero_point = false\nrefused = []'
    )
    net = plain_net()
    net.op("Atan", net.conv("y", 4, 4, out="last"))
    result = quantkit.export(net.calibrate(target="wrong.toml", keep_float="last"), "rknn")
    scales, fp16, _, operators, _ = result.checks
    assert (scales.passed, fp16.passed, fp16.found[0]) == (False, True, "1")
    assert (operators.passed, operators.found) == (False, "1 ('Atan')")
