import logging

import head_forms as forms
import numpy as np
import pytest
from head_forms import EVIDENT, NOT_EVIDENT, Scene, joined, named

from quantkit import QuantkitError
from quantkit.tasks.choose import ULTRALYTICS_TASKS, guessed_task, named_task
from quantkit.tasks.detection.boxes import to_corners
from quantkit.tasks.metadata import ModelMetadata
from quantkit.tasks.task import Example


def cases(table):
    return [
        pytest.param(task, form, id=f"{task} {name}")
        for task, of_task in table.items()
        for name, form in of_task.items()
    ]


def example(arrays, **metadata):
    return Example(named(arrays), "nchw", forms.SIZE, metadata=ModelMetadata(**metadata))


def check_object(task, scene, outputs):
    [found] = task.predict(outputs)
    is_oriented = task.name == "yolov8-obb"
    box = to_corners(scene.centred(turned=True))[scene.row] if is_oriented else forms.BOX
    assert found.boxes[0] == pytest.approx(box, abs=1e-2)
    assert found.classes[0] == min(forms.CLASS, scene.scores.shape[1] - 1)
    assert found.scores[0] == pytest.approx(forms.SCORE, abs=1e-4)
    assert (found.scores[1:] < 0.01).all()
    extras = {
        "yolov8-seg": forms.COEFFICIENTS,
        "yolov8-pose": np.ravel(forms.KEYPOINTS),
        "yolov8-obb": [forms.ANGLE],
    }
    if task.name in extras:
        assert found.extras[0] == pytest.approx(extras[task.name], abs=1e-4)
    if task.name == "yolov8-seg":
        assert found.prototypes == pytest.approx(scene.prototypes[0], abs=1e-6)


@pytest.mark.parametrize(("name", "form"), cases(EVIDENT))
def test_a_trained_head_is_recognized_and_decoded(name, form):
    # Some class counts are as wide as another branch: a sum, the coefficients or a box.
    for classes in (1, {"nanodet": 32, "yolov8-seg": 8, "yolov8": 64}.get(name, 4)):
        scene = Scene(classes)
        sample = example(form(scene))
        task = guessed_task(sample)
        assert (task and task.name, classes) == (name, classes)
        assert task.class_count in (0, classes)
        check_object(task, scene, sample.outputs)


@pytest.mark.parametrize(("name", "form"), cases(NOT_EVIDENT))
def test_other_heads_are_decoded_when_named(name, form):
    sample = example(form(scene := Scene()))
    assert guessed_task(sample) is None
    check_object(named_task(name, sample), scene, sample.outputs)


@pytest.mark.parametrize(("name", "form"), cases(EVIDENT)[::2] + cases(NOT_EVIDENT))
def test_no_other_task_misreads_a_head(name, form):
    sample = example(form(scene := Scene()))
    kind = named_task(name, sample).kind
    for other in EVIDENT:
        try:
            task = named_task(other, sample)
        except QuantkitError:
            assert other != name
        else:
            assert task.kind == kind, other
            check_object(task, scene, sample.outputs)


@pytest.mark.parametrize("strides", [(8,), (8, 16), (4, 8, 16, 32), (8, 16, 32, 64)])
@pytest.mark.parametrize(
    ("name", "form"),
    [("nanodet", "plus"), ("nanodet", "pairs"), ("yolov8", "raw"), ("yolox", "joined")],
)
def test_any_number_of_strides(name, form, strides):
    sample = example(EVIDENT[name][form](scene := Scene(strides=strides)))
    check_object(named_task(name, sample), scene, sample.outputs)


@pytest.mark.parametrize("channels", [18, 66, 96, 144])
def test_feature_maps_are_not_guessed_to_be_a_detector(channels):
    scene = Scene()
    bias = scene.rng.normal(0, 3, channels)
    features = scene.table(bias, bias, 1)
    for values in (features, features.clip(0), 1 / (1 + np.exp(-features)), 0 * features):
        for arrays in (scene.maps(values), [joined(values)], [values[None]]):
            assert guessed_task(example(arrays)) is None


@pytest.mark.parametrize("kind", ["detect", "segment", "pose", "obb"])
def test_metadata_selects_the_task_of_any_form(kind):
    name, scene = ULTRALYTICS_TASKS[kind], Scene()
    shape = {"kpt_shape": (3, 3)} if kind == "pose" else {}
    for form in [*EVIDENT[name].values(), *NOT_EVIDENT.get(name, {}).values()]:
        sample = example(form(scene), task=kind, names=("a", "b", "c"), **shape)
        task = guessed_task(sample)
        assert (task.name, task.class_count) == (name, 3)
        check_object(task, scene, sample.outputs)


def test_metadata_selects_classification_without_a_softmax():
    sample = example([np.array([[1, -2, 3]])], task="classify", names=("a", "b", "c"))
    assert guessed_task(sample).name == "classification"


def test_metadata_does_not_make_a_detector_of_a_cut_model(caplog):
    features = Scene().maps(Scene().table(np.zeros(96), 0, 1))
    with caplog.at_level(logging.WARNING, "quantkit"):
        assert guessed_task(example(features, task="detect", names=("a", "b"))) is None
    assert "has the task detect and 2 class names, but the outputs [1,96,8,12]" in caplog.text


@pytest.mark.parametrize(("name", "shape"), [("yolov5", (1, 50, 7)), ("yolov8", (1, 7, 50))])
def test_noise_of_the_right_shape_is_scored_with_a_warning(name, shape, caplog):
    sample = example([np.random.default_rng(0).normal(size=shape)])
    with caplog.at_level(logging.WARNING, "quantkit"):
        assert named_task(name, sample).name == name
    assert "but not its values" in caplog.text


