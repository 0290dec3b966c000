"""Tests of Paddle and Paddle-Lite. Each runs only if a `make` goal has set up its toolchain."""

import json
import subprocess

import numpy as np
import pytest
from examples import run_example
from nets import Net, mixed_net

import quantkit
from quantkit.backends.ncnn import NCNN, PNNX
from quantkit.backends.paddle import PADDLE, PADDLE_LITE

SPOTTER = """
import paddle
from paddle import nn

paddle.seed(0)
def block(inputs, outputs, kernel, groups=1):
    conv = nn.Conv1D(inputs, outputs, kernel, padding=kernel // 2, groups=groups)
    return nn.Sequential(conv, nn.BatchNorm1D(outputs), nn.ReLU())
separable = nn.Conv1D(16, 16, 5, padding=2, groups=16, bias_attr=False), block(16, 16, 1)
net = nn.Sequential(block(10, 16, 1), *separable, nn.MaxPool1D(2), nn.Conv1D(16, 3, 1))
net.eval()
paddle.jit.save(net, "spotter/model", [paddle.static.InputSpec([1, 10, None])])
"""


def needs(*toolchains):
    missing = [toolchain.name for toolchain in toolchains if not toolchain.python()]
    return pytest.mark.skipif(bool(missing), reason=f"needs `make {' '.join(missing)}`")


def int8_kernels(run):
    return (run.folder / "paddle-lite/model.nb").read_bytes().count(b"conv2d/fp32_out")


@pytest.fixture(scope="module")
def spotter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    subprocess.run([PADDLE.python(), "-c", SPOTTER], check=True, cwd=folder)
    return folder / "spotter"


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("uint8", marks=needs(PADDLE)),
        pytest.param("ncnn", marks=needs(PADDLE, PNNX, NCNN)),
        pytest.param("paddle-lite", marks=needs(PADDLE, PADDLE_LITE)),
    ],
)
def test_a_keyword_spotter_made_in_paddle(spotter, target):
    rng, is_general = np.random.default_rng(0), target == "uint8"
    samples = [rng.normal(size=(10, 30 + n * is_general)) for n in range(16)]
    run = quantkit.calibrate(spotter, samples, **{} if is_general else {"target": target})
    assert [layer.float_reason for layer in run.report.layers] == [None] * 4
    assert run.report.outputs[0].sqnr_db > 28
    if is_general:
        assert run.report.float_nodes == []
        return
    assert [check.passed for check in quantkit.export(run, target).checks] == [True]
    if target == "ncnn":
        assert (run.folder / "ncnn/model.param").read_text().count(" 8=") == 4
    else:
        assert int8_kernels(run) == 4
        run_example(run.folder / target, PADDLE_LITE.python(), min_db=100)


@needs(PADDLE_LITE)
def test_1d_convolutions_of_one_channel_and_beside_a_layer_in_float():
    net = Net((1, 1, 40))
    x = net.op(
        "Conv", net.op("Conv", net.x, net.weights(8, 1, 1)), net.weights(8, 8, 3), out="kept"
    )
    x = net.op("AveragePool", net.op("Conv", x, net.weights(8, 8, 1)), kernel_shape=[2])
    net.op("Conv", net.op("Conv", x, net.weights(1, 8, 1)), net.weights(1, 1, 1))
    run = net.calibrate(target="paddle-lite", keep_float="kept_node", no_report=True)
    assert quantkit.export(run, "paddle-lite")
    assert int8_kernels(run) == 4


@needs(PADDLE_LITE)
def test_paddle_lite_gets_int8_kernels_with_our_scales():
    run = mixed_net().calibrate(target="paddle-lite", keep_float="third_node", no_report=True)
    assert quantkit.export(run, "paddle-lite")
    assert int8_kernels(run) == 3
    table = json.loads((run.folder / "paddle-lite/scales.json").read_text())
    assert pytest.approx(127 * run.encodings.tensors["x"].scale) in table.values()
