"""A run for a chip without float operators, and every command that reads one."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from detector_nets import anchor_free
from nets import Net, plain_net, run_model, sqnr

import quantkit
from quantkit import QuantkitError

NET = anchor_free("segment")
FEEDS = NET.feeds(12)
ON_CHIP = {"Conv", "Sigmoid", "Mul", "QuantizeLinear", "DequantizeLinear"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decode")
    for name, feeds in (("fit", FEEDS[:8]), ("test", FEEDS[8:])):
        np.save(folder / f"{name}.npy", np.concatenate([feed["x"] for feed in feeds]))
    model = NET.save("y", "protos", path=folder / "model.onnx")
    options = {"eval_dataset": folder / "test.npy", "target": "rv1106", "effort": "fast"}
    return quantkit.calibrate(model, folder / "fit.npy", out=folder / "run", **options)


@pytest.fixture
def copied(written):
    return Path(shutil.copytree(written.folder, "run"))


def in_turn(run, feed):
    """Run the two files as a user does."""
    chip, decode = onnx.load(run.model_path), onnx.load(run.decode_path)
    results = run_model(chip, {value.name: feed[value.name] for value in chip.graph.input})
    feed = feed | {value.name: x for value, x in zip(chip.graph.output, results, strict=True)}
    return run_model(decode, {value.name: feed[value.name] for value in decode.graph.input})


def test_the_report_describes_the_two_files_together(written):
    model = NET.model("y", "protos")
    expected = zip(*(run_model(model, feed) for feed in FEEDS[8:]), strict=True)
    actual = zip(*(in_turn(written, feed) for feed in FEEDS[8:]), strict=True)
    measured = [sqnr(*pair) for pair in zip(expected, actual, strict=True)]
    assert [out.sqnr_db for out in written.report.outputs] == pytest.approx(measured, abs=0.01)
    assert min(measured) > 25
    files = (written.model_path, written.decode_path)
    assert written.report.sizes.quantized_bytes == sum(file.stat().st_size for file in files)


def test_the_results_of_the_decode_outlive_its_inputs(written):
    """Up to 1.25, onnxruntime returns the input's own memory for an output of the same name."""
    decode = onnxruntime.InferenceSession(written.decode_path)
    feed = {value.name: np.ones(value.shape, np.float32) for value in decode.get_inputs()}
    [protos] = decode.run(["protos"], feed)
    for array in feed.values():
        array.fill(0)
    assert (protos == 1).all()
    assert [value.name for value in decode.get_outputs()] == ["y", "protos"]
    assert feed.keys().isdisjoint(["y", "protos"])  # This also fails in a later onnxruntime.


def test_a_state_that_the_decode_passes_on_keeps_one_encoding():
    net = Net()
    state = net.input("state", (1, 3, 12, 12))
    net.op("Relu", net.conv(net.op("Add", net.x, state), 3, 3), out="next")
    net.op("Exp", net.conv("next", 3, 3), out="y")
    model = net.save("y", "next", path="model.onnx")
    feeds = [{"x": feed["x"]} for feed in net.feeds()]
    options = {"target": "rv1106", "feedback": {"state": "next"}, "effort": "fast"}
    run = quantkit.calibrate(model, feeds, tensors={"next": {"range": (-2, 2)}}, **options)
    port = next(port for port in run.report.decode.chip_outputs if port.name == "next__chip")
    assert port.scale == pytest.approx(4 / 255, rel=0.01)
    assert port.scale == pytest.approx(run.encodings.tensors["state"].scale)


def test_the_chip_has_integers_only_and_the_decode_floats(written):
    chip, decode = onnx.load(written.model_path), onnx.load(written.decode_path)
    assert {node.op_type for node in chip.graph.node} == ON_CHIP
    assert not any("QuantizeLinear" in node.op_type for node in decode.graph.node)
    ports = written.report.decode.chip_outputs
    assert ports == quantkit.inspect(written.model_path).outputs
    assert [port.scale for port in ports] == [
        pytest.approx(written.encodings.tensors[port.name].scale) for port in ports
    ]
    for text in (
        repr(written.report),
        (written.folder / "report.html").read_text(encoding="utf-8"),
    ):
        assert all(word in text for word in ("decode.onnx", "cls1", "1 in the decode"))