def test_metadata_tells_an_angle_from_a_class():
    rows = np.zeros((1, 8, 200))
    sample = example([rows], task="obb", names=("a", "b", "c"))
    with pytest.raises(QuantkitError, match="Give --task yolov8-obb"):
        named_task("yolov8", sample)


def test_rt_detr_has_centres_in_fractions():
    scene = Scene()
    rows = scene.best_rows(scene.centred() / (forms.SIZE * 2))
    sample = example([rows], task="detect", head="RTDETRDecoder")
    check_object(guessed_task(sample), scene, sample.outputs)
    with pytest.raises(QuantkitError, match="in pixels"):
        named_task("end-to-end", example([rows]))


@pytest.mark.parametrize("classes", [2, 5])
def test_an_older_rt_detr_has_a_score_for_each_class(classes):
    rows = np.full((1, 3, 4 + classes), 1e-4, "f")
    rows[0, 1, :6] = [0.5, 0.25, 0.2, 0.1, 0.3, 0.9]
    rows[0, 2, :5] = [0.1, 0.1, 0.1, 0.1, 0.6]
    sample = example([rows], task="detect", head="RTDETRDecoder", names=list("abcde"[:classes]))
    task = guessed_task(sample)
    [found] = task.predict(sample.outputs)
    assert found.classes.tolist() == [1, 0]
    assert found.scores == pytest.approx([0.9, 0.6])
    assert found.boxes[0] / (forms.SIZE * 2) == pytest.approx([0.4, 0.2, 0.6, 0.3])
    [name] = sample.outputs
    expected, actual = task.aligned(sample.outputs, {name: rows[:, ::-1]})
    assert np.array_equal(expected[name], actual[name])
    assert expected[name][0, 0, :6] == pytest.approx([0.5, 0.25, 0.2, 0.1, 0, 0.9])


def test_a_transposed_yolov8_has_no_objectness():
    scene = Scene()
    with pytest.raises(QuantkitError, match="--task yolov5 needs"):
        named_task("yolov5", example([np.hstack([scene.centred(), scene.scores])[None]]))


def test_raw_keypoints_of_unknown_shape_are_refused():
    scene = Scene()
    arrays = scene.maps(scene.dfl(), scene.logits, scene.raw_keypoints()[:, :6])
    with pytest.raises(QuantkitError, match="2 keypoints with scores or 3 without"):
        named_task("yolov8-pose", example(arrays))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EVIDENT)
def test_the_float_model_is_perfect_without_labels_and_a_ruined_one_is_not(name):
    for form in list(EVIDENT[name].values())[::2]:
        sample = example(form(Scene()))
        task = named_task(name, sample)
        truth = task.as_truth(float_answer := task.predict(sample.outputs))

        def score(answer, task=task, truth=truth):
            metrics = task.metrics([task.score_sample(answer, truth, None)], np.ones((1, 1)))
            return next(iter(metrics.values()))[0]

        assert score(float_answer) == pytest.approx(100)
        for value in (np.nan, -np.inf, 1e30):
            ruined = {key: np.full_like(x, value) for key, x in sample.outputs.items()}
            assert score(task.predict(ruined)) < 5


def test_every_item_of_a_batch_counts():
    rows = joined(Scene().centred(), Scene().scores)
    task = named_task("yolov8", sample := example([np.vstack([rows, rows])]))
    truth = task.as_truth(task.predict(sample.outputs))
    score = task.score_sample(task.predict(named([np.vstack([rows, 0 * rows])])), truth, None)
    assert task.metrics([score], np.ones((1, 1)))["mAP"] == pytest.approx(100 * 51 / 101)


@pytest.mark.parametrize(
    ("name", "form", "expected"),
    [
        ("yolov8", "split with sums", {}),
        ("yolov8", "decoded", {"boxes": (1, [0, 1, 2, 3]), "scores": (1, [4, 5])}),
        ("yolov8-seg", "decoded", {"mask coefficients": (1, list(range(6, 14)))}),
        ("yolov8-obb", "end to end", {"scores": (2, [4]), "angles": (2, [6])}),
        ("yolov8-pose", "decoded", {"keypoints": (1, [6, 7, 9, 10, 12, 13])}),
        ("yolov8-pose", "rknn_model_zoo", {"keypoint scores": (2, [2]), "scores": (1, [64, 65])}),
        ("yolov5", "after the Sigmoid", {}),
        ("yolov5", "decoded", {"objectness": (2, [4]), "scores": (2, [5, 6])}),
        ("yolox", "joined", {"objectness": (2, [4])}),
        ("nanodet", "plus", {"scores": (2, [0, 1]), "boxes": (2, list(range(2, 34)))}),
    ],
)
def test_the_parts_of_packed_outputs(name, form, expected):
    sample = example(EVIDENT[name][form](Scene(classes=2)))
    parts = named_task(name, sample).output_parts()
    assert bool(parts) == bool(expected)
    found = {part.name: (part.axis, list(part.channels)) for part in parts}
    assert {key: found[key] for key in expected} == expected
    for output in {part.output for part in parts}:
        own = [part for part in parts if part.output == output]
        channels = sorted(channel for part in own for channel in part.channels)
        channels = sorted(channels + [5] * (form == "end to end"))  # The class has no figure.
        assert channels == list(range(sample.outputs[output].shape[own[0].axis]))
