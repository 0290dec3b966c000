"""What runs where, as the summary, the gate, `inspect` and `diff` show it."""

import json
import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from nets import Net, accept_edits, plain_net
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.backends.tflite import ethos_u, microcontrollers
from quantkit.cli import app
from quantkit.report.views.ci import junit, markdown

NAME = "<i>odd</i>"


def with_a_sine():
    net = Net((1, 16))
    hidden = net.op("Sin", net.op("MatMul", net.x, net.weights(16, 16)), out=NAME)
    net.op("MatMul", net.op("Tanh", hidden), net.weights(16, 4), out="y")
    return net


def calibrated(net, **options):
    return net.calibrate(eval_dataset=net.feeds(8, seed=2), **options)


def cli(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """`exported` has Vela's figures. `u85` has the same quantized model."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for out, target in {"u55": "ethos-u55", "u85": "ethos-u85", "cpu": "onnxruntime"}.items():
            calibrated(with_a_sine(), target=target, out=out, task="classification")
        shutil.copytree("u55", "exported")
        patch.setattr(microcontrollers, "_run_beside_npu", without_micro)
        quantkit.export("exported", "tflite")
    return folder


def without_micro(model, *_):
    return microcontrollers.Exported(model)


@pytest.fixture
def runs(stored):
    shutil.copytree(stored, Path(), dirs_exist_ok=True)


def sram():
    return json.loads(Path("exported/tflite/deploy.json").read_bytes())["estimates"]["sram_bytes"]


@pytest.mark.usefixtures("runs")
def test_the_summary_and_the_page_say_what_runs_where():
    assert "NPU runs 7 of 10 operators (70%)" in " ".join(repr(quantkit.load("u55")).split())
    page = BeautifulSoup(Path("u55/report.html").read_text("utf-8"), "html.parser")
    assert "the data leaves it once" in page.select_one("#placement").text
    cells = [cell.text for cell in page.select("#on-cpu td")]
    assert cells == ["1 DEQUANTIZE, 1 SIN, 1 QUANTIZE", repr(NAME), "the NPU has no float"]


@pytest.mark.usefixtures("runs")
@pytest.mark.parametrize(
    ("run", "found"),
    [
        ("u55", "3 (1 DEQUANTIZE, 1 SIN, 1 QUANTIZE)"),
        ("exported", "3 (1 DEQUANTIZE, 1 SIN, 1 QUANTIZE, as the export found)"),
        ("cpu", "4 (onnxruntime has no NPU)"),
    ],
)
def test_the_gate_counts_the_operators_on_the_cpu(run, found):
    count = int(found[0])
    assert quantkit.gate(run, max_cpu_operators=count)
    verdict = quantkit.gate(run, max_cpu_operators=count - 1)
    assert (verdict.passed, verdict.checks[0].found) == (False, found)
    assert found in junit(verdict)
    assert found in markdown(verdict)


def test_the_decode_is_not_counted():
    net = plain_net()
    net.op("Exp", "y")
    run = calibrated(net, target="rv1106", max_cpu_operators=0)
    assert run.decode_path
    assert [check.passed for check in run.report.checks] == [True]
    assert not quantkit.gate(calibrated(net, target="uint8", max_cpu_operators=0))


@pytest.mark.usefixtures("runs")
def test_a_run_without_the_count_does_not_pass():
    report = json.loads((file := Path("u55/report.json")).read_bytes())
    del report["placement"]
    file.write_text(json.dumps(report))
    accept_edits("u55")
    with pytest.raises(QuantkitError, match="does not say what runs where"):
        quantkit.gate("u55", max_cpu_operators=99)


def test_the_toolchain_corrects_a_wrong_prediction(monkeypatch):
    monkeypatch.setitem(ethos_u.U55_AND_U65, "MEAN", [])
    monkeypatch.setattr(microcontrollers, "_run_beside_npu", without_micro)
    net = plain_net()
    net.op("ReduceMean", "y", axes=[1])
    run = calibrated(net, target="ethos-u55", max_cpu_operators=0)
    assert quantkit.gate(run)
    notes = " ".join(quantkit.export(run, "tflite").notes)
    assert "left 1 operator to the CPU, but the run predicted 0. It did not foresee 1 MEAN" in notes
    assert not quantkit.gate(run)


@pytest.mark.usefixtures("runs")
def test_the_memory_is_that_of_the_export():
    assert quantkit.gate("exported", max_sram=sram())
    assert not quantkit.gate("exported", max_sram=sram() - 1)
    assert cli("gate", "u55", "--max-sram", "1MiB", "--export", "exported/tflite").exit_code == 0
    with pytest.raises(QuantkitError, match="the run has no export"):
        quantkit.gate("u55", max_sram="1GiB")
    quantkit.export("cpu", "onnxruntime")
    with pytest.raises(QuantkitError, match="the export has no figure"):
        quantkit.gate("cpu", max_sram="1GiB")


@pytest.mark.usefixtures("runs")
def test_an_export_for_another_chip_or_an_edited_one_is_no_evidence():
    with pytest.raises(QuantkitError, match="export of another run"):
        quantkit.gate("u85", max_sram="1GiB", export="exported/tflite")
    shutil.copytree("exported/tflite", "u85/tflite")
    with pytest.raises(QuantkitError, match="the run has no export"):
        quantkit.gate("u85", max_sram="1GiB")
    file = Path("exported/tflite/deploy.json")
    file.write_text(file.read_text().replace(f'"sram_bytes": {sram()}', '"sram_bytes": 1'))
    with pytest.raises(QuantkitError, match="was changed after the export"):
        quantkit.gate("exported", max_sram=1)
    result = quantkit.diff("u55", "exported")
    assert result.runs[1].memory_bytes is None
    assert "was changed after the export" in result.notes[-1]


def test_calibrate_leaves_the_memory_of_its_recipe_to_the_gate():
    Path("quantkit.toml").write_text('max-sram = "1KiB"\nmax-cpu-operators = 0\n')
    run = calibrated(plain_net())
    assert [(check.found, check.passed) for check in run.report.checks] == [("0", True)]
    with pytest.raises(QuantkitError, match="working memory cannot be judged"):
        quantkit.gate(run)


def test_inspect_has_a_row_for_each_target():
    names = ["rv1106", "rk3588", "ethos-u85", "qnn", "ncnn", "tensorrt"]
    choice = quantkit.inspect(with_a_sine().save(), target=names)
    refusing, *fits, unknown = choice.targets
    assert (len(refusing.refusals), refusing.placement, unknown.placement) == (1, None, None)
    assert [fit.placement.cpu_operators for fit in fits] == [1, 3, 0, 4]
    assert fits[0].weight_bytes == 16 * 16 + 16 * 4 + 4 * (16 + 4)  # with 32-bit biases
    lines = cli("inspect", "model.onnx", "--target", ", ".join(names)).stdout.splitlines()
    assert [line.split()[:4] for line in lines[4:7]] == [
        ["rv1106", "1", "-", "-"],
        ["rk3588", "0", "3", "1"],
        ["ethos-u85", "0", "7", "3"],
    ]


def test_the_time_is_a_multiple_of_that_in_integers():
    """These chips have no price but that of a layer, which takes four times as long in float."""
    prices = 'like = "uint8"\nvalue_cost = 0\nstart_cost = 0\n'
    Path("all.toml").write_text(prices)
    Path("half.toml").write_text(prices + 'unsupported = ["ConvTranspose"]\n')
    net = Net((1, 8, 6, 6))
    net.op("ConvTranspose", net.conv(net.x, 8, 8, 1), net.weights(8, 8, 1, 1))
    fits = quantkit.inspect(net.save(), target="all.toml,half.toml").targets
    assert [(fit.time_ratio, fit.placement.npu_time_share) for fit in fits] == [(1, 1), (2.5, 0.2)]


def test_inspect_estimates_no_time_without_sizes():
    fit, _ = quantkit.inspect(plain_net(("n", 3, "h", "w")).save(), target="uint8,qnn").targets
    assert (fit.time_ratio, fit.placement.npu_time_share) == (None, None)


@pytest.mark.usefixtures("runs")
def test_inspect_refuses_what_it_cannot_compare():
    for model, target, message in [
        ("model.onnx", "uint8,rk3589", "unknown target 'rk3589'"),
        ("model.onnx", ",", "list of targets is empty"),
    ]:
        with pytest.raises(QuantkitError, match=message):
            quantkit.inspect(model, target=target)
    Path("a,b.toml").write_text('like = "uint8"\n')
    assert quantkit.inspect("model.onnx", target="a,b.toml").target == "a,b"


@pytest.mark.usefixtures("runs")
def test_diff_has_a_row_for_each_of_many_runs():
    Path("u85").rename(odd := "<b>u85")
    names = ["cpu", "exported", odd]
    rows = quantkit.diff(*names).table("runs")
    assert [(row["target"], row["cpu_operators"], row["memory_bytes"]) for row in rows] == [
        ("onnxruntime", 4, None),
        ("ethos-u55", 3, sram()),
        ("ethos-u85", 3, None),
    ]
    [metric, *_] = quantkit.diff("cpu", "exported").metrics
    assert (rows[1]["value"], rows[1]["change_low"]) == (metric.b, metric.change_low)
    cycles = f"{rows[1]['npu_cycles']:,}"
    assert cycles in cli("diff", *names, "--html", "d.html", "--markdown", "d.md").stdout
    assert cycles in Path("d.md").read_text("utf-8")
    page = BeautifulSoup(Path("d.html").read_text("utf-8"), "html.parser")
    assert [row.td.text for row in page.table.tbody.select("tr")] == names


@pytest.mark.usefixtures("runs")
def test_diff_says_which_of_many_runs_cannot_be_compared():
    plain_net().calibrate(out="other")
    plain_net().calibrate(out="bare", no_report=True)
    result = quantkit.diff("u55", "u85", "other", "bare")
    assert [run.change is None for run in result.runs] == [True, False, True, True]
    no_report, other_samples, other_model = result.notes
    assert ("'bare'" in no_report, "'other'" in other_samples, "'other'" in other_model) == (
        True,
    ) * 3
