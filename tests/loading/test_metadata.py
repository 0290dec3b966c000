import json
import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import Net, accept_edits, command, plain_net, write_images
from PIL import Image

import quantkit
from quantkit import QuantkitError
from quantkit.graph.network import Network
from quantkit.run.stored import SamplesFile
from quantkit.tasks.metadata import read_metadata

NAMES = {0: "cat", 1: "it's a dog, maybe", 2: "猫", 3: "7"}


def exported(net=None, **entries):
    model = (net or plain_net()).model()
    entries = {"author": "Ultralytics", "imgsz": [12, 12], "names": NAMES} | entries
    onnx.helper.set_model_props(model, {key: str(value) for key, value in entries.items()})
    onnx.save(model, "model.onnx")
    write_images(size=(10, 20))
    return model


def classifier(shape=(1, 3, 12, 12)):
    net = Net(shape)
    pooled = net.op("GlobalAveragePool", net.conv(net.x, 3, 4))
    net.op("Softmax", net.op("Flatten", pooled), out="y")
    return net


def fed(**options):
    run = quantkit.calibrate("model.onnx", "img", effort="fast", no_report=True, **options)
    return SamplesFile.model_validate_json((run.folder / "samples.json").read_bytes()).inputs[0]


def test_a_detector_is_letterboxed_without_a_warning(caplog):
    exported(task="detect")
    options = fed().preprocessing
    assert (options.resize, options.pad_value, options.std) == ("letterbox", 114, (255,))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    recipe = quantkit.load("quantkit-out").recipe
    assert (recipe.resize, recipe.interpolation, recipe.std) == ("letterbox", "opencv", (255,))


def test_flags_and_presets_beat_the_metadata():
    exported(task="detect")
    options = fed(pad_value=0, mean=1, std=2).preprocessing
    assert (options.resize, options.pad_value, options.std) == ("letterbox", 0, (2,))
    assert fed(inputs={"x": {"resize": "stretch"}}).preprocessing.resize == "stretch"
    options = fed(preset="inception").preprocessing
    assert (options.resize, options.pad_value, options.std) == ("center-crop", 0, (127.5,))


def test_a_dynamic_export_is_calibrated_at_its_own_size():
    exported(plain_net(("n", 3, "h", "w")), task="detect", imgsz=[8, 16])
    assert fed().shape == (1, 3, 8, 16)
    assert fed(input_shape=(1, 3, 4, 4)).shape == (1, 3, 4, 4)


def test_arrays_are_still_fed_unchanged():
    exported(task="detect")
    run = quantkit.calibrate("model.onnx", plain_net().feeds(), effort="fast", no_report=True)
    assert run.encodings.tensors["x"].scale == pytest.approx(2 / 255, rel=0.05)


def test_what_if_keeps_the_preprocessing_of_a_run_that_ignored_the_metadata():
    exported(task="detect")
    run = quantkit.calibrate("model.onnx", "img", effort="fast", resize="stretch", task="embedding")
    recipe = run.folder / "recipe.toml"  # Version 0.1.0 did not store the default.
    recipe.write_text(recipe.read_text().replace('resize = "stretch"\n', ""))
    accept_edits(run.folder)
    before = quantkit.load(run.folder).what_if(keep_float="y").before
    assert before.outputs[0].sqnr_db == pytest.approx(run.report.outputs[0].sqnr_db)


def test_the_command_says_what_it_took():
    exported(classifier(), task="classify")
    done = command("calibrate", "--dataset", "img", "--effort", "fast", "--pad-value", 3)
    assert done.stderr.startswith(
        "note: taken from Ultralytics' metadata: task classify, 4 class names, --resize center-crop"
    )
    assert "note: --mean 0 --std 255 for 'x', taken from Ultralytics' metadata" in done.stderr
    assert "--pad-value" not in done.stderr
    classes = quantkit.load("quantkit-out").report.task.classes
    assert {each.name for each in classes} <= set(NAMES.values())


def test_metadata_of_other_tools_is_left_alone():
    exported(task="detect", author="someone else", names="cat dog")
    assert fed().preprocessing.resize == "stretch"


@pytest.mark.parametrize("names", ["{0: 'cat'", "__import__('os').getcwd()", {1: "cat"}, 3])
def test_a_damaged_entry_is_ignored_with_a_warning(names, caplog):
    found = read_metadata(Network.of(exported(task="detect", names=names)), Path("model.onnx"))
    assert (found.task, found.names) == ("detect", ())
    assert "metadata 'names' is damaged" in caplog.text


@pytest.mark.parametrize("names", ["['a', 'b']", "{0: 'a', 1: 'b'}", '{"1": "b", "0": "a"}'])
def test_a_yolov5_export_has_only_names(names):
    onnx.helper.set_model_props(model := plain_net().model(), {"stride": "32", "names": names})
    found = read_metadata(Network.of(model), Path("model.onnx"))
    assert (found.task, found.names) == (None, ("a", "b"))


def test_compare_feeds_an_export_as_calibrate_does():
    exported(plain_net(("n", 3, "h", "w")), task="detect", imgsz=[8, 16])
    run = quantkit.calibrate("model.onnx", "img", effort="fast")
    other = Path("other.onnx")
    other.write_bytes(run.model_path.read_bytes())
    [gap] = quantkit.compare("model.onnx", other, "img").outputs
    assert gap.sqnr_db == pytest.approx(run.report.outputs[0].sqnr_db, abs=0.01)


