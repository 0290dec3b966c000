from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import Net, plain_net, run_model
from onnx import numpy_helper

import quantkit
from quantkit import QuantkitError


def chain(spoilt=None):
    net = Net()
    x = net.op("Relu", net.conv(net.x, 3, 8, gains=np.geomspace(0.05, 1, 8)), out="a/0")
    for i in (1, 2):
        x = net.op("Relu", net.conv(x, 8, 8, gains=1.5 if i == spoilt else 1), out=f"a/{i}")
    net.conv(x, 8, 4, out="y")
    return net


def test_the_first_tensor_at_which_two_models_part_is_named():
    found = quantkit.compare(chain().save(), chain(2).save(path="b.onnx"), chain().feeds(3))
    assert found.parting == "a/2"
    assert [row["sqnr_db"] for row in found.table("tensors") if row["name"] == "a/1"] == [200]
    assert "part at 'a/2'" in repr(found)


def test_equalization_is_undone():
    net = chain()
    run = net.calibrate(feeds=net.feeds(20), effort="balanced", eval_dataset=net.feeds(seed=3))
    assert run.encodings.equalization
    exact = quantkit.compare("model.onnx", run.folder / "model.float.onnx", net.feeds(2))
    assert min(gap.sqnr_db for gap in exact.tensors) > 100
    found = quantkit.compare("model.onnx", run.model_path, net.feeds(seed=3))
    assert found.parting is None
    assert found.outputs[0].sqnr_db == pytest.approx(run.report.outputs[0].sqnr_db, abs=0.01)


def decoder(rounded):
    """With `rounded`, the Concat is quantized as other tools do: its name stays before the Q."""
    net = Net()
    boxes, scores = net.conv(net.x, 3, 4, gains=300), net.op("Sigmoid", net.conv(net.x, 3, 3))
    joined = net.op("Concat", boxes, scores, axis=1, out="joined")
    if rounded:
        codes = net.op("QuantizeLinear", joined, 8.0, np.uint8(128))
        joined = net.op("DequantizeLinear", codes, 8.0, np.uint8(128))
    net.op("Transpose", net.op("Reshape", joined, [1, 7, 144], out="rows"), perm=[0, 2, 1], out="y")
    return net


def test_collapsed_scores_are_traced_to_their_concat():
    found = quantkit.compare(
        decoder(False).save(), decoder(True).save(path="b.onnx"), Net().feeds()
    )
    assert found.outputs[0].sqnr_db > 35
    assert found.parting == "joined"
    assert "scores of 'y' collapsed at Concat 'joined_node'" in found.findings[0].cause


def test_a_devices_dumps_in_their_usual_forms():
    net = chain()
    run, feed = net.calibrate(effort="balanced"), net.feeds()[0]
    first, codes, last = run_model(run.model_path, feed, ["a/0", "a/1__codes", "y"])
    Path("dump/simulator/npy").mkdir(parents=True)
    Path("dump/golden").mkdir()
    np.save("dump/golden/a_0.npy", first * 0)
    np.save("dump/simulator/npy/a_0.npy", first.transpose(0, 2, 3, 1))
    np.save("dump/simulator/npy/a-1.npy", (codes.astype(int) - 128).astype(np.int8))
    np.savetxt("dump/simulator/y.txt", last.ravel() * 2)
    found = quantkit.compare(run.model_path, "dump", net.feeds())
    assert [(gap.name, round(gap.sqnr_db)) for gap in found.tensors] == [
        ("a/0", 200),
        ("a/1", 200),
        ("y", 0),
    ]
    assert (found.parting, found.tensors[-1].op, found.samples) == ("y", "Conv", 1)
    np.savetxt("dump/simulator/y.txt", [1, 2])
    with pytest.raises(QuantkitError, match=r"y\.txt: has the shape \[2\]"):
        quantkit.compare(run.model_path, "dump", net.feeds())


def test_nothing_in_common_is_refused():
    other = Net()
    other.conv(other.x, 3, 2, out="elsewhere")
    Path("empty").mkdir()
    for second, message in ((other.save(path="b.onnx"), "shares no tensor"), ("empty", "holds no")):
        with pytest.raises(QuantkitError, match=message):
            quantkit.compare(plain_net().save(), second, other.feeds())


def test_nan_is_a_parting():
    model = plain_net().model()
    model.graph.initializer[3].CopyFrom(numpy_helper.from_array(np.full(4, np.nan, "f"), "c3"))
    onnx.save(model, "b.onnx")
    found = quantkit.compare(plain_net().save(), "b.onnx", Net().feeds())
    assert (found.parting, found.outputs[0].sqnr_db) == ("y", None)
