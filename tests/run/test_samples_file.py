"""A run folder is self-contained."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from nets import command, plain_net, write_images
from PIL import Image

import quantkit
from quantkit.backends.toolchain import Toolchain


def stored(run):
    return json.loads((run.folder / "samples.json").read_text())


@pytest.fixture
def no_rknn_toolkit(monkeypatch):
    monkeypatch.setattr(Toolchain, "python", lambda *_: None)


def test_the_assumed_preprocessing_is_stored():
    write_images()
    [model_input] = stored(quantkit.calibrate(plain_net().save(), "img", effort="fast"))["inputs"]
    assert (model_input["name"], model_input["shape"]) == ("x", [1, 3, 12, 12])
    options = model_input["preprocessing"]
    assert (options["mean"], options["std"], options["layout"]) == ([0], [255], "nchw")


def test_a_digest_follows_the_content_not_the_name_or_the_preprocessing():
    names = write_images()
    shutil.copy(names[2], "copy.png")
    model, options = plain_net().save(), {"eval_dataset": ["copy.png"], "effort": "fast"}
    first = stored(quantkit.calibrate(model, names, **options))
    assert len(set(first["calibration"])) == 4
    assert first["report"] == [first["calibration"][2]]
    second = stored(quantkit.calibrate(model, names, mean=9, std=9, **options))
    assert second["calibration"] == first["calibration"]


def test_an_array_has_one_digest_in_any_container():
    rows = np.concatenate([feed["x"] for feed in plain_net().feeds(4)])
    np.save("all.npy", rows)
    np.savez("one.npz", x=rows[3])
    run = quantkit.calibrate(plain_net().save(), "all.npy", eval_dataset=["one.npz", rows[1]])
    digests = stored(run)
    assert digests["report"] == [digests["calibration"][3], digests["calibration"][1]]


@pytest.mark.usefixtures("no_rknn_toolkit")
def test_an_export_is_the_same_after_the_samples_are_gone():
    write_images()
    options = {"target": "rk3588", "effort": "fast", "mean": 0, "std": 255}
    run = quantkit.calibrate(plain_net().save(), "dataset.txt", **options)
    quantkit.export(run, "rknn", out="before")
    shutil.rmtree("img")
    quantkit.export(run, "rknn", out="after")
    for name in ("model.onnx", "build.json", "deploy.json", "golden/input_0.bin"):
        assert Path("before", name).read_bytes() == Path("after", name).read_bytes()
    assert json.loads(Path("after/build.json").read_text())["std_values"] == [[255] * 3]


@pytest.mark.usefixtures("no_rknn_toolkit")
def test_an_export_needs_no_function_of_the_user():
    write_images()
    run = quantkit.calibrate(
        plain_net().save(),
        "img",
        target="rk3588",
        effort="fast",
        preprocess=lambda path: np.float32(Image.open(path)),
    )
    assert "model.onnx" in quantkit.export(run, "rknn").files
    assert "std_values" not in Path(run.folder, "rknn/build.json").read_text()


def test_the_gate_does_not_import_onnxruntime():
    run = plain_net().calibrate()
    words = ["gate", run.folder, "--min-sqnr", 1, "--allow-calibration-samples"]
    process = command(*words, python=["-X", "importtime"])
    assert process.returncode == 0
    assert "pydantic" in process.stderr
    assert "onnxruntime" not in process.stderr