def test_an_ncnn_export_has_its_metadata_in_a_side_file():
    Path("metadata.yaml").write_text(
        "author: Ultralytics\ntask: pose\nimgsz:\n- 8\n- 16\nnames:\n  0: no\n  1: 007\n"
        "kpt_shape:\n- 17\n- 3\nargs:\n  nms: true\nhead: null\n"
    )
    network = Network.of(plain_net().model())
    found = read_metadata(network, Path("model.ncnn.param"))
    assert (found.task, found.names, found.image_size) == ("pose", ("no", "007"), (8, 16))
    assert found.keypoint_shape == (17, 3)
    assert read_metadata(network, Path("model.onnx")).task is None


def test_a_preset_gives_the_bytes_of_its_flags():
    plain_net((1, 3, 14, 14)).save()
    write_images(size=(20, 30))
    flags = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375), "resize_short": 16}
    preset = fed(preset="ImageNet", out="a").preprocessing
    assert preset == fed(resize="center-crop", out="b", **flags).preprocessing
    assert Path("a/model.quant.onnx").read_bytes() == Path("b/model.quant.onnx").read_bytes()
    assert fed(preset="imagenet", resize="stretch").preprocessing.resize_short is None
    assert np.allclose(fed(preset="imagenet", color="bgr").preprocessing.mean, flags["mean"][::-1])


@pytest.mark.parametrize(
    ("task", "head", "width", "resize"),
    [
        ("depth", "Depth", 12, "stretch"),
        ("detect", "RTDETRDecoder", 12, "stretch"),
        ("semantic", "SemanticSegment", 12, "letterbox"),
        ("classify", "Classify", 12, "center-crop"),
        ("classify", "Classify", 16, "stretch"),
    ],
)
def test_each_task_is_resized_as_in_ultralytics(task, head, width, resize):
    exported(classifier((1, 3, "h", "w")), task=task, head=head, imgsz=[12, width])
    assert fed().preprocessing.resize == resize


@pytest.mark.parametrize(
    ("ops", "shape", "classes", "name", "is_detr"),
    [
        (["TopK", "GridSample"], ("n", "rows", "values"), 2, "best", True),
        (["Relu"], (1, 300, 7), 3, "best", True),
        (["Relu"], (1, 300, 6), 2, "rtdetr-l", True),
        (["GridSample", "TopK"], (1, 300, 6), 2, "YOLOv10n", False),
        (["Relu"], (1, 8400, 7), 3, "YOLOv8n", False),
        (["Relu"], (1, 7, 300), 3, "rtdetr-backbone", False),
    ],
)
def test_an_older_rt_detr_is_known_without_its_head(ops, shape, classes, name, is_detr):
    make = onnx.helper
    nodes = [make.make_node(op, [f"t{i}"], [f"t{i + 1}"]) for i, op in enumerate(ops)]
    x, y = (make.make_tensor_value_info(f"t{i}", 1, shape) for i in (0, len(ops)))
    model = make.make_model(make.make_graph(nodes, "net", [x], [y]))
    entries = {"author": "Ultralytics", "task": "detect", "names": str(["a"] * classes)}
    make.set_model_props(model, entries | {"description": f"Ultralytics {name} model of rtdetr/"})
    found = read_metadata(Network.of(model), Path("model.onnx"))
    assert (found.head == "RTDETRDecoder") == is_detr


@pytest.mark.parametrize(
    ("levels", "suffix", "wanted", "color"),
    [
        ([200, 100, 20], "png", [200, 100, 20], "rgb"),
        ([200, 100, 20, 250], "png", [20, 100, 200, 250], "bgr"),
        ([200, 100, 20, 250], "tif", [200, 100, 20, 250], "pages"),
        ([200, 100], "tif", [200, 100], "pages"),
        ([200, 100, 20, 250, 7], "tif", [200, 100, 20, 250, 7], "pages"),
    ],
)
def test_channels_are_in_the_order_of_ultralytics(levels, suffix, wanted, color):
    net = Net((1, len(levels), 12, 12))
    net.op("Relu", net.conv(net.x, len(levels), 4), out="y")
    exported(net, task="depth", channels=len(levels))
    pixels = np.full((12, 12, len(levels)), levels, np.uint8)
    first, *others = map(Image.fromarray, pixels.T if suffix == "tif" else [pixels])
    first.save(f"a.{suffix}", save_all=True, append_images=others)
    run = quantkit.calibrate(
        "model.onnx", f"a.{suffix}", effort="fast", no_report=True, target="tflite"
    )
    assert np.load(run.folder / "inputs.npz")["input_0"][0, 0, :, 0, 0] * 255 == pytest.approx(
        wanted
    )
    [stored] = json.loads((run.folder / "samples.json").read_bytes())["inputs"]
    assert stored["preprocessing"]["color"] == color


@pytest.mark.parametrize("author", ["Ultralytics", "someone else"])
def test_statistics_fit_whether_or_not_they_state_the_default_normalization(author):
    exported(task="depth", author=author)
    assert command("observe", "--dataset", "img", "--out", "a.npz").returncode == 0
    assert fed(statistics="a.npz", mean=0, std=255).preprocessing.std == (255,)
    with pytest.raises(QuantkitError, match="another preprocessing"):
        fed(statistics="a.npz", mean=0, std=1)
