"""All that a release's surface.json lists is still there. Additions are welcome."""

import json
import math
import shutil
from pathlib import Path

import pytest
import surface
from nets import Net

import quantkit

RELEASES = sorted(Path(__file__).parent.glob("release_*"))
FAST = {"effort": "fast", "mean": 0, "std": 255}
# The shapes of outputs that fit each task, for an image of 16 by 16.
TASK_OUTPUTS = {
    "classification": [(1, 6)],
    "embedding": [(1, 6)],
    "nanodet": [(1, 4, 3), (1, 4, 32)],
    "segmentation": [(1, 3, 16, 16)],
    "yolov5": [(1, 16, 7)],
    "yolov8": [(1, 6, 16)],
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return surface.read_json("surface.json")


def lost(released, today, path=""):
    """What is gone or changed."""
    if not (isinstance(released, dict) and isinstance(today, dict) and released):
        return [] if today == released else [f"{path}: was {released!r}, is {today!r}"]
    return [
        loss
        for key, value in released.items()
        for loss in (
            lost(value, today[key], f"{path}/{key}") if key in today else [f"{path}/{key}"]
        )
    ]


def assert_no_new_demands(released, today):
    """An old call gives no new parameter, so each needs a default."""
    for name in today.keys() - released.keys():
        assert "default" in today[name] or today[name]["kind"].startswith("VAR"), name


def test_there_is_a_release():
    assert RELEASES


def test_names(released):
    assert set(released["names"]) <= set(quantkit.__all__)
    assert all(callable(getattr(quantkit, name)) for name in released["names"])


def test_commands(released):
    today = surface.commands()
    for name, old in released["commands"].items():
        assert not lost(old["flags"], today[name]["flags"], name)
        arguments, count = today[name]["arguments"], len(old["arguments"])
        assert len(arguments) >= count, name
        for was, now in zip(old["arguments"], arguments, strict=False):
            assert now in (was, "optional"), name
        assert "required" not in arguments[count:], name


def test_functions(released):
    today = surface.functions()
    assert not lost(released["functions"], today)
    for name, old in released["functions"].items():
        assert_no_new_demands(old, today[name])


def test_recipe_defaults(released):
    assert not lost(released["recipe_defaults"], surface.recipe_defaults())


def test_recipe_choices(released):
    for key, values in released["recipe_choices"].items():
        for value in values:
            assert getattr(quantkit.Recipe(**{key: value}), key) in (value, (value,))
    for key, values in released["tensor_choices"].items():
        for value in values:
            assert getattr(quantkit.Recipe(tensors={"x": {key: value}}).tensors["x"], key) == value


def test_tasks(released):
    for task in released["tasks"]:
        net = Net((1, 3, 16, 16))
        rows = net.op("Flatten", net.op("GlobalAveragePool", net.x))
        outputs = [
            net.op("Reshape", net.op("Gemm", rows, net.weights(3, math.prod(shape))), shape)
            for shape in TASK_OUTPUTS[task]
        ]
        run = quantkit.calibrate(net.save(*outputs), "eval.txt", task=task, **FAST)
        assert run.report.task.name == task


def test_built_in_targets(released):
    today = json.loads(surface.printed("targets", "--json"))
    assert not lost(released["targets"], {target["name"]: target["export"] for target in today})
    for name in released["targets"]:
        assert quantkit.inspect("classifier.onnx", target=name).target == name


def test_the_paddle_lite_format(released):
    """The other formats are really exported. This one gets as far as to look for its toolchain."""
    options = {"target": "paddle-lite", "no_report": True}
    run = quantkit.calibrate("classifier.onnx", "eval.txt", **options, **FAST)
    with pytest.raises(quantkit.QuantkitError, match="no-such-python"):
        quantkit.export(run, released["targets"]["paddle-lite"], python="no-such-python")


def test_target_keys(released):
    lines = Path("every-key.toml").read_text().splitlines()
    assert {line.split()[0] for line in lines} == set(released["target_keys"])
    assert quantkit.inspect("classifier.onnx", target="every-key.toml").target == "every-key"


def test_target_choices(released):
    for key, values in released["target_choices"].items():
        for value in values:
            written = json.dumps([value] if key == "promotions" else value)
            Path("one.toml").write_text(f"{key} = {written}\n")
            assert quantkit.inspect("classifier.onnx", target="one.toml").target == "one"


def test_json_keys(released):
    today = surface.json_keys()
    for name, paths in released["json_keys"].items():
        assert not set(paths) - set(today[name]), name


def test_attributes(released):
    today = surface.attributes()
    for path, old in released["attributes"].items():
        assert path in today
        assert (old == "value") == (today[path] == "value"), path
        if old != "value":
            assert not (old and lost(old, today[path], path))
            assert_no_new_demands(old, today[path])
