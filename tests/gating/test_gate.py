import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from nets import ROOT, Net, command, plain_net, write_images

import quantkit
from quantkit import QuantkitError

NAME = "<script>a|b</script>"


def two_outputs(**options):
    """The output NAME gets about 23 dB, and `y` about 40."""
    net = plain_net()
    net.conv(net.x, 3, 2, out=NAME)
    options = {"tensors": {NAME: {"range": [-26, 26]}}, "holdout": 3} | options
    return net.calibrate("y", NAME, **options)


@pytest.mark.parametrize(
    ("limits", "passed"),
    [
        ({"min_sqnr": 15}, True),
        ({"min_sqnr": 30}, False),
        ({"min_sqnr": {"y": 30}}, True),
        ({"min_sqnr": ["30", f"{NAME}=15"]}, True),
        ({"min_cosine": 0.99}, True),
        ({"min_cosine": 0.9999}, False),
        ({"max_size": "1MiB"}, True),
        ({"max_size": 500}, False),
        ({"max_float_layers": 0}, True),
    ],
)
def test_limits(limits, passed):
    assert bool(quantkit.gate(two_outputs(), **limits)) is passed


def test_layers_in_float_and_the_task_metric():
    run = two_outputs(
        keep_float="first_node", task="embedding", tensors={"y": {"range": [-99, 99]}}
    )
    drop = run.report.task.metrics[0].drop
    assert not quantkit.gate(run, max_float_layers=0)
    assert not quantkit.gate(run, max_drop=drop - 0.01)
    assert "95% interval" in quantkit.gate(run, max_drop=drop + 0.01).checks[0].found


def test_the_worst_channel_slice_counts():
    net = Net()
    parts = net.conv(net.x, 3, 4, gains=300), net.op("Sigmoid", net.conv(net.x, 3, 3))
    run = net.calibrate("y", net.conv(net.op("Concat", *parts, axis=1, out="y"), 7, 2), holdout=2)
    assert run.report.outputs[0].sqnr_db > 30
    assert "channels 4-6" in quantkit.gate(run, min_sqnr=20).checks[0].name
    assert not quantkit.gate(run, min_sqnr=20)
    assert not quantkit.gate(run, min_cosine=0.9)


def test_limits_come_from_the_runs_recipe_then_the_folders_then_the_flags():
    run = two_outputs(min_sqnr=["30", "y=10"])
    assert not quantkit.gate(run)
    Path("quantkit.toml").write_text("min-sqnr = 15")
    assert quantkit.gate(run)
    assert not quantkit.gate(run, min_sqnr={"y": 60})


def test_a_baseline():
    good, bad = two_outputs(out="good", tensors={}), two_outputs(out="bad")
    assert quantkit.gate(good, baseline=bad)
    assert quantkit.gate(good, baseline=good)
    assert not quantkit.gate(bad, baseline=good)
    with pytest.raises(QuantkitError, match="other samples"):
        quantkit.gate(two_outputs(holdout=2), baseline=good)


def test_nan_fails():
    file = two_outputs(task="embedding").folder / "report.json"
    report = json.loads(file.read_text())
    report["outputs"][0] |= {"sqnr_db": float("nan"), "cosine": None}
    report["task"]["metrics"][0]["drop"] = None
    file.write_text(json.dumps(report))
    for limits in ({"min_sqnr": -500}, {"min_cosine": -2}, {"max_drop": 500}):
        assert not quantkit.gate("quantkit-out", **limits)


@pytest.mark.parametrize(
    ("options", "limits", "message"),
    [
        ({}, {}, "no limit"),
        ({}, {"max_drop": 1}, "no task metric"),
        ({}, {"min_sqnr": {"z": 1}}, "'z', which is not an output"),
        ({}, {"min_sqnr": "nan"}, "finite"),
        ({}, {"min_snr": 1}, "unknown limit"),
        ({"no_report": True}, {"min_sqnr": 1}, "no report"),
        ({"holdout": 0}, {"min_sqnr": 1}, "calibration samples"),
    ],
)
def test_the_gate_never_passes_when_something_is_missing(options, limits, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.gate(two_outputs(**options), **limits)


def test_calibration_samples_can_be_allowed():
    assert quantkit.gate(two_outputs(holdout=0), min_sqnr=1, allow_calibration_samples=True)


def test_exit_statuses_and_the_files_for_ci():
    def gate(min_sqnr):
        done = command(
            "gate", "quantkit-out", "--min-sqnr", min_sqnr, "--junit", "a.xml", "--markdown", "a.md"
        )
        cases = ElementTree.parse("a.xml").findall(".//testcase")
        return done.returncode, [
            case.get("name") for case in cases if case.find("failure") is not None
        ]

    two_outputs()
    assert gate(30) == (1, [f"SQNR of {NAME!r}"])
    rows = [line for line in Path("a.md").read_text().splitlines() if line.startswith("|")]
    assert [row.count("|") for row in rows] == [5] * 4
    assert "<" not in "".join(rows)
    assert gate(10) == (0, [])
    shutil.copy(two_outputs(out="other", tensors={}).model_path, "quantkit-out")
    assert gate(10) == (2, ["the run"])


def test_calibrate_exits_1_on_a_missed_limit_and_still_writes_the_run():
    write_images()
    done = command(
        "calibrate", "--model", plain_net().save(), "--dataset", "img", "--min-sqnr", "90"
    )
    assert (done.returncode, "FAIL" in done.stdout) == (1, True)
    assert quantkit.load("quantkit-out").recipe.min_sqnr == {"": 90}


def test_the_ci_snippet_of_the_docs_works():
    for name in ("calibration", "datasets.txt"):
        Path(name).symlink_to(ROOT / name)
    Path("quantkit.toml").write_text(
        'model = "calibration/shapes.onnx"\nresize = "letterbox"\neffort = "fast"'
    )
    snippet = re.search(r"```sh\n(.*?)```", (ROOT / "docs/gate.md").read_text(), re.DOTALL)[1]
    assert [command(*line.split()[1:]).returncode for line in snippet.splitlines()] == [0, 0]
    assert "passed" in Path("gate.md").read_text()
