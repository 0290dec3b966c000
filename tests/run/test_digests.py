"""What a run vouches for: a changed file is refused, and no edit of the user's is lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import contents, plain_net, without_digests

import quantkit
from quantkit import QuantkitError
from quantkit.run import inputs_file
from quantkit.run.destination import write_digests

FEEDS = plain_net().feeds(12)
OPTIONS = {"eval_dataset": plain_net().feeds(3, seed=5), "target": "rv1126", "out": "run"}
READERS = [
    quantkit.load,
    lambda run: quantkit.gate(run, min_sqnr=1),
    lambda run: quantkit.export(run, "rknn"),
    lambda run: quantkit.diff(run, run),
    lambda run: quantkit.compare(run, dataset=FEEDS),
]


def calibrate(**options):
    return plain_net().calibrate(feeds=FEEDS, **OPTIONS | options)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("exported"))
        assert quantkit.export(calibrate(), "rknn")
    return folder


@pytest.fixture
def run(exported):
    shutil.copytree(exported, Path(), dirs_exist_ok=True)
    return Path("run")


def append(file, text):
    file.write_bytes(file.read_bytes() + text.encode())


def test_every_reader_refuses_every_changed_file(run):
    files = [file for file in run.iterdir() if file.is_file() and file.name != "digests.json"]
    assert len(files) == 8
    loaded = quantkit.load(run)
    for file in files:
        before = file.read_bytes()
        append(file, "min-sqnr = 1\n" if file.suffix == ".toml" else " ")
        for read in (*READERS, lambda _: loaded.what_if(keep_float="hidden", dataset=FEEDS)):
            with pytest.raises(QuantkitError, match=f"{file.name} was changed after the run"):
                read(run)
        file.write_bytes(before)


@pytest.mark.parametrize("name", ["digests.json", "report.json", "samples.json"])
def test_a_deleted_file_is_noticed(run, name):
    (run / name).unlink()
    with pytest.raises(QuantkitError, match=f"{name} is missing"):
        quantkit.export(run, "rknn")


def test_the_gate_needs_neither_pictures_nor_inputs_nor_the_float_graph(run):
    for name in ("report.html", "inputs.npz", "model.float.onnx"):
        (run / name).unlink()
    assert quantkit.gate(run, min_sqnr=1)
    with pytest.raises(QuantkitError, match=r"model\.float\.onnx is missing"):
        quantkit.export(run, "rknn")


def test_a_report_of_another_run_is_refused(run):
    shutil.copy(run / "report.json", calibrate(out="bare", no_report=True).folder)
    with pytest.raises(QuantkitError, match="is not of this run"):
        quantkit.load("bare")


def test_a_run_may_move_and_get_windows_line_ends(run):
    for file in run.rglob("*"):
        if file.suffix in (".json", ".toml", ".html", ".py", ".h"):
            file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    run.rename("moved")
    assert all(read("moved") for read in READERS)
    calibrate(out="moved")
    assert not list(Path().glob("*.old"))


def test_promoted_may_be_edited_for_the_next_run_and_the_edit_is_saved(run):
    append(run / "recipe.toml", '# by hand\nmixed-precision = "float"\n')
    with pytest.raises(QuantkitError, match=r"recipe\.toml was changed"):
        quantkit.load(run)
    quantkit.calibrate(
        dataset=FEEDS, recipe=run / "recipe.toml", out=run, promoted=["y"], target="uint8"
    )
    assert "# by hand" in Path("run.old/recipe.toml").read_text()
    (run / "recipe.toml").write_text((run / "recipe.toml").read_text().replace('"y"', '"hidden"'))
    assert list(quantkit.load(run).recipe.promoted) == ["hidden"]


def test_the_suggested_recipe_may_be_edited(run):
    shutil.copy(run / "recipe.toml", run / "fix.toml")
    write_digests(run, [*json.loads((run / "digests.json").read_bytes())["files"], "fix.toml"])
    append(run / "fix.toml", "threads = 1\n")
    assert quantkit.gate(run, min_sqnr=1)
    calibrate()
    assert Path("run.old/fix.toml").read_text().endswith("threads = 1\n")


@pytest.mark.parametrize("name", ["rknn/example.py", "rknn/golden/input_0.bin", "report.html"])
def test_an_edited_file_is_not_replaced(run, name):
    append(run / name, "# mine")
    with pytest.raises(QuantkitError, match=f"were edited .'{name}'"):
        calibrate()
    with pytest.raises(QuantkitError, match=Path(name).name):
        quantkit.export(run, "rknn")
    assert (run / name).read_bytes().endswith(b"# mine")


def test_an_untouched_export_is_replaced(run):
    (run / "rknn/__pycache__").mkdir()
    (run / "rknn/__pycache__/example.pyc").touch()
    (run / "rknn/deploy.h").unlink()
    assert quantkit.export(run, "rknn")
    calibrate()
    assert not (run / "rknn").exists()
    assert not list(Path().glob("*.old"))


def test_what_has_no_digests_is_saved_before_it_is_replaced(run):
    without_digests(run)
    export = json.loads((run / "rknn/export.json").read_bytes())
    del export["digests"]
    export["version"] = 1
    (run / "rknn/export.json").write_text(json.dumps(export))
    append(run / "rknn/example.py", "# mine")
    shutil.copytree(run, "other")
    quantkit.export("other", "rknn")
    calibrate()
    for copy in ("other-rknn.old", "run.old/rknn"):
        assert Path(copy, "example.py").read_text().endswith("# mine")
    assert quantkit.load("run.old").report


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors["hidden"].update(scale=tensors["hidden"]["scale"] * 1.001),
        lambda tensors: tensors["x"].update(zero_point=3),
        lambda tensors: tensors["y"].update(type="int8"),
        lambda tensors: tensors.pop("hidden"),
    ],
)
def test_an_edited_encoding_is_noticed_without_digests(run, edit):
    without_digests(run)
    assert quantkit.export(run, "rknn")
    stored = json.loads((run / "encodings.json").read_bytes())
    edit(stored["tensors"])
    (run / "encodings.json").write_text(json.dumps(stored))
    with pytest.raises(QuantkitError, match=r"encodings\.json was changed"):
        quantkit.export(run, "rknn")


@pytest.mark.parametrize("nodes", [[], ["unknown"], ["unknown", "hidden"]])
def test_an_edited_plan_is_noticed_without_digests(run, nodes):
    stored = json.loads((run / "encodings.json").read_bytes()) | {"has_digests": False}
    stored["plan"][0]["nodes"] = nodes
    without_digests(run)
    (run / "encodings.json").write_text(json.dumps(stored))
    with pytest.raises(QuantkitError, match=r"encodings\.json was changed"):
        quantkit.export(run, "rknn")


def test_an_edited_float_graph_is_noticed_without_digests(run):
    without_digests(run)
    model = onnx.load(run / "model.float.onnx")
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Tanh"
    onnx.save(model, run / "model.float.onnx")
    with pytest.raises(QuantkitError, match="was changed"):
        quantkit.export(run, "rknn")


def test_the_kept_inputs_are_real_few_and_the_same_each_time(run, monkeypatch):
    with np.load(run / "inputs.npz", allow_pickle=False) as stored:
        [stack] = stored.values()
    given = [feed["x"].tobytes() for feed in (*OPTIONS["eval_dataset"], *FEEDS)]
    places = [given.index(each.tobytes()) for each in stack]
    assert (len(set(places)), places[0]) == (8, 0)
    assert (
        contents(calibrate(out="again").folder)["inputs.npz"] == (run / "inputs.npz").read_bytes()
    )
    monkeypatch.setattr(inputs_file, "MOST_BYTES", 2 * stack[0].nbytes)
    with np.load(calibrate(out="few", no_report=True).folder / "inputs.npz") as stored:
        assert len(stored["input_0"]) == 2


def test_a_run_that_has_no_export_keeps_no_inputs():
    assert "inputs.npz" not in contents(calibrate(target="uint8", no_report=True).folder)