def test_the_other_commands(written):
    assert quantkit.gate(written, min_sqnr=20, max_float_layers=0, baseline=written)
    comparison = quantkit.compare(written)
    assert comparison.parting is None
    assert [gap.sqnr_db for gap in comparison.outputs] == pytest.approx(
        [out.sqnr_db for out in written.report.outputs], abs=0.01
    )
    sizes = [run.quantized_bytes for run in quantkit.diff(written, written).runs]
    assert sizes == [written.report.sizes.quantized_bytes] * 2
    change = written.what_if(keep_float="box0")
    assert change.before.outputs[0].sqnr_db == pytest.approx(written.report.outputs[0].sqnr_db)
    assert change.after.outputs[0].sqnr_db > change.before.outputs[0].sqnr_db


def test_an_export_has_both_halves(written):
    assert "decode.onnx" in quantkit.export(written, "rknn", out="rknn").files
    exported, stored = (onnx.load(path) for path in ("rknn/model.onnx", written.model_path))
    assert exported.graph.output == stored.graph.output
    np.testing.assert_equal(run_model(exported, FEEDS[0]), run_model(stored, FEEDS[0]))
    assert Path("rknn/decode.onnx").read_bytes() == written.decode_path.read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [(Path.unlink, "is missing"), (lambda path: path.write_bytes(b"x"), "was changed")],
)
def test_a_damaged_decode_is_refused(copied, damage, message):
    damage(copied / "decode.onnx")
    for command in (
        lambda: quantkit.gate(copied, min_sqnr=0),
        lambda: quantkit.export(copied, "rknn"),
        lambda: quantkit.compare(copied, dataset=FEEDS),
    ):
        with pytest.raises(QuantkitError, match=f"decode.onnx {message}"):
            command()


def test_a_run_replaces_its_own_decode_but_not_the_users(copied):
    run = plain_net().calibrate(target="rv1106", out=copied, no_report=True)
    assert (run.decode_path, (copied / "decode.onnx").exists()) == (None, False)
    (copied / "decode.onnx").write_bytes(b"mine")
    with pytest.raises(QuantkitError, match="holds other files"):
        plain_net().calibrate(out=copied)


def test_a_decode_that_reads_the_inputs():
    net = Net()
    ratio = net.op("Div", net.op("Exp", net.conv(net.x, 3, 3)), net.input("factor", (1,)))
    net.op("Add", ratio, net.x, out="y")
    feeds = net.feeds()
    run = net.calibrate(feeds=feeds, eval_dataset=feeds[:1], target="rv1106")
    assert [port.name for port in quantkit.inspect(run.model_path).inputs] == ["x"]
    measured = sqnr(run_model(net.model(), feeds[0]), in_turn(run, feeds[0]))
    assert run.report.outputs[0].sqnr_db == pytest.approx(measured, abs=1e-4)
    assert quantkit.export(run, "rknn").files.count("decode.onnx") == 1


def test_a_head_that_saw_only_background_can_report_an_object():
    net = Net()
    logits = net.op("Conv", net.x, net.weights(2, 3, 1, 1), [-12.0, -12.0], out="logits")
    net.op("Pow", net.op("Sigmoid", logits), 2.0)
    encoding = net.calibrate(target="rv1106", no_report=True).encodings.tensors["logits"]
    ends = (np.array([0, 255]) - encoding.zero_point) * encoding.scale
    assert ends == pytest.approx([-10, 5], abs=0.06)


def test_clipped_logits_are_no_divergence():
    net = Net()
    logits = net.op("Conv", net.x, net.weights(2, 3, 1, 1), [0.0, -30.0])
    net.op("Pow", net.op("Sigmoid", net.op("Flatten", logits)), 2.0)
    comparison = quantkit.compare(
        net.calibrate(target="rv1106", no_report=True), dataset=net.feeds()
    )
    assert comparison.tensors[0].sqnr_db < 15
    assert comparison.parting is None


def test_float_operators_that_remain_are_named():
    net = plain_net()
    rows = net.op("Reshape", net.conv(net.op("Exp", "y", out="middle"), 4, 4), [1, 4, -1])
    net.op("MatMul", rows, net.weights(2, 144).T, out="last")
    Path("chip.toml").write_text('float_operators = false\nunsupported = ["MatMul"]')
    findings = {each.kind: str(each) for each in net.calibrate(target="chip.toml").report.findings}
    assert "1 Exp" in findings["float-operators"]
    assert "'middle_node': its values can span" in findings["float-operators"]
    assert "'last_node': the target does not run MatMul" in findings["layers-in-decode"]
    assert repr(net.calibrate(target="chip.toml", no_report=True)).startswith("Do not ship.")
