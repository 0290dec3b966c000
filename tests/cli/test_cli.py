"""The command line, run as a process."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nets import ROOT, command, contents, plain_net, write_images

import quantkit

CALIBRATE = ["calibrate", "--dataset", "dataset.txt", "--mean", "0", "--std", "255"]


@pytest.fixture
def project():
    write_images()
    plain_net().save()


def test_the_bundled_example_runs_as_the_readme_shows(tmp_path):
    done = command("calibrate", "--dataset", "datasets.txt", "--out", tmp_path / "run", cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert "19 of 19 in 8 bits" in done.stdout
    assert ("mAP goes from" in done.stdout, "Step" in done.stdout) == (True, False)
    assert len(done.stdout.splitlines()) <= 16
    outputs = quantkit.load(tmp_path / "run").report.outputs
    assert [(out.zero_point, out.scale) for out in outputs] == [(0, np.float32(1 / 255))] * 3
    assert min(out.sqnr_db for out in outputs) > 26.7  # It has about 28, and 25.6 at effort fast.
    shown = command("inspect", tmp_path / "run/model.quant.onnx").stdout
    assert shown.count("0.00392157") == 4


def test_json_goes_to_stdout_and_warnings_to_stderr(project):
    done = command("calibrate", "--dataset", "img", "--json")
    stored = json.loads(Path("quantkit-out/report.json").read_text())
    assert all(sample["thumbnail"] for sample in stored["worst_samples"])
    stored["worst_samples"] = [sample | {"thumbnail": None} for sample in stored["worst_samples"]]
    assert json.loads(done.stdout) == stored
    assert done.stderr.startswith("warning: --mean 0 --std 255 was assumed")
    assert json.loads(command("inspect", "model.onnx", "--json").stdout)["quantized"] is False


def test_help_lists_every_option_and_imports_nothing_heavy():
    done = command("calibrate", "--help", python=["-X", "importtime"])
    for name in quantkit.Recipe.model_fields.keys() - {"inputs", "models", "tensors", "promoted"}:
        assert f"--{name.replace('_', '-')} " in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "scipy", "PIL", "rich"}


def groups(page):
    """The flags under each heading."""
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", page, re.MULTILINE)
    return {title: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for title, text in sections}


def test_help_groups_the_flags():
    calibrate, observe = (command(name, "--help").stdout for name in ("calibrate", "observe"))
    assert calibrate.startswith("Usage: quantkit calibrate [OPTIONS]\n")
    assert groups(calibrate)["Model and samples"][:2] == ["--model", "--dataset"]
    assert {"--task", "--labels", "--anchors"} <= set(groups(calibrate)["Task metric"])
    assert groups(calibrate)["Other options"] == ["--recipe", "--json", "--verbose"]
    assert groups(observe)["Preprocessing"] == groups(calibrate)["Preprocessing"]
    assert "--shard" in groups(observe)["Model and samples"]
    assert "--labels" not in observe


def test_the_examples_in_the_help_run():
    write_images("images")
    plain_net().save(path="detector.onnx")
    net = plain_net()
    net.op("Flatten", net.op("GlobalAveragePool", "y"))
    net.save(path="classifier.onnx")
    Path("labels.txt").write_text("0\n1\n2\n3\n")
    page = command("calibrate", "--help").stdout.replace("\\\n", "")
    first, second = (command(*shlex.split(line)) for line in re.findall(r"\n +quantkit (.*)", page))
    assert first.returncode == 0
    assert "drop in top-1" in second.stdout


def listing(array):
    np.save("bad.npy", array)
    Path("dataset.txt").write_text("img/0.png\nbad.npy\n")


BAD_INPUTS = {
    "missing model": (lambda: None, ["--model", "gone.onnx"], ["gone.onnx", "--model"]),
    "corrupt model": (
        lambda: Path("model.onnx").write_text("<html>"),
        [],
        ["model.onnx", "Export"],
    ),
    "empty model": (lambda: Path("model.onnx").write_text(""), [], ["model.onnx", "Export"]),
    "missing sample": (lambda: Path("img/2.png").unlink(), [], ["dataset.txt:3", "img/2.png"]),
    "corrupt image": (lambda: Path("img/1.png").write_text("?"), [], ["dataset.txt:2", "1.png"]),
    "wrong shape": (lambda: listing(np.zeros((5, 7))), [], ["dataset.txt:2", "[1,3,12,12]"]),
    "NaN": (lambda: listing(np.full((3, 12, 12), np.nan)), [], ["dataset.txt:2", "NaN"]),
    "unknown option": (lambda: None, ["--obsever", "mse"], ["--obsever", "--observer"]),
    "unknown value": (lambda: None, ["--effort", "heroic"], ["heroic", "'fast'"]),
    "unknown key": (
        lambda: Path("quantkit.toml").write_text("colour = 'bgr'"),
        [],
        ["quantkit.toml", "'colour'", "'color'"],
    ),
    "stray argument": (lambda: None, ["model.onnx"], ["'model.onnx'", "--model"]),
    "occupied folder": (lambda: None, ["--out", "img"], ["img", "0.png", "--out"]),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_gets_one_message_and_leaves_the_earlier_run_intact(project, case):
    break_input, arguments, words = BAD_INPUTS[case]
    before = contents(quantkit.calibrate(dataset="dataset.txt", effort="fast").folder)
    break_input()
    done = command(*CALIBRATE, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.lower().count("error:") == 1
    assert "Traceback" not in done.stderr
    assert [word for word in words if word not in done.stderr] == []
    assert contents("quantkit-out") == before


def test_an_internal_error_exits_3():
    script = "import quantkit.cli as c; c.app = lambda **_: 1 / 0; c.main()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.returncode == 3


def test_compare_takes_its_preprocessing_from_the_run(project):
    run = quantkit.calibrate(dataset="dataset.txt", mean=100, std=50, effort="fast")
    done = command("compare", "model.onnx", run.model_path, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    sqnr_db = json.loads(done.stdout)["outputs"][0]["sqnr_db"]
    assert sqnr_db == pytest.approx(run.report.outputs[0].sqnr_db, abs=0.01)
    assert f"{sqnr_db:.1f}" in command("compare", run.folder).stdout.split()
