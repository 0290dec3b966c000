"""Today's code, on the files that a release wrote. Each test works in a copy of them."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from matplotlib.figure import Figure
from nets import command
from onnx import numpy_helper
from PIL import Image
from surface import export, read_json, settings

import quantkit

RUNS_OF_0_1 = ["by-hand", "custom", "default", "mixed", "ncnn", "rk3588", "streaming"]
RUNS = {
    "release_0_1": RUNS_OF_0_1,
    "release_0_2": [
        *RUNS_OF_0_1,
        *("decode", "int16", "onnxruntime", "qnn-w4a8", "tensorrt", "tflite"),
        *("gates", "rotated", "split", "unrolled"),
    ],
}
EXPORTS_OF_0_1 = {"ncnn": "ncnn", "rk3588": "rknn"}
EXPORTS_OF_0_2 = EXPORTS_OF_0_1 | {
    "decode": "rknn",
    "onnxruntime": "onnxruntime",
    "qnn-w4a8": "qnn",
    "tflite": "tflite",
}
EXPORTS = {"release_0_1": EXPORTS_OF_0_1, "release_0_2": EXPORTS_OF_0_2}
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


def for_each(names_by_release):
    cases = [(release, name) for release, names in names_by_release.items() for name in names]
    return pytest.mark.parametrize(("release", "name"), cases, indirect=["release"])


each_run = for_each(RUNS)
each_export = for_each(EXPORTS)
since_0_2 = pytest.mark.parametrize("release", ["release_0_2"], indirect=True)


@pytest.fixture(autouse=True, params=RUNS)
def release(request, tmp_path):
    folder = Path(__file__).parent / request.param
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return folder


def calibrate_again(name):
    return quantkit.calibrate(recipe=f"runs/{name}/recipe.toml", out=f"new/{name}")


def assert_holds(loaded, stored, path):
    """`loaded` has each stored value, and may have more. An upgrade may raise the version."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            if key == "version":
                continue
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


def test_nothing_stored_is_left_out(release):
    assert {folder.name for folder in release.parent.glob("release_*")} == set(RUNS)
    assert {folder.name for folder in Path("runs").iterdir()} == set(RUNS[release.name])
    exports = [file.parent for file in Path("runs").glob("*/*/export.json")]
    assert {folder.parent.name: folder.name for folder in exports} == EXPORTS[release.name]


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


def judged_parts(output):
    return [output, *(output.get("named_parts") or output["runs"])]


@each_run
def test_the_gate_judges_the_stored_figures(name):
    stored = read_json(f"runs/{name}/report.json")
    outputs = [*stored["outputs"], *stored["fused_outputs"]]
    worst = min(part["sqnr_db"] for output in outputs for part in judged_parts(output))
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


@since_0_2
@pytest.mark.parametrize(
    ("name", "model", "tensor"),
    [
        ("split", "mobile.onnx", "hidden"),
        ("gates", "mobile.onnx", "hidden"),
        ("rotated", "transformer.onnx", "stream"),
    ],
)
def test_a_rewritten_run_is_compared_under_the_original_names(name, model, tensor):
    """The stored rewrites say how to join, rescale or rotate the tensor back."""
    found = quantkit.compare(model, f"runs/{name}")
    assert {gap.name: gap.sqnr_db for gap in found.tensors}[tensor] > 25


@since_0_2
def test_a_run_keeps_its_decode():
    run = quantkit.load("runs/decode")
    assert run.decode_path.samefile("runs/decode/decode.onnx")
    [output] = quantkit.compare("boxes.onnx", run).outputs
    assert output.sqnr_db == pytest.approx(run.report.outputs[0].sqnr_db, abs=1)
    run.decode_path.write_bytes(Path("boxes.onnx").read_bytes())
    with pytest.raises(quantkit.QuantkitError, match=r"decode\.onnx"):
        quantkit.gate("runs/decode", min_sqnr=0)


