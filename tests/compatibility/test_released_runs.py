"""Today's code, on the files that a release wrote. Each test works in a copy of them."""

import shutil
from pathlib import Path

import onnx
import pytest
from matplotlib.figure import Figure
from nets import command
from onnx import numpy_helper
from PIL import Image
from surface import calibrate_again, export, read_json, settings

import quantkit

RELEASES = sorted(Path(__file__).parent.glob("release_*"))
RUNS = ["by-hand", "custom", "default", "mixed", "ncnn", "rk3588", "streaming"]
TABLES = [
    "checks",
    "findings",
    "float_nodes",
    "fused_outputs",
    "inputs",
    "layers",
    "outputs",
    "over_time",
    "rewrites",
    "steps",
    "worst_samples",
]
SHARDS = ["statistics-1-of-2.npz", "statistics-2-of-2.npz"]
each_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return request.param


def assert_holds(loaded, stored, path):
    """`loaded` has each stored value, and may have more."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            own = loaded[key] if isinstance(loaded, dict) else getattr(loaded, key)
            assert_holds(own, value, f"{path}.{key}")
    elif isinstance(stored, list):
        assert len(loaded) == len(stored), path
        for index, value in enumerate(stored):
            assert_holds(loaded[index], value, f"{path}[{index}]")
    else:
        assert loaded == stored, path


def graph(path):
    model = onnx.load(path)
    arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return {
        "opsets": list(model.opset_import),
        "ends": [*model.graph.input, *model.graph.output],
        "nodes": list(model.graph.node),
        "constants": {name: (array.dtype, array.tolist()) for name, array in arrays.items()},
    }


def test_no_stored_run_is_left_out():
    assert sorted(folder.name for folder in Path("runs").iterdir()) == RUNS


@each_run
def test_a_run_loads_whole(name):
    run = quantkit.load(f"runs/{name}")
    assert isinstance(run, quantkit.Run)
    assert run.model_path.samefile(f"runs/{name}/model.quant.onnx")
    assert_holds(run.report, read_json(f"runs/{name}/report.json"), "report")
    assert_holds(run.encodings, read_json(f"runs/{name}/encodings.json"), "encodings")
    assert_holds(settings(run.recipe), read_json("recipes.json")[name], "recipe")


def test_a_run_without_a_report_loads():
    Path("runs/ncnn/report.json").unlink()
    run = quantkit.load("runs/ncnn")
    assert run.report is None
    assert "ncnn" in repr(run)


@each_run
def test_a_run_shows_itself(name):
    run = quantkit.load(f"runs/{name}")
    figure = f"{read_json(f'runs/{name}/report.json')['outputs'][0]['sqnr_db']:.1f}"
    for shown in (repr(run.report), run._repr_html_()):
        assert figure in shown
    assert repr(run).lower().startswith(run.report.decision)


@each_run
def test_a_report_gives_its_tables(name):
    report, stored = quantkit.load(f"runs/{name}").report, read_json(f"runs/{name}/report.json")
    tables = {table: stored[table] for table in TABLES}
    tables["metrics"] = stored["task"]["metrics"] if stored["task"] else []
    tables["trade_off"] = stored["trade_off"]["points"] if stored["trade_off"] else []
    for table, rows in tables.items():
        flat = [{k: v for k, v in row.items() if not isinstance(v, list | dict)} for row in rows]
        assert_holds(report.table(table), flat, table)


def test_reports_plot():
    default, mixed, streaming = (
        quantkit.load(f"runs/{name}").report for name in ("default", "mixed", "streaming")
    )
    for figure in (
        default.plot_depth(),
        default.plot_layer(default.ranking()[0].name),
        mixed.plot_trade_off(),
        streaming.plot_over_time(),
    ):
        assert isinstance(figure, Figure)
        assert figure.axes[0].has_data()


@each_run
def test_the_gate_judges_the_stored_figures(name):
    stored = read_json(f"runs/{name}/report.json")
    outputs = [*stored["outputs"], *stored["fused_outputs"]]
    worst = min(part["sqnr_db"] for output in outputs for part in (output, *output["runs"]))
    assumed = {"allow_assumed_preprocessing": name == "rk3588"}
    assert (quantkit.load(f"runs/{name}").report.decision == "not measured") is (name == "rk3588")
    for limit, passes in ((worst - 0.01, True), (worst + 0.01, False)):
        each = {output["name"]: limit for output in outputs}
        assert quantkit.gate(f"runs/{name}", min_sqnr=each, **assumed).passed is passes
    size = stored["sizes"]["quantized_bytes"]
    assert not quantkit.gate(f"runs/{name}", max_size=size - 1, **assumed)


def test_the_gate_takes_a_runs_own_limits():
    verdict = quantkit.gate("runs/default")
    assert verdict
    assert len(verdict.checks) == len(read_json("runs/default/report.json")["checks"])
    for limit in ({"min_cosine": "logits=1"}, {"max_drop": -101}):
        assert not quantkit.gate("runs/default", **limit)
    assert not quantkit.gate("runs/mixed", max_float_layers=0)


def test_a_failed_gate_keeps_its_exit_statuses():
    assert command("gate", "runs/default", "--min-sqnr", 199).returncode == 1
    shutil.copyfile("runs/mixed/model.quant.onnx", "runs/default/model.quant.onnx")
    assert command("gate", "runs/default").returncode == 2


def test_a_run_is_the_baseline_of_a_new_one():
    """Far better and far worse, so that no machine's roundings decide it."""
    recipe = quantkit.load("runs/default").recipe.model_dump(exclude_unset=True, exclude_none=True)
    own = {key: value for key, value in recipe.items() if not key.startswith(("min_", "max_"))}
    better = quantkit.calibrate(
        **own, keep_float=["conv*", "hidden*", "second*", "gate*", "logits*"]
    )
    assert quantkit.gate(better, baseline="runs/default")
    worse = quantkit.calibrate(**own, tensors={"logits": {"range": (-500, 500)}})
    assert not quantkit.gate(worse, baseline="runs/default")


