"""The export for Qualcomm. The HTP backend runs only if `make qnn` has installed it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from examples import run_example
from nets import Net, run_model

import quantkit
from quantkit.backends.qnn import QNN
from quantkit.backends.toolchain import Toolchain
from quantkit.graph.load import load_network
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.quant.lowering import lower

TARGETS = {"qnn": (8, 8), "qnn-a16": (16, 8), "qnn-w4a8": (8, 4)}
needs_qnn = pytest.mark.skipif(not QNN.python(), reason="needs `make qnn`")


def exported(net, target, **options):
    np.save("samples.npy", np.concatenate([feed["x"] for feed in net.feeds(4)]))
    run = net.calibrate(feeds="samples.npy", target=target, no_report=True, **options)
    return run, quantkit.export(run, "qnn")


def hard_net():
    """It has each form that the HTP backend refuses or gets wrong unless the target rewrites it."""
    net = Net((1, 4, 6, 6))
    narrowed = net.op("Concat", net.op("Relu", net.conv(net.x, 4, 4)), net.x, axis=1)
    x = net.conv(narrowed, 8, 8)
    gate = net.op("Add", net.op("Erf", net.op("Div", x, 2**0.5)), 1.0)
    x = net.conv(net.op("Mul", net.op("Mul", x, gate), 0.5), 8, 8)
    x = net.op(
        "Mul",
        net.op("Clip", net.conv(x, 8, 8), 0.2, 1.0),
        net.op("HardSigmoid", net.conv(x, 8, 8, gains=4)),
    )
    in_float = net.op("Sqrt", net.op("Exp", net.conv(x, 8, 2)))
    net.op("MatMul", net.op("Flatten", in_float), net.weights(5, 72).T, out="y")
    return net


def read_as_aimet_does(entry, values, axis):
    assert list(entry) == ["name", "enc_type", "dtype", "bw", "is_sym", "scale", "offset"]
    assert (entry["enc_type"] == "PER_CHANNEL") == (len(entry["scale"]) > 1)
    assert not entry["is_sym"] or set(entry["offset"]) == {-(2 ** (entry["bw"] - 1))}
    shape = [-1 if each == axis else 1 for each in range(values.ndim)]
    scale, offset = (np.reshape(entry[key], shape).astype("f") for key in ("scale", "offset"))
    return (np.clip(np.rint(values / scale) - offset, 0, 2 ** entry["bw"] - 1) + offset) * scale


@pytest.mark.parametrize("target", TARGETS)
def test_aimets_files_compute_what_the_qdq_file_does(target, monkeypatch):
    monkeypatch.setattr(Toolchain, "python", lambda *_: None)
    run, result = exported(net := hard_net(), target)
    assert result.checks == []
    assert any("make qnn" in note for note in result.notes)
    encodings = json.loads((run.folder / "qnn/model.aimet.encodings").read_bytes())
    model = load_network(run.folder / "qnn/model.aimet.onnx")
    activations, weights = encodings["activation_encodings"], encodings["param_encodings"]
    assert encodings["version"] == "1.0.0"
    assert (activations[0]["bw"], min(weight["bw"] for weight in weights)) == TARGETS[target]
    assert len(weights) == 7
    constants, tensors = dict(model.constants), {}
    for entry in activations + weights:
        if (name := entry["name"]) in constants:
            (reader,) = model.readers[name]
            axis = int(reader.op == "Gemm" and not reader.attributes.get("transB"))
            constants[name] = np.asarray(read_as_aimet_does(entry, constants[name], axis))
        else:
            tensors[name] = Encoding(entry["scale"][0], -entry["offset"][0], f"uint{entry['bw']}")
    simulated, feed = lower(replace(model, constants=constants), Encodings(tensors)), net.feeds()[0]
    assert np.array_equal(
        run_model(simulated, feed), run_model(run.folder / "qnn/model.onnx", feed)
    )
    assert (run.folder / "qnn/model.onnx").read_bytes() == run.model_path.read_bytes()


def test_a_clamp_gets_a_second_quantizer_only_where_it_narrows_the_range():
    net = Net()
    plain = net.op("Relu", net.conv(net.x, 3, 3), out="plain")
    net.op("Concat", net.op("Relu", net.conv(plain, 3, 3)), net.x, axis=1)
    model = load_network(net.calibrate(target="qnn", no_report=True).model_path)
    sources = [model.producer[node.inputs[0]].op for node in model.nodes if node.op == "Relu"]
    assert sources == ["Conv", "DequantizeLinear"]


@needs_qnn
@pytest.mark.parametrize("target", TARGETS)
def test_the_htp_runs_every_node(target):
    run, result = exported(hard_net(), target)
    assert [check.passed for check in result.checks] == [True, True]
    if target == "qnn":
        run_example(run.folder / "qnn", QNN.python())


@needs_qnn
def test_the_htp_is_caught_falling_back_and_giving_wrong_results():
    Path("plain.toml").write_text('like = "qnn"\npasses = []\nrefused = []')
    placement, accuracy = exported(hard_net(), "plain.toml")[1].checks
    assert (placement.passed, accuracy.passed) == (False, False)
    assert "Erf 'erf" in placement.found