def test_two_runs_are_set_side_by_side():
    found = quantkit.diff("runs/rk3588", "runs/mixed")
    stored = [read_json(f"runs/{name}/report.json")["outputs"][0] for name in ("rk3588", "mixed")]
    [row] = found.table("outputs")
    assert row["change_db"] == pytest.approx(stored[1]["sqnr_db"] - stored[0]["sqnr_db"])
    assert {"target", "mixed-precision"} <= {row["name"] for row in found.table("settings")}
    assert found.table("precision")


def test_a_stored_and_a_new_run_are_known_to_share_their_samples(release):
    """Only release 0.1 lacks the resamples that a paired interval needs."""
    found = quantkit.diff("runs/default", calibrate_again("default"))
    assert not found.table("settings")
    assert (found.table("metrics")[0]["change_low"] is None) is (release.name == "release_0_1")


@each_run
def test_what_if_starts_from_the_stored_model(name):
    run = quantkit.load(f"runs/{name}")
    quantized = [layer.name for layer in run.report.layers if not layer.float_reason]
    found = run.what_if(keep_float=quantized[-1])
    assert found.changed
    stored = {output.name: output.sqnr_db for output in run.report.outputs}
    before = {output.name: output.sqnr_db for output in found.before.outputs}
    after = {output.name: output.sqnr_db for output in found.after.outputs}
    assert before == pytest.approx(stored, abs=1)
    assert after != before
    assert found.before.share_in_8_bits == pytest.approx(run.report.share_in_8_bits)


@since_0_2
@pytest.mark.parametrize("name", ["split", "unrolled"])
def test_what_if_takes_the_name_of_a_rewritten_layer(name):
    run = quantkit.load(f"runs/{name}")
    layer = max(run.report.layers, key=lambda layer: layer.parts)
    found = run.what_if(keep_float=layer.name, samples=2)
    assert found.changed
    assert found.after.share_in_8_bits < found.before.share_in_8_bits


def assert_same_file(new, old):
    if old.suffix == ".onnx":
        assert graph(new) == graph(old), old
    elif old.suffix == ".json":
        assert_holds(read_json(new), read_json(old), old.name)
    else:
        assert new.read_bytes() == old.read_bytes(), old


@each_export
def test_a_run_exports_the_same_model(release, name):
    """rk3588 was given no mean, so its build.json holds the one that was assumed."""
    format = EXPORTS[release.name][name]
    old = Path("runs", name, format)
    assert export(f"runs/{name}", format, out="new", allow_unfit=name == "rk3588")
    stored, written = read_json(old / "export.json"), read_json("new/export.json")
    assert written["model_sha256"] == stored["model_sha256"]
    assert set(written["files"]) >= set(stored["files"])
    for file in stored["files"]:
        is_model = file.startswith(("model.", "decode.", "build.json", "provider_options"))
        if is_model and file != "model.tflite":
            assert_same_file(Path("new", file), old / file)