def test_a_run_is_compared_with_its_float_model():
    """Only with its stored factors undone is the equalized tensor anything like the float one."""
    found = quantkit.compare("classifier.onnx", "runs/default/model.quant.onnx", "eval.txt")
    assert {gap.name: gap.sqnr_db for gap in found.tensors}["hidden"] > 25


def test_a_run_exports_to_rknn():
    """The run was given no mean, so build.json holds the one that was assumed."""
    old = Path("runs/rk3588/rknn").rename("old")
    done = export("runs/rk3588", "rknn")
    new = Path("runs/rk3588/rknn")
    assert read_json(new / "build.json") == read_json(old / "build.json")
    assert graph(new / "model.onnx") == graph(old / "model.onnx")
    stored = read_json(old / "export.json")
    assert done.model_sha256 == stored["model_sha256"]
    assert set(done.files) >= set(stored["files"])


def test_a_run_exports_to_ncnn():
    old = Path("runs/ncnn/ncnn")
    assert export("runs/ncnn", "ncnn", out="new")
    for file in ("model.param", "model.bin", "model.table"):
        assert Path("new", file).read_bytes() == (old / file).read_bytes()


@pytest.mark.parametrize(("name", "format"), [("rk3588", "rknn"), ("ncnn", "ncnn")])
def test_an_export_is_replaced(name, format):
    stored = Path("runs", name, format)
    file = stored / read_json(stored / "export.json")["files"][0]
    file.write_bytes(b"")
    assert export(f"runs/{name}", format)
    assert file.read_bytes()


@each_run
def test_a_run_is_replaced(name):
    options = {"effort": "fast", "no_report": True, "mean": 0, "std": 255}
    run = quantkit.calibrate("classifier.onnx", "dataset.txt", out=f"runs/{name}", **options)
    assert run.recipe.no_report
    left = {path.name for path in run.folder.iterdir()}
    assert not left & {"report.json", "report.html", "model.float.param", "ncnn", "rknn"}


@pytest.mark.parametrize("observer", ["minmax", "percentile", "auto"])
def test_shards_merge(observer, caplog):
    options = {"mean": 0, "std": 255, "holdout": 4, "effort": "fast", "no_report": True}
    options |= {"model": "classifier.onnx", "dataset": "dataset.txt", "observer": observer}
    whole = quantkit.calibrate(**options).encodings.tensors
    # Now only the shards know the samples. The first one is how they recognize their list.
    for file in Path("dataset.txt").read_text().split()[1:]:
        Image.new("RGB", (8, 8), "gray").save(file)
    merged = quantkit.calibrate(statistics=SHARDS, **options).encodings.tensors
    assert not [text for text in caplog.messages if "statistics" in text or "lacks" in text]
    assert merged.keys() == whole.keys()
    for name, wanted in whole.items():
        # The shards are of another machine, whose sums may differ in their last bits.
        assert merged[name].scale == pytest.approx(wanted.scale, rel=0.01), name
        assert merged[name].zero_point == pytest.approx(wanted.zero_point, abs=1), name


def assert_reproduces(new, name, release):
    stored = read_json(release / f"runs/{name}/report.json")
    assert_holds(settings(new.recipe), read_json("recipes.json")[name], "recipe")
    target = read_json(release / f"runs/{name}/encodings.json")["target"]
    for key in ("name", "activations", "weights", "weight_scales", "rounds", "export", "platform"):
        assert getattr(new.encodings.target, key) == target[key]
    assert_holds(new.report.samples, stored["samples"], "samples")
    found = {output.name: output.sqnr_db for output in new.report.outputs}
    assert list(found) == [output["name"] for output in stored["outputs"]]
    for output in stored["outputs"]:
        # So few values make a noisy figure.
        assert found[output["name"]] > min(output["sqnr_db"] - 6, 30)


@each_run
def test_a_stored_recipe_runs_again(name, release):
    assert_reproduces(calibrate_again(name), name, release)


def test_promoted_and_float_tensors_are_still_obeyed():
    run = calibrate_again("mixed")
    assert run.report.trade_off is None
    assert run.recipe.promoted
    assert not run.encodings.tensors.keys() & {*run.recipe.promoted, "gated"}
    assert run.encodings.tensors["x"].scale == pytest.approx(0.005)


def test_a_hand_written_recipe_and_target_run(release):
    target = read_json("runs/by-hand/encodings.json")["target"]
    shutil.rmtree("runs/by-hand")
    Path("by-hand.toml").rename("quantkit.toml")
    done = command("calibrate")
    assert done.returncode == 0, done.stderr
    run = quantkit.load("runs/by-hand")
    assert_reproduces(run, "by-hand", release)
    assert_holds(run.encodings.target, target, "target")
    assert run.encodings.tensors["x"].scale == pytest.approx(1.5 / 255, rel=0.01)
    assert "pooled" in run.encodings.float_tensors
