import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from nets import Net, plain_net
from programs import MODELS, answer, write_program
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.cli import app
from quantkit.data.sample import Sample
from quantkit.graph.session import Session
from quantkit.pipelines.cases import Case
from quantkit.pipelines.program import Program
from quantkit.pipelines.recording import record

OPTIONS = {"pipeline": "app.py:answer", "eval_dataset": "test", "labels": "test.labels"}


def calibrate(model=MODELS, **options):
    return quantkit.calibrate(model, "samples", **OPTIONS | {"effort": "fast"} | options)


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_program()
        calibrate(target="tflite", effort="balanced", no_cache=True)
    return folder


@pytest.fixture
def run(finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    return quantkit.load("quantkit-out")


def test_both_ends_of_a_handover_have_one_encoding(run):
    found = [(x.source, x.destination, x.calls, x.encoding) for x in run.report.pipeline.handovers]
    assert found == [
        ("encoder/code", "decoder/memory", 96, "shared"),
        ("decoder/next", "decoder/state", 72, "shared"),
    ]
    encoder, decoder = (run.models[name].encodings.tensors for name in MODELS)
    assert (encoder["code"], decoder["next"]) == (decoder["memory"], decoder["state"])
    assert run.encodings.tensors["encoder/code"] == encoder["code"]


def test_the_figures_are_those_of_the_program_on_the_written_files(run):
    def errors(quantized):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        files = MODELS | {name: run.models[name].model_path for name in quantized}
        sessions = {name: onnxruntime.InferenceSession(x, options) for name, x in files.items()}
        rows = [line.split("\t") for line in Path("test.labels").read_text().splitlines()]
        return sum(answer(sessions, f"test/{file}") != text for file, text in rows)

    assert run.report.pipeline.changed_count == errors(MODELS) > 0
    for model in run.report.pipeline.models:
        own = run.models[model.name].report
        assert own.task.metrics[0].quantized_value == model.alone.quantized_value
        assert sum(score.quantized_value > 0 for score in own.sample_scores) == errors([model.name])
    task = run.report.task
    assert (task.name, task.units, task.metrics[0].float_value) == ("wer", 160, 0)


def test_gate_export_and_diff_take_the_top_folder(run):
    drop = run.report.task.metrics[0].drop
    assert quantkit.gate(run, max_drop=drop + 1, max_cpu_operators=9)
    assert not quantkit.gate(run, min_sqnr={"decoder/scores": 99})
    assert quantkit.gate(run, baseline=run)
    result = cli("export", "quantkit-out", "--format", "tflite")
    assert result.exit_code == 0
    assert all(Path("quantkit-out", name, "tflite/model.tflite").exists() for name in MODELS)
    again = cli("calibrate", "--recipe", "quantkit-out/recipe.toml", "--out", "again")
    assert "'encoder/code' to 'decoder/memory'" in again.output
    assert "same quantized model" in quantkit.diff(run, "again").summary
    calibrate(out="again", target="int8-symmetric")
    assert "WER changes by" in cli("diff", "quantkit-out", "again").output
    for command in (quantkit.compare, quantkit.inspect):
        with pytest.raises(QuantkitError, match="Give one of its models"):
            command(run.folder)


def test_no_model_of_a_pipeline_is_replaced_or_lost_unnoticed(run):
    Path("quantkit-out/decoder/notes.txt").write_text("mine")
    with pytest.raises(QuantkitError, match=r"decoder/notes\.txt"):
        calibrate()
    plain_net().calibrate(out="quantkit-out/encoder")
    with pytest.raises(QuantkitError, match="was changed after the run"):
        quantkit.gate("quantkit-out", max_drop=50)


def test_a_copy_of_an_export_is_saved_beside_the_whole_run(run):
    quantkit.export(run.models["encoder"], "tflite")
    record = Path("quantkit-out/encoder/tflite/export.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"digests": {}}))
    quantkit.export(run.models["encoder"], "tflite")
    assert Path("quantkit-out-encoder-tflite.old/model.tflite").exists()


def test_the_limits_of_one_model_count_in_calibrate_and_in_the_gate(run):
    Path("quantkit.toml").write_text("[models.encoder]\nmin-sqnr = 99")
    assert not quantkit.gate(run, max_drop=50)
    Path("loud.py").write_text("import app\ndef f(*both): print('busy'); return app.answer(*both)")
    models = [f"--model={name}={file}" for name, file in MODELS.items()]
    options = [
        "--pipeline=loud.py:f",
        "--dataset=test",
        "--max-samples=4",
        "--effort=fast",
        "--json",
    ]
    result = cli("calibrate", *models, *options)
    [check] = json.loads(result.stdout)["checks"]
    assert (result.exit_code, check["name"]) == (1, "encoder: SQNR of 'code'")


def test_a_changed_float_model_is_noticed(run):
    plain_net().save(path="decoder.onnx")
    with pytest.raises(QuantkitError, match=r"decoder\.onnx has changed"):
        quantkit.gate(run, max_drop=50)


def test_the_model_that_ruins_the_answers_is_named_and_promoted():
    write_program(offset=3000)
    run = calibrate()
    encoder, decoder = (model.alone.drop for model in run.report.pipeline.models)
    assert (encoder < 10, decoder > 40, run.report.decision) == (True, True, "do not ship")
    assert "decoder costs the most" in repr(run)
    assert cli("gate", "quantkit-out", "--max-drop", 5).exit_code == 1
    assert "decoder" in run.report.pipeline.changed[0].changed_by
    assert "<mark>" in Path("quantkit-out/report.html").read_text()

    run = calibrate(mixed_precision="float", max_drop=15)
    assert quantkit.gate(run)
    assert run.models["decoder"].recipe.promoted
    assert not run.models["encoder"].recipe.promoted
    assert run.report.trade_off.met
    assert run.report.plot_trade_off().axes


def test_a_low_sqnr_does_not_count_where_the_answers_hold():
    net = Net((1, 2))
    net.op("Gemm", net.x, np.array([[1.0, 0], [0, 1e-4]]), out="y")
    net.op("Split", "y", out=["used", "ignored"], axis=1)
    net.op("Gemm", "ignored", np.full((1, 2), 1e4), out="noise")

    def sign(models, sample):
        return int(models["m"].run(["used"], {"x": sample})[0].item() > 0)

    rng = np.random.default_rng(0)
    data = np.float32(rng.choice([-1, 1], (350, 1, 2)) * rng.uniform(0.5, 1, (350, 1, 2)))
    options = {"eval_dataset": data[30:], "labels": data[30:, 0, 0] > 0, "effort": "fast"}
    run = quantkit.calibrate({"m": net.model("used", "noise")}, data[:30], pipeline=sign, **options)
    assert min(output.sqnr_db for output in run.report.outputs) < 3
    assert (run.report.decision, run.models["m"].report.decision) == ("ship", "ship")


def test_python_gives_models_samples_labels_and_a_metric():
    write_program()

    def program(models, sample):
        [name] = [each.name for each in models["encoder"].get_inputs()]
        return models["encoder"].run(["code"], {name: sample["values"]})[0].ravel()

    def agreement(answers, labels):
        return np.mean([np.sign(a[0]) == b["sign"] for a, b in zip(answers, labels, strict=True)])

    samples = [{"values": np.load(file)} for file in sorted(Path("test").iterdir())]
    session = {"encoder": onnxruntime.InferenceSession("encoder.onnx")}
    labels = [{"sign": np.sign(program(session, each)[0])} for each in samples]
    labels[0] = {"sign": 0}
    given = {"encoder": onnx.load("encoder.onnx")}, samples
    options = {"pipeline": program, "effort": "fast", "holdout": 0, "labels": labels}
    run = quantkit.calibrate(*given, metric=agreement, **options)
    assert "0.975 to" in repr(run)
    assert "0.9750" in repr(quantkit.diff(run, run))
    assert run.report.decision == "not measured"
    with pytest.raises(QuantkitError, match="neither texts nor whole numbers"):
        quantkit.calibrate(*given, **options)


def test_a_table_gives_one_model_its_options():
    write_program()
    Path("quantkit.toml").write_text(
        'pipeline = "app.py:answer"\ndataset = "samples"\neffort = "fast"\nno-report = true\n'
        '[models.encoder]\nmodel = "encoder.onnx"\nkeep-float = ["*"]\n'
        '[models.decoder]\nmodel = "gone.onnx"\nmax-samples = 30\n'
    )
    assert cli("calibrate", "--model", "decoder=decoder.onnx").exit_code == 0
    run = quantkit.load("quantkit-out")
    assert not run.models["encoder"].encodings.tensors
    assert (
        len(json.loads(Path("quantkit-out/decoder/samples.json").read_text())["calibration"]) == 30
    )


def test_calls_are_kept_from_all_samples_and_steps(tmp_path):
    net = Net((1, "n"))
    net.op("Relu", net.x)

    def program(models, sample):
        for step in range(50 if sample else 500):
            models["m"].run(None, {"x": np.full((1, 1 + step), sample, np.float32)})
        return 0

    cases = [Case(Sample(str(i), "a/b", ()), i) for i in range(10)]
    running = Program.of(program, {"m": Session(net.network())})
    first, second = (record(running, cases, {"m": 40}, tmp_path / name) for name in "ab")
    kept = [np.load(file)["x"] for file in first.files["m"]]
    assert np.bincount([int(x[0, 0]) for x in kept]).tolist() == [4] * 10
    assert len({x.size // 10 for x in kept[4:]}) >= 5
    assert any(x.size == 1 for x in kept)
    assert [file.name for file in first.files["m"]] == [file.name for file in second.files["m"]]
    assert (first.calls, first.handovers) == ({"m": [500] + [50] * 9}, {})


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("return 1 / 0", {}, r"000\.npy: the program failed, at .*bad\.py:2, in f: ZeroDivision"),
        ("return 'a'", {}, "never called the model 'encoder'"),
        ("pass", {}, "returned None"),
        ("yield 'a'", {}, "returned a generator"),
        ("raise SystemExit(0)", {}, r"bad\.py:2, in f: SystemExit"),
        ("return models['encoder'].run(None, {'x': 0, 'gain': 1})", {}, "has no input 'gain'"),
        ("return models['encodr']", {}, r"bad\.py:2.* Did you mean 'encoder'"),
        ("return models['encoder'].run(None, {})", {}, "model 'encoder': has no value for .* 'x'"),
        ("return [app.answer(models, sample)]", {"task": "wer"}, "is a list, but --task wer"),
        ("return app.answer(models, sample)", {"metric": "bad.py:f"}, "--metric raised"),
        ("return app.answer(models, sample) + str(app.np.random.rand())", {}, "two different"),
        ("return app.answer(models, sample)", {"min_sqnr": {"scores": 9}}, "'decoder/scores'"),
        ("", {"task": "yolov8"}, "cannot score a program"),
        ("", {"mean": 0, "std": 1}, "--mean does nothing in a pipeline"),
        ("", {"keep_float": "a"}, r"under \[models.NAME\]"),
        ("", {"model": {"../a": "encoder.onnx"}}, "cannot be named"),
        ("", {"pipeline": None}, "needs --pipeline"),
    ],
)
def test_bad_input_is_refused_with_its_place(run, body, options, message):
    Path("bad.py").write_text(f"def f(models, sample):\n    {body or 'pass'}\nimport app")
    with pytest.raises(QuantkitError, match=message):
        calibrate(**{"pipeline": "bad.py:f"} | options)
    assert quantkit.load("quantkit-out").report == run.report
