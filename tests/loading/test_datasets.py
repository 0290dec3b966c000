"""Runs on datasets that are split already, and on a part of a large dataset."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from nets import Net, plain_net, write_images
from PIL import Image

import quantkit
from quantkit.data.datasets import Datasets
from quantkit.engine.workers.launcher import launching
from quantkit.loading.inputs import describe_inputs
from quantkit.loading.model import load_with_samples
from quantkit.loading.samples import read_samples
from quantkit.loading.task import load_judging
from quantkit.report.views import phrases
from quantkit.targets.target import load_target

FAST = {"effort": "fast", "mean": 0, "std": 255}


def split(dataset, evaluation=None, **options):
    network, recipe = plain_net().network(), quantkit.Recipe(**options)
    datasets = (Path(dataset), evaluation and Path(evaluation))
    return read_samples(
        network, describe_inputs(network, recipe), Datasets(*datasets), recipe, Path()
    )


def names(samples):
    return [sample.short_name for sample in samples.items]


def test_the_held_out_samples_do_not_depend_on_max_samples():
    write_images(count=100)
    whole, few, fewer = (split("img", max_samples=n) for n in (None, 20, 5))
    assert [len(each.calibration) for each in (whole, few, fewer)] == [88, 20, 5]
    assert (whole.calibration_available, few.calibration_available) == (None, 88)
    assert names(whole.report) == names(few.report) == names(fewer.report)
    assert set(names(fewer.calibration)) < set(names(few.calibration)) < {*names(whole.calibration)}
    seeded = sorted(np.random.RandomState(0).permutation(100)[12:17])
    assert [sample.position for sample in fewer.calibration.items] == seeded


def test_only_the_samples_that_are_taken_are_screened():
    files = write_images(count=20)
    taken = names(split("img", "img", max_eval_samples=4).report)
    for file in (file for file in files if Path(file).name not in taken[1:]):
        Path(file).write_text("damaged")
    result = split(f"img/{taken[1]}", "img", max_eval_samples=4, skip_bad_samples=True)
    assert (names(result.report), result.report_skipped) == (taken[1:], 1)


def test_the_user_may_choose_other_samples_than_val():
    write_images("train", 6), write_images("val", 3), write_images("other", 2)
    Path("d.yaml").write_text("train: train\nval: val")
    splits = [split("d.yaml", "other"), split("other", "d.yaml"), split("d.yaml", holdout=1)]
    assert [(len(s.calibration), len(s.report), s.source) for s in splits] == [
        (6, 2, "eval-dataset"),
        (2, 3, "eval-dataset"),
        (5, 1, "held-out"),
    ]


def detector():
    """A decoded YOLOv8 head that sees class 1 in the middle of any image."""
    net, rows = Net((1, 3, 32, 32)), np.zeros((1, 6, 21))
    rows[0, :4], rows[0, 5, 0] = 16, 0.9
    nothing = net.op("Mul", net.op("ReduceMean", net.conv(net.x, 3, 4), keepdims=0), 1e-9)
    net.op("Add", nothing, rows, out="y")
    return net.save()


def test_a_data_yaml_needs_nothing_else(monkeypatch):
    monkeypatch.setattr("quantkit.loading.samples.TRAIN_SAMPLES", 4)
    monkeypatch.setattr("quantkit.loading.samples.VAL_SAMPLES", 3)
    write_images("set/images/train", 6, (32, 32))
    Path("set/labels/val").mkdir(parents=True)
    for name in write_images("set/images/val", 5, (16, 16)):
        Path("set/labels/val", Path(name).stem + ".txt").write_text("1 0.5 0.5 0.5 0.5")
    Path("set/data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat, dog]")
    run = quantkit.calibrate(detector(), "set/data.yaml", task="yolov8", **FAST)
    task, counts = run.report.task, run.report.samples
    assert (task.against, task.metrics[0].float_value) == ("labels", pytest.approx(100))
    assert [row["name"] for row in run.report.table("classes")] == ["dog"]
    assert phrases.samples(counts) == "4 of 6 for calibration, 3 of the 5 of val for this report"
    assert run.what_if(keep_float="y").before.task.metrics == task.metrics
    assert quantkit.compare(run, max_samples=2).samples == 2
    assert run.what_if(keep_float="y", dataset="set/images/val").before.task.against == "labels"
    shutil.rmtree("set")
    assert quantkit.gate(run, min_sqnr=1)


def test_label_files_may_be_numbered_as_the_dataset_or_as_the_model():
    write_images("images", 2, (32, 32))
    Path("labels").mkdir()
    for index in range(2):
        Path(f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5")
    Path("d.yaml").write_text("train: images\nnames: [dog, cat]")
    Path("names.txt").write_text("cat\ndog")
    options = {"task": "yolov8", "names": "names.txt", "labels": "labels", **FAST}
    with pytest.raises(quantkit.QuantkitError, match="unclear whether its class numbers"):
        quantkit.calibrate(detector(), "d.yaml", **options)
    Path("labels/classes.txt").write_text("dog\ncat")
    task = quantkit.calibrate(detector(), "d.yaml", **options).report.task
    assert task.metrics[0].float_value == pytest.approx(100)


def loaded(recipe):
    with launching(None, Path()) as launcher:
        datasets, alone = Datasets(recipe.dataset), recipe.model_copy(update={"threads": 1})
        return load_with_samples(alone, load_target("uint8"), datasets, launcher)


def test_kpt_shape_tells_how_a_model_without_metadata_packs_its_keypoints():
    """Six channels may be two keypoints with scores, or three without."""
    net, rows = Net((1, 3, 32, 32)), np.zeros((1, 2, 12))
    rows[0, 0] = [0, 0, 16, 16, 0.9, 0, 4, 4, 1, 8, 12, 1]
    net.op("Add", net.op("Mul", net.op("ReduceMean", net.x, keepdims=0), 0.0), rows)
    write_images(count=1)
    Path("d.yaml").write_text("train: img\nnc: 1\nkpt_shape: [3, 2]")
    recipe = quantkit.Recipe(model=net.save(), dataset="d.yaml", task="yolov8-pose", **FAST)
    recipe, model, samples = loaded(recipe)
    task = load_judging(recipe, model, samples).task
    [objects] = task.as_truth(task.predict(model.reference.expected[0]))
    assert objects.keypoints[0, :, :2].tolist() == [[4, 4], [1, 8], [12, 1]]


def test_unused_labels_get_a_warning(caplog):
    write_images(count=1)
    Path("d.yaml").write_text("train: img")
    recipe = quantkit.Recipe(model=plain_net().save(), dataset="d.yaml", **FAST)
    recipe, model, samples = loaded(recipe)
    assert load_judging(recipe, model, samples).task is None
    assert "the labels of d.yaml are not used. Give --task" in caplog.text


def test_class_folders_are_labels_if_they_fit_the_model(caplog):
    net = Net()
    colours = net.op("Flatten", net.op("GlobalAveragePool", net.x))
    net.op("Gemm", colours, np.eye(3)[:, ::-1], out="y")
    for folder, level in (("train", 255), ("val", 200)):
        for index, colour in enumerate(("red", "green", "blue")):
            Path("set", folder, colour).mkdir(parents=True)
            pixel = tuple(level * (index == channel) for channel in range(3))
            Image.new("RGB", (12, 12), pixel).save(f"set/{folder}/{colour}/0.png")

    def task(dataset, **options):
        return quantkit.calibrate(net.save(), dataset, **FAST, **options).report.task

    found = task("set")
    assert (found.against, found.metrics[0].float_value) == ("labels", 100)
    Path("d.yaml").write_text("path: set\ntrain: train\nval: val")
    assert task("d.yaml") == found == task("set/train", eval_dataset="set/val")
    assert task("set", no_labels=True).against != "labels"
    shutil.rmtree("set/train/red"), shutil.rmtree("set/val")
    assert task("set/train", task="classification").against != "labels"
    assert "compares with float" in caplog.text
    with pytest.raises(quantkit.QuantkitError, match=r"--max-drop cannot.*--no-labels"):
        task("set/train", task="classification", max_drop=1)
