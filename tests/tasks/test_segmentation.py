from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from samples_on_disk import array_samples, image_samples, model_input, score, values

import quantkit
from quantkit import QuantkitError
from quantkit.tasks.choose import guessed_task
from quantkit.tasks.segmentation import Segmentation
from quantkit.tasks.task import Example

IDS = np.int64([[[0, 0], [1, 1]]])


def scores(ids):
    return np.stack([ids == 0, ids == 1], axis=1).astype("f")


@pytest.mark.parametrize(
    ("form", "counts"), [(scores, {}), (np.float32, {"y": 2}), (lambda x: x[:, None], {"y": 2})]
)
def test_every_item_of_a_batch_counts(form, counts):
    right, worse = (form(np.concatenate([IDS, second])) for second in (IDS, 1 - IDS))
    feed = {"x": np.arange(2.0)}
    task = Segmentation(Example({"y": right}, inputs=feed, class_counts=counts))
    samples = array_samples([feed])
    assert values(score(task, samples, [right], [worse])) == {"mIoU": pytest.approx(100 / 3)}
    with pytest.raises(QuantkitError, match="batch of 2 different items, but has one label"):
        score(task, samples, [right], [worse], labels=".")


@pytest.mark.parametrize(
    ("masks", "answers"),
    [
        ([[[0, 0], [255, 255]], [[0, 0], [1, 1]]], [0 * IDS, IDS]),  # 255 is ignored
        ([[[0, 0], [255, 255]], [[0, 0], [0, 0]]], [IDS, 0 * IDS]),  # 255 is class 1
    ],
)
def test_the_whole_dataset_decides_what_255_means(masks, answers):
    samples = image_samples(masks, model_input((1, 3, 2, 2)))
    task, outputs = Segmentation(Example({"y": scores(IDS)})), list(map(scores, answers))
    result = score(task, samples, outputs, outputs, labels="img")
    assert values(result) == {"mIoU": 100}
    assert {each.index: each.count for each in result.classes}[1] == 2


def test_a_mask_of_another_sample_shows_what_255_means():
    samples = image_samples([[[0, 0], [255, 255]], [[0, 0], [1, 1]]], model_input((1, 3, 2, 2)))
    task, outputs = Segmentation(Example({"y": scores(IDS)})), [scores(0 * IDS)]
    assert values(score(task, samples[:1], outputs, outputs, labels="img")) == {"mIoU": 100}


def test_ids_are_scored_as_the_classes_that_they_name():
    facts = {"layout": "nchw", "class_counts": {"y": 9}}
    assert guessed_task(Example({"y": IDS}, has_labels=True, **facts)).name == "segmentation"
    task = guessed_task(Example({"y": np.int64([3])}, **facts))
    samples = array_samples([{"x": np.ones(1)}] * 4)
    assert values(score(task, samples, [[3], [8], [0], [1]], [[3], [7], [0], [1]])) == {"top-1": 75}


def test_a_class_that_is_only_predicted_adds_no_zero_to_the_mean():
    task, samples = Segmentation(Example({"y": scores(IDS)})), array_samples([{"x": np.ones(1)}])
    stray = scores(np.int64([[[0, 0], [0, 1]]]))
    assert values(score(task, samples, [scores(0 * IDS)], [stray])) == {"mIoU": 75}


