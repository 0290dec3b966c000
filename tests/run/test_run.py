"""Tests of the report and the run folder."""

import hashlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import Net, contents, plain_net, run_model, sqnr, write_images

import quantkit
from quantkit import QuantkitError


def test_the_report_describes_the_written_file():
    net = plain_net()
    others = [{"x": feed["x"] * 1.5} for feed in net.feeds(3, seed=9)]
    run = net.calibrate(eval_dataset=others)
    a, b = (np.ravel([run_model(m, f) for f in others]) for m in (net.model(), run.model_path))
    [output] = run.report.outputs
    assert output.sqnr_db == pytest.approx(sqnr(a, b), abs=0.01)
    assert output.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    assert output.worst_error == pytest.approx(np.abs(a - b).max(), rel=1e-4)
    integers = np.rint(a / output.scale) + output.zero_point
    assert 0 < output.clipped_share == np.mean((integers < 0) | (integers > 255))
    assert run.report.model_sha256 == hashlib.sha256(run.model_path.read_bytes()).hexdigest()
    sizes = run.report.sizes
    assert sizes.float_bytes == Path("model.onnx").stat().st_size
    assert sizes.quantized_bytes == run.model_path.stat().st_size


def test_a_ruined_model_is_called_ruined():
    run = plain_net().calibrate(tensors={"hidden": {"range": [0, 5000]}})
    assert run.report.grade == "ruined"
    assert repr(run).startswith("Do not ship.")


@pytest.mark.parametrize(
    ("count", "options", "wanted"),
    [
        (39, {}, (39, 39, "calibration", 39)),
        (40, {}, (35, 5, "held-out", 0)),
        (600, {}, (536, 64, "held-out", 0)),
        (10, {"holdout": 3}, (7, 3, "held-out", 0)),
        (40, {"eval_dataset": np.ones((2, 3, 12, 12))}, (40, 2, "eval-dataset", 0)),
    ],
)
def test_which_samples_the_report_uses(count, options, wanted):
    net = plain_net()
    counts = net.calibrate(feeds=net.feeds(count), **options).report.samples
    assert (counts.calibration, counts.report, counts.source, counts.shared) == wanted


def test_evaluation_samples_that_calibration_saw_are_counted():
    names = write_images()
    run = quantkit.calibrate(plain_net().save(), "dataset.txt", eval_dataset=names[:3])
    assert run.report.samples.shared == 3
    assert "3 of them are calibration samples too" in " ".join(repr(run).split())


def test_evaluation_samples_and_threads_change_no_byte_of_the_model():
    net, feeds = plain_net(), plain_net().feeds(12)
    first = quantkit.calibrate(net.save(), feeds, out="a", threads=1)
    second = quantkit.calibrate(
        net.save(), feeds, out="b", threads=3, eval_dataset=net.feeds(seed=5)
    )
    assert first.model_path.read_bytes() == second.model_path.read_bytes()


def test_an_earlier_run_is_replaced_whole():
    net = plain_net()
    assert "report.json" in contents(net.calibrate().folder)
    run = net.calibrate(no_report=True)
    assert run.report is None
    wanted = {
        "model.quant.onnx",
        "model.float.onnx",
        "encodings.json",
        "recipe.toml",
        "samples.json",
        "digests.json",
    }
    assert contents(run.folder).keys() == wanted
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "quantkit-out"}


def test_a_run_that_holds_a_file_of_the_users_is_not_replaced():
    run = plain_net().calibrate()
    with pytest.raises(QuantkitError, match="would be replaced"):
        quantkit.calibrate(run.folder / "model.float.onnx", plain_net().feeds())
    (run.folder / "notes.txt").write_text("mine")
    with pytest.raises(QuantkitError, match=r"holds other files \('notes\.txt'\)"):
        plain_net().calibrate()


def test_a_failed_write_leaves_the_earlier_run(monkeypatch):
    before = contents(plain_net().calibrate().folder)

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(QuantkitError, match="No space left"):
        plain_net().calibrate(observer="mse")
    assert contents("quantkit-out") == before
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "quantkit-out"}


def test_load_returns_the_run_or_says_why_not():
    run = plain_net().calibrate()
    assert quantkit.load("quantkit-out") == run
    report = run.folder / "report.json"
    report.write_text(json.dumps(json.loads(report.read_text()) | {"version": 99}))
    with pytest.raises(QuantkitError, match="newer quantkit"):
        quantkit.load(run.folder)
    report.write_text("{")
    with pytest.raises(QuantkitError, match="damaged"):
        quantkit.load(run.folder)
    with pytest.raises(QuantkitError, match="not a run folder"):
        quantkit.load(".")


@pytest.mark.parametrize(("static", "wanted"), [(False, [0, 0]), (True, [8, 10])])
def test_dynamic_axes_stay_dynamic_unless_pinned(static, wanted):
    write_images()
    model = plain_net((1, 3, "h", "w")).save()
    run = quantkit.calibrate(model, "dataset.txt", input_shape="1,3,8,10", static_shapes=static)
    graph = onnx.load(run.model_path).graph
    for value in (*graph.input, *graph.output):
        assert [dim.dim_value for dim in value.type.tensor_type.shape.dim[2:]] == wanted


@pytest.mark.parametrize(
    ("model_opset", "asked", "written"), [(9, None, 11), (12, None, 12), (12, 19, 19)]
)
def test_the_opset_of_the_file(model_opset, asked, written):
    net = Net(opset=model_opset)
    net.conv(net.x, 3, 2)
    assert onnx.load(net.calibrate(opset=asked).model_path).opset_import[0].version == written


def test_names_are_not_read_as_terminal_markup():
    net = Net()
    net.conv(net.x, 3, 2, out="[red]y[/]:smile:")
    assert repr(net.calibrate()).count("[red]y[/]:smile:") == 2