@since_0_2
def test_a_run_exports_a_tflite_file_with_the_same_answer():
    """Its operators may differ from those that the release chose."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    assert export("runs/tflite", "tflite", out="new")
    interpreter = litert.Interpreter("new/model.tflite")
    interpreter.allocate_tensors()
    [port], [output] = interpreter.get_input_details(), interpreter.get_output_details()
    golden = Path("runs/tflite/tflite/golden")
    pixels = np.fromfile(golden / "input_0.bin", np.int8).reshape(port["shape"])
    interpreter.set_tensor(port["index"], pixels)
    interpreter.invoke()
    expected = np.fromfile(golden / "output_0.bin", np.int8).tolist()
    assert interpreter.get_tensor(output["index"])[0].tolist() == pytest.approx(expected, abs=2)


@for_each({"release_0_2": EXPORTS_OF_0_2})
def test_a_run_gives_the_firmware_the_same_contract(name):
    format = EXPORTS_OF_0_2[name]
    export(f"runs/{name}", format, out="new", allow_unfit=name == "rk3588")
    stored = read_json(f"runs/{name}/{format}/deploy.json")
    for key in ("golden_sample", "golden_runtime", "estimates", "estimated_by"):
        del stored[key]  # These depend on the tools at hand.
    if stored["target"] == "rv1106":  # The release described buffers that this runtime lacks.
        stored["inputs"][0] |= {"shape": [1, 8, 16, 3], "size_bytes": 384}
        stored["outputs"][0] |= {"shape": [1, 4, 4, 7], "layout": "nhwc"}
        stored["outputs"][0]["permutation"] = [0, 2, 3, 1]
    assert_holds(read_json("new/deploy.json"), stored, "deploy.json")


@for_each({"release_0_2": EXPORTS_OF_0_2})
def test_a_board_is_judged_by_the_stored_golden_files(name):
    folder = Path("runs", name, EXPORTS_OF_0_2[name])
    [port] = read_json(folder / "deploy.json")["outputs"]
    right = np.fromfile(folder / port["golden_file"], port["type"])
    Path("dumps").mkdir()
    right.tofile("dumps/output_0.bin")
    assert quantkit.compare(f"runs/{name}", "dumps")
    right[::-1].tofile("dumps/output_0.bin")
    assert not quantkit.compare(f"runs/{name}", "dumps")


@each_export
def test_an_export_is_replaced(release, name):
    format = EXPORTS[release.name][name]
    stored = Path("runs", name, format)
    file = stored / read_json(stored / "export.json")["files"][0]
    file.write_bytes(b"")
    assert export(f"runs/{name}", format, allow_unfit=name == "rk3588")
    assert file.read_bytes()


@each_run
def test_a_run_is_replaced(name):
    options = {"effort": "fast", "no_report": True, "mean": 0, "std": 255}
    run = quantkit.calibrate("classifier.onnx", "dataset.txt", out=f"runs/{name}", **options)
    assert run.recipe.no_report
    left = {path.name for path in run.folder.iterdir()}
    assert not left & {"report.json", "report.html", "decode.onnx", "model.float.param"}
    assert not left & set(EXPORTS_OF_0_2.values())


@pytest.mark.parametrize("observer", ["minmax", "percentile", "auto"])
def test_shards_merge(observer, caplog, release):
    options = {"mean": 0, "std": 255, "holdout": 4, "effort": "fast", "no_report": True}
    options |= {"model": "classifier.onnx", "dataset": "dataset.txt", "observer": observer}
    whole = quantkit.calibrate(**options).encodings.tensors
    if release.name == "release_0_1":
        # Now only the shards know the samples. The first one is how they recognize their list.
        make_grey(Path("dataset.txt").read_text().split()[1:])
    merged = quantkit.calibrate(statistics=SHARDS, **options).encodings.tensors
    assert not [text for text in caplog.messages if "statistics" in text or "lacks" in text]
    assert_same_encodings(merged, whole)


@since_0_2
def test_shards_replace_the_statistics_of_another_list():
    options = {"mean": 0, "std": 255, "effort": "fast", "no_report": True}
    whole = quantkit.calibrate("classifier.onnx", "dataset.txt", holdout=4, out="whole", **options)
    make_grey(Path("eval.txt").read_text().split())
    merged = quantkit.calibrate("classifier.onnx", "eval.txt", statistics=SHARDS, **options)
    assert_same_encodings(merged.encodings.tensors, whole.encodings.tensors)


@since_0_2
def test_shards_know_their_samples():
    make_grey(["images/03.png"])
    options = {"mean": 0, "std": 255, "holdout": 4, "statistics": SHARDS}
    with pytest.raises(quantkit.QuantkitError, match=r"03\.png has changed"):
        quantkit.calibrate("classifier.onnx", "dataset.txt", **options)


def make_grey(files):
    for file in files:
        Image.new("RGB", (8, 8), "gray").save(file)


def assert_same_encodings(merged, whole):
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
