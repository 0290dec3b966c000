"""A board's check shows the usual mistakes, and an export follows the decision about its run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from nets import Net, plain_net, run_model, without_digests, write_images
from PIL import Image
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.backends.checks import Reference
from quantkit.backends.deploy.judging import judged_parts
from quantkit.cli.commands import app
from quantkit.engine.matching import OutputMatcher
from quantkit.run.export_file import read_contract, read_golden, sample_folder

TARGET = {"target": "onnxruntime", "effort": "fast"}
PIXELS = {"mean": 0, "std": 255}


def export(run, **options):
    return quantkit.export(run, "onnxruntime", **options)


def answer(run, mistake=lambda values: values, file="output_0.npy"):
    """Return the dumps of a board whose firmware does `mistake` to the golden input."""
    folder = run.folder / "onnxruntime"
    values = mistake(read_golden(folder, read_contract(folder).inputs[0])).copy()
    Path("dumps").mkdir(exist_ok=True)
    np.save(Path("dumps", file), run_model(run.model_path, {"x": values})[0])
    return "dumps"


def make_grey(names):
    for name in names:
        Image.open(name).convert("L").convert("RGB").save(name)


def test_the_one_sample_with_colour_becomes_the_golden_input():
    names = write_images(count=20)
    make_grey(names[:13] + names[14:])
    run = quantkit.calibrate(plain_net().save(), "img", **TARGET, **PIXELS)
    assert not any("cannot reveal" in note for note in export(run).notes)
    assert (
        Path(read_contract(run.folder / "onnxruntime").golden_sample).name == Path(names[13]).name
    )
    assert quantkit.compare(run, answer(run))
    assert not quantkit.compare(run, answer(run, lambda values: values[:, ::-1]))


def test_the_first_golden_input_is_a_sample_without_flat_areas_and_the_others_get_grain():
    names = write_images(count=8)
    for name in names[:5] + names[6:]:
        pixels = np.array(Image.open(name))
        pixels[:6] = 114
        Image.fromarray(pixels).save(name)
    run = quantkit.calibrate(plain_net().save(), "img", **TARGET, **PIXELS)
    export(run)
    folder = run.folder / "onnxruntime"
    [port] = read_contract(folder).inputs
    found = np.concatenate([read_golden(folder, port, sample) for sample in range(8)]) * 255
    images = np.stack([Image.open(names[i]) for i in (5, 0, 1, 2, 3, 4, 6, 7)])
    assert np.allclose(found, found.round().clip(0, 255), atol=1e-3)
    grain = found.round() - images.transpose(0, 3, 1, 2)
    assert np.abs(grain).max(axis=(1, 2, 3)).tolist() == [0] + [4] * 7
    assert grain[1:, :, :6].std(axis=0).mean() > 2


def test_a_fault_that_one_sample_hides_shows_in_all_together():
    write_images(count=8)
    run = quantkit.calibrate(plain_net().save(), "img", **TARGET, **PIXELS)
    export(run)
    folder = run.folder / "onnxruntime"
    contract = read_contract(folder)

    def judged(error_ratio, samples):
        shutil.rmtree("dumps", ignore_errors=True)
        for sample in range(samples):
            feed = {"x": read_golden(folder, contract.inputs[0], sample)}
            [exact] = run_model("model.onnx", feed)
            error = read_golden(folder, contract.outputs[0], sample) - exact
            (dumps := sample_folder(Path("dumps"), sample)).mkdir()
            (exact + error * error_ratio).tofile(dumps / "output_0.bin")
        return quantkit.compare(run, "dumps")

    right, wrong, alone = judged(-1.45, 8), judged(1.7, 8), judged(1.7, 1)
    assert (bool(right), bool(wrong), bool(alone)) == (True, False, True)
    assert (right.samples, alone.samples) == (8, 1)
    assert "weak evidence" in alone.summary
    assert "weak evidence" not in right.summary


def test_a_constant_in_an_output_does_not_hide_a_fault():
    rng = np.random.default_rng(0)
    values = 100 + rng.normal(size=(8, 1, 500))

    def answer_with(noise):
        return [{"y": each + rng.normal(0, noise, each.shape)} for each in values]

    golden = Reference([{}] * 8, answer_with(0), [], None, OutputMatcher())
    right, wrong = (judged_parts(golden, answer_with(0.2), answer_with(n))[0] for n in (0.2, 0.5))
    assert right.margin_db > 0 > wrong.margin_db


def test_chance_does_not_fail_an_output_of_one_value():
    rng = np.random.default_rng(0)

    def answer_with(noise):
        return [{"y": np.float32([1 + rng.normal(0, noise)])} for _ in range(8)]

    golden = Reference([{}] * 8, answer_with(0), [], None, OutputMatcher())
    parts = [judged_parts(golden, answer_with(0.02), answer_with(0.02))[0] for _ in range(50)]
    assert max(part.reference_db - part.sqnr_db for part in parts) > 6
    assert min(part.margin_db for part in parts) >= 0


def test_a_mistake_that_no_sample_shows_is_named():
    make_grey(write_images())
    run = quantkit.calibrate(plain_net().save(), "img", **TARGET, **PIXELS)
    assert any("cannot reveal swapped red and blue" in note for note in export(run).notes)
    assert "cannot reveal swapped red and blue" in quantkit.compare(run, answer(run)).summary


@pytest.mark.parametrize("keeps_inputs", [True, False])
def test_a_board_that_reads_no_input_fails_with_samples_from_python(keeps_inputs):
    net = plain_net()
    run = net.calibrate(feeds=[{"x": np.abs(feed["x"]) * 3000} for feed in net.feeds()], **TARGET)
    if not keeps_inputs:
        without_digests(run.folder)
    assert export(run)
    assert quantkit.compare(run.folder, answer(run, file="result.npy"))
    assert not quantkit.compare(run.folder, answer(run, np.zeros_like, "result.npy"))


def test_nothing_passes_on_noise_that_the_model_ignores():
    net = Net((1, 4))
    loud = net.op("Relu", net.op("Gemm", net.x, np.eye(4), np.full(4, -0.6)))
    net.op("Gemm", loud, net.weights(4, 4), np.ones(4), out="y")
    feeds = [{"x": np.float32(net.rng.uniform(0, 1, (1, 4)))} for _ in range(12)]
    run = net.calibrate(feeds=feeds, no_report=True, **TARGET)
    assert export(run)
    (run.folder / "inputs.npz").unlink()
    assert not export(run)
    with pytest.raises(QuantkitError, match="cannot be judged"):
        quantkit.compare(run, answer(run))


def test_the_samples_with_the_extreme_ids_are_kept():
    net = Net((1, 4))
    rows = net.op("Gather", net.weights(50, 4), net.input("ids", (3,), np.int64))
    net.op("MatMul", net.op("Add", rows, net.x), net.weights(4, 4), out="y")
    ids = net.rng.integers(1, 40, (60, 3))
    ids[31, 0], ids[47, 2] = -1, 49
    feeds = [{"x": np.ones((1, 4), np.float32), "ids": row} for row in ids]
    with np.load(
        net.calibrate(feeds=feeds, no_report=True, **TARGET).folder / "inputs.npz"
    ) as kept:
        assert (kept["input_1"].min(), kept["input_1"].max()) == (-1, 49)


@pytest.mark.parametrize("is_exported", [True, False])
def test_inner_tensors_are_judged_too(is_exported):
    write_images()
    run = quantkit.calibrate(plain_net().save(), "img", **TARGET, **PIXELS)
    if is_exported:
        export(run)
    Path("dumps").mkdir()
    np.save("dumps/hidden.npy", np.ones((1, 8, 12, 12), np.float32))
    result = CliRunner().invoke(app, ["compare", str(run.folder), "dumps"])
    assert (result.exit_code, "around the divergence" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (PIXELS | {"tensors": {"hidden": {"range": [0, 5000]}}}, "loss", "do not ship"),
        ({}, "assumed-preprocessing", "--mean and --std"),
        ({"no_report": True}, "assumed-preprocessing", "--mean and --std"),
    ],
)
def test_an_unfit_run_is_exported_only_on_request(options, kind, message):
    write_images()
    run = quantkit.calibrate(plain_net().save(), "img", **TARGET, **options)
    with pytest.raises(QuantkitError, match=f"{message}.*--allow-unfit"):
        export(run)
    assert not (run.folder / "onnxruntime").exists()
    CliRunner().invoke(app, ["export", str(run.folder), "--format=onnxruntime", "--allow-unfit"])
    assert json.loads((run.folder / "onnxruntime/export.json").read_bytes())["overridden"] == [kind]


def test_an_export_and_a_boards_check_show_the_decision():
    run = plain_net().calibrate(**TARGET)
    result = CliRunner().invoke(app, ["export", str(run.folder), "--format=onnxruntime"])
    assert (result.exit_code, "The run: Not measured." in result.output) == (0, True)
    assert export(run).decision == quantkit.compare(run, answer(run)).decision == "not measured"