def semantic_model(names):
    """As Ultralytics exports it. A pixel's class is its brightest colour, or 1 if that is green."""
    make, uint8 = onnx.helper, onnx.TensorProto.UINT8
    is_binary = len(names) == 1
    weight = np.float32([[-1, 1, -1]] if is_binary else np.eye(3))[..., None, None]
    constants = {"w": weight, "axis": np.int64([1]), "zero": np.float32(0)}
    choice = [make.make_node("ArgMax", ["c"], ["ids"], axis=1, keepdims=0)]
    if is_binary:
        choice = [make.make_node("Squeeze", ["c", "axis"], ["s"])]
        choice.append(make.make_node("Greater", ["s", "zero"], ["ids"]))
    nodes = [make.make_node("Conv", ["x", "w"], ["c"]), *choice]
    nodes.append(make.make_node("Cast", ["ids"], ["y"], to=uint8))
    x = make.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, 3, 8, 8))
    y = make.make_tensor_value_info("y", uint8, (1, 8, 8))
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = make.make_graph(nodes, "net", [x], [y], weights)
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)
    make.set_model_props(model, {"author": "Ultralytics", "task": "semantic", "names": str(names)})
    onnx.save(model, "model.onnx")


def semantic_dataset(settings, values, folder="masks", grey_palette=False):
    """Write images of red, green and blue pixels, whose masks have these three values there."""
    rng = np.random.default_rng(0)
    for name in ("train/a/0", "train/a/1", "val/a/0", "val/b/0"):
        colours = rng.integers(0, 3, (4, 8), np.uint8)
        mask = Image.fromarray(colours if grey_palette else np.uint8(values)[colours])
        if grey_palette:
            mask.putpalette(np.repeat(np.uint8(values), 3))
        image = Image.fromarray(np.eye(3, dtype=np.uint8)[colours] * 200)
        for root, picture in (("images", image), (folder, mask)):
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            picture.save(f"{root}/{name}.png")
    Path("data.yaml").write_text(f"train: images/train\nval: images/val\n{settings}")


def semantic_result(**options):
    return quantkit.calibrate("model.onnx", "data.yaml", effort="fast", **options).report.task


MAPPING = "label_mapping:\n  -1: ignore_label\n  0: ignore_label\n  7: 0\n  255: 1\n"


@pytest.mark.parametrize(
    ("names", "settings", "masks", "classes"),
    [
        ("rgb", "", {"values": [0, 1, 2]}, "rgb"),
        ("rgb", "masks_dir: gt/fine/", {"values": [0, 255, 2], "folder": "gt/fine"}, "rb"),
        ("rgb", "names: [b, r, g]", {"values": [1, 2, 0]}, "rgb"),
        ("rgb", MAPPING, {"values": [7, 255, 0], "grey_palette": True}, "rg"),
        ("g", "names: [g]", {"values": [0, 1, 0]}, ["background", "g"]),
    ],
)
def test_a_data_yaml_gives_the_masks(names, settings, masks, classes):
    semantic_model(list(names))
    semantic_dataset(settings, **masks)
    result = semantic_result()
    assert (result.against, result.metrics[0].float_value) == ("labels", 100)
    assert {each.name for each in result.classes} == set(classes)


def test_the_label_mapping_also_holds_for_its_masks_as_labels():
    semantic_model(list("rgb"))
    semantic_dataset(MAPPING, [7, 255, 0])
    assert semantic_result(labels="masks/val").metrics[0].float_value == 100


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("label_mapping: [1, 2]", "`label_mapping` is not a table"),
        ("label_mapping: {1: road}", "wrong entry for '1'"),
        ("label_mapping: {1: 3}", "is not a mask of 3 classes"),
        ("masks_dir: [a, b]", "`masks_dir` is not one folder"),
        ("nc: 5", "has 5 classes, but the model has 3"),
    ],
)
def test_a_wrong_data_yaml_is_refused(settings, cause):
    semantic_model(list("rgb"))
    semantic_dataset(settings, [0, 1, 2])
    with pytest.raises(QuantkitError, match=cause):
        semantic_result()


def test_missing_masks_are_named(caplog):
    semantic_model(list("rgb"))
    semantic_dataset("", [0, 1, 2])
    Path("masks/val/a/0.png").unlink()
    with pytest.raises(QuantkitError, match=r"0\.png has no mask"):
        semantic_result()
    Path("masks/val/b/0.png").unlink()
    assert semantic_result().against != "labels"
    assert "no image has a mask" in caplog.text
