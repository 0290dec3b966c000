"""The export for the first RKNN toolkit. test_verisilicon.py runs its operators."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from nets import Net, plain_net

import quantkit
from quantkit import QuantkitError
from quantkit.backends.tflite import verisilicon

# The rules with which release 0.2 calibrated for this chip. Its runs keep them.
STORED_RULES = """
like = "uint8"
fused_activations = ["Relu", "Clip"]
max_opset = 12
export = "rknn"
platform = "rk1808"
"""
RECORDING_TOOLKIT = """
import json
class RKNN:
    def __getattr__(self, step):
        return lambda *arguments, **keywords: print(json.dumps([step, arguments, keywords]))
"""


@pytest.fixture(autouse=True)
def without_the_simulator(monkeypatch):
    monkeypatch.setattr(verisilicon, "installed_sdk", lambda: None)


def operators(run):
    assert [str(check) for check in quantkit.export(run, "rknn").checks if not check.passed] == []
    interpreter = Interpreter(str(run.folder / "rknn/model.tflite"))
    return [each["op_name"] for each in interpreter._get_ops_details()]


def test_the_build_keeps_our_scales_and_the_integers_of_the_ports():
    run = plain_net().calibrate(target="rv1126")
    export, folder = quantkit.export(run, "rknn"), run.folder.absolute() / "rknn"
    assert [file for file in export.files if file.startswith("model")] == ["model.tflite"]
    Path("rknn").mkdir()
    Path("rknn/api.py").write_text(RECORDING_TOOLKIT)
    command, variables = [sys.executable, folder / "build.py"], {**os.environ, "PYTHONPATH": "."}
    log = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
    steps = {step: given or named for step, given, named in map(json.loads, log.splitlines())}
    assert steps["load_tflite"] == {"model": str(folder / "model.tflite")}
    assert steps["build"] == {"do_quantization": False}
    assert steps["export_rknn"] == [str(folder / "model.rknn")]
    settings = steps["config"]
    assert settings["target_platform"] == ["rv1126"]
    assert (
        settings["quantize_input_node"] is settings["merge_dequant_layer_and_output_node"] is True
    )
    [port] = json.loads((folder / "deploy.json").read_text())["inputs"]
    [mean], [std] = settings["mean_values"], settings["std_values"]
    levels = np.arange(256)[:, None]
    again = np.rint((levels - mean) / std / port["scale"]) + port["zero_point"]
    assert (port["type"], again.tolist()) == ("uint8", levels.repeat(port["shape"][-1], 1).tolist())


def test_forms_that_the_toolkit_lacks_are_rewritten():
    net = Net((1, 4, 8, 8), opset=20)
    y = net.op(
        "Relu",
        net.op(
            "BatchNormalization",
            net.op("Add", net.x, net.conv(net.x, 4, 4)),
            *[np.linspace(0.5, 2, 4)] * 4,
        ),
    )
    y = net.op("DepthToSpace", net.conv(net.op("HardSwish", y), 4, 8), blocksize=2, mode="CRD")
    y = net.op("Resize", y, "", "", [1, 2, 6, 6], mode="linear")
    y = net.op("Resize", net.conv(y, 2, 4), "", "", [1, 4, 12, 12], mode="linear")
    net.conv(net.op("ReduceMean", y, [2, 3]), 4, 4, 1)
    run = net.calibrate(target="rv1126")
    assert min(rewrite.sqnr_db for rewrite in run.report.rewrites) > 100
    found = set(operators(run))
    assert {"DEPTH_TO_SPACE", "RESIZE_NEAREST_NEIGHBOR"} < found
    assert not found & {"HARD_SWISH", "MEAN", "QUANTIZE", "DEQUANTIZE", "RESIZE_BILINEAR"}


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("goal", [[[1.0, 1, 1.5, 1.5]], [np.zeros(0), [1, 4, 5, 5]]])
def test_a_resize_of_opset_11_becomes_matmuls(mode, goal):
    net = plain_net(opset=11)
    net.conv(net.op("Resize", "y", np.zeros(0), *goal, mode=mode), 4, 4)
    assert operators(net.calibrate(target="rv1126")).count("FULLY_CONNECTED") == 2


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda net: net.op("Exp", "y"), "no float operators, but Exp"),
        (lambda net: net.op("Max", "y", net.op("Relu", "y"), out="z"), "no MAXIMUM, which 'z'"),
        (lambda net: net.op("MatMul", "y", net.op("Transpose", "y", perm=[0, 1, 3, 2])), "BATCH"),
        (lambda net: net.conv("y", 4, 4, dilations=[2, 3]), "two different dilations"),
    ],
)
def test_what_the_toolkit_cannot_load_is_refused_before_the_calibration(write, words):
    net = plain_net()
    net.conv(write(net), 4, 4)
    assert words in quantkit.inspect(net.model(), target="rv1126").refusals[0]
    with pytest.raises(QuantkitError, match=words):
        net.calibrate(target="rv1126")


def test_an_embedding_takes_ids_from_both_ends():
    net = Net((1, 6), dtype=np.int32)
    net.dtype = np.float32
    rows = net.op("Flatten", net.op("Gather", net.weights(20, 8), net.x))
    net.op("Gemm", rows, net.weights(4, 48), transB=1)
    feeds = [{"x": net.rng.integers(-20, 20, (1, 6), np.int32)} for _ in range(8)]
    assert "GATHER" in operators(net.calibrate(feeds=feeds, target="rv1126"))


def test_a_float_end_goes_to_the_cpu():
    net = plain_net()
    net.op("Exp", "y")
    run = net.calibrate(target="rv1126")
    assert "DEQUANTIZE" not in operators(run)
    assert "Exp" in [node.op_type for node in onnx.load(run.folder / "rknn/decode.onnx").graph.node]


def test_a_run_with_the_rules_of_release_0_2_is_exported():
    Path("stored.toml").write_text(STORED_RULES)
    net = Net((1, 4, 8, 8))
    y = net.swish(net.conv(net.x, 4, 8))
    gate = net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", y), 8, 8, 1, gains=9))
    y = net.op("HardSwish", net.conv(net.op("Mul", y, gate), 8, 4))
    y = net.op("GlobalAveragePool", net.op("AveragePool", y, kernel_shape=[2, 2]))
    net.op("Softmax", net.op("Flatten", y))
    net.op("Sqrt", net.nodes[-1].output[0])
    assert {"SOFTMAX", "SQRT"} < set(operators(net.calibrate(target="stored.toml")))


def test_the_range_of_a_relu6_ends_at_6_so_that_it_needs_no_operator():
    """Few values reach the top, so more extreme ones would be expected in new samples."""
    net = Net((1, 8, 4, 4))
    y = net.op("Clip", net.conv(net.x, 8, 8, 1, gains=2.3), 0.0, 6.0, out="clamped")
    net.conv(y, 8, 4, 1)
    run = net.calibrate(target="rv1126", feeds=net.feeds(8), no_report=True)
    assert run.encodings.tensors["clamped"].scale == pytest.approx(6 / 255)
    assert "RELU6" not in operators(run)
