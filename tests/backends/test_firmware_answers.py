"""deploy.c finds in the device's buffers the classes, text and boxes that the report scores."""

from pathlib import Path

import firmware
import head_forms as forms
import numpy as np
import pytest
from firmware import needs_gcc, output_port, running, written
from head_forms import EVIDENT, NOT_EVIDENT, Scene, named
from scipy.special import logit, softmax

from quantkit.backends.deploy.writer import on_device
from quantkit.data.images import Placement
from quantkit.run.export_file import to_device, to_model
from quantkit.tasks.choose import named_task
from quantkit.tasks.detection.oriented_boxes import turned_corners
from quantkit.tasks.metadata import DETR_HEAD, ModelMetadata
from quantkit.tasks.task import Example

pytestmark = needs_gcc
NAMES = ("a", "b", "c")
PLACED = Placement(size=(500, 300), canvas=forms.SIZE, resized=(80, 70), corner=(7, -3))


def three_outputs(scene):
    rows = scene.best_rows(scene.corners())
    return [rows[..., 5].astype(np.int64), rows[..., :4], rows[..., 4], np.int32([[30]])]


def detr_queries(scene):
    return [np.hstack([scene.centred() / (forms.SIZE * 2), scene.scores])[None].clip(0, 1)]


FORMS = {
    f"{task}: {name}": form
    for table in (EVIDENT, NOT_EVIDENT)
    for task, of_task in table.items()
    for name, form in of_task.items()
} | {"end-to-end: three outputs": three_outputs, "end-to-end: queries": detr_queries}
# One for each branch of the C, with the device's type. The others differ only in their tables.
HEADS = {
    "yolov5: before the Sigmoid": "int8",
    "yolov8: fractions": "uint8",
    "yolov8: channels last": "int8",
    "yolov8-seg: split": "float16",
    "yolov8-pose: split": "int8",
    "yolov8-pose: distances": "float32",
    "yolov8-pose: end to end": "float32",
    "yolov8-obb: split": "int8",
    "yolov8-obb: decoded": "int16",
    "nanodet: plus": "uint16",
    "yolox: split": "int8",
    "end-to-end: three outputs": "float32",
    "end-to-end: queries": "uint8",
}


def ports_for(outputs, dtype):
    """Return ports with the channels last, in reverse order."""
    ports = []
    for name, values in outputs.items():
        facts = {"type": dtype if values.dtype.kind == "f" else values.dtype.name}
        if "int" in dtype and values.dtype.kind == "f":
            low, high, limits = min(values.min(), 0), values.max(), np.iinfo(dtype)
            scale = float(np.float32((high - low) / (limits.max - limits.min)))
            facts |= {"scale": scale, "zero_point": round(limits.min - low / scale)}
        ports.append(output_port(name, values.shape, [0, *range(2, values.ndim), 1], **facts))
    return ports[::-1]


def crowded(outputs, described, seed):
    """Give many cells an object. Few different scores make many ties."""
    rng, outputs = np.random.default_rng(seed), {n: a.copy() for n, a in outputs.items()}
    for table in described.tables:
        if table.holds in ("scores", "objectness"):
            scores = rng.choice(np.geomspace(0.0005, 0.97, 23), (table.cells, table.channels))
            outputs[table.output].flat[table.positions()] = (
                logit(scores) if table.needs_sigmoid else scores
            )
    return outputs


def expected_rows(found, name):
    """Return the fields of each box, as the task's own code maps them to the image."""
    boxes, extras = PLACED.to_image(found.boxes), np.zeros((len(found.boxes), 0))
    if name == "yolov8-obb":
        boxes = PLACED.points_to_image(found.boxes.reshape(-1, 2, 2)).reshape(-1, 4)
        corners = PLACED.points_to_image(turned_corners(found.boxes, found.extras))
        extras = np.c_[found.extras, corners.reshape(-1, 8)]
    elif name == "yolov8-pose":
        points, scores = np.split(found.extras.reshape(-1, 3, 3), [2], axis=2)
        extras = np.dstack([PLACED.points_to_image(points).clip(0, PLACED.size), scores])
    elif name == "yolov8-seg":
        extras = found.extras
    return np.c_[boxes, found.scores, found.classes, extras.reshape(len(boxes), -1)]


@pytest.mark.parametrize(("head", "dtype"), HEADS.items())
def test_the_boxes_are_those_that_the_report_scores(head, dtype):
    name, arrays = head.partition(":")[0], FORMS[head](Scene())
    outputs = named(arrays) | {f"y{i}": a for i, a in enumerate(arrays) if a.dtype.kind == "i"}
    metadata = ModelMetadata(head=DETR_HEAD, names=NAMES) if "queries" in head else ModelMetadata()
    example = Example(outputs, "nchw", forms.SIZE, forms.YOLOV5_ANCHORS, metadata=metadata)
    task = named_task(name, example)
    scenes = [outputs, *(crowded(outputs, task.postprocessing(), seed) for seed in range(3))]
    ports = ports_for(scenes[1], dtype)
    place = np.int32([*PLACED.size, *PLACED.corner, *PLACED.resized])

    with running(written((), ports, on_device(task.postprocessing(), ports))) as c:
        for scene in scenes:
            buffers = list(to_device(ports, scene).values())
            expected = expected_rows(task.predict(to_model(ports, buffers))[0], name)
            extras = expected.shape[1] - 6
            for threshold, capacity in [(0, 500), (0.25, 500), (0.25, 3), (2, 1)]:
                wanted = expected[expected[:, 4] >= threshold][:capacity]
                found = c.boxes(buffers, threshold, capacity, extras, place)
                assert found == pytest.approx(wanted, rel=1e-4, abs=2e-3)
        assert len(expected) > 20
        for byte in (0, 0x7F, 0xFF, 0x7C):  # A ruined model may give any value.
            ruined = [np.full(each.nbytes, byte, np.uint8) for each in buffers]
            assert len(c.boxes(ruined, 0.25, 5, extras, place)) <= 5


def test_boxes_are_found_in_the_outputs_of_a_decode_that_has_no_c():
    outputs = named(FORMS["yolov8: decoded"](Scene()))
    task = named_task("yolov8", Example(outputs, "nchw", forms.SIZE))
    ports = [output_port("inner", (1, 7), type="int8", scale=0.1, zero_point=0)]
    with running(written((), ports, on_device(task.postprocessing(), ports), decoded=outputs)) as c:
        [box] = c.boxes(outputs.values(), 0.25, 9)
    assert box == pytest.approx([*forms.BOX, forms.SCORE, forms.CLASS])


@pytest.mark.parametrize("has_decode", [False, True])
def test_the_best_classes_come_first_and_the_lower_wins_a_tie(has_decode):
    logits = {"y": np.float32([[1, -3, 2, 0.5, 2, 1, -1]])}
    scores = {"scores": softmax(logits["y"])} if has_decode else logits
    task = named_task("classification", Example(scores, "nchw"))
    ports = [output_port("y", (1, 7), type="int8", scale=0.5, zero_point=3)]
    described = on_device(task.postprocessing(), ports)
    with running(written((), ports, described, logits, scores if has_decode else None)) as c:
        for capacity in (1, 3, 9):
            best = np.zeros(capacity, [("id", "i4"), ("score", "f4")])
            count, best, _ = c.call(
                firmware.CLASSES, [capacity], best, ports[0].to_device(logits["y"])
            )
            wanted = [2, 4, 0, 5, 3, 6, 1][:capacity]
            assert best["id"][:count].tolist() == wanted
            assert best["score"][:count] == pytest.approx(next(iter(scores.values()))[0, wanted])


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_text_is_cut_between_its_characters(has_ids):
    path = np.array([[0, 1, 1, 0, 1, 2, 2, 3, 0, 0, 0]])
    Path("names.txt").write_text("<blank>\na\n猫\né\n", encoding="utf-8")
    outputs = {"y": path if has_ids else np.eye(4, dtype=np.float32)[path]}
    facts = {"class_counts": {"y": 4}} if has_ids else {}
    task = named_task("ctc", Example(outputs, "nchw", names=Path("names.txt"), **facts))
    ports = ports_for(outputs, "int8")
    buffer = ports[0].to_device(outputs["y"])
    with running(written((), ports, on_device(task.postprocessing(), ports))) as c:
        count, classes, _ = c.call(firmware.CLASSES, [3], np.zeros(3, np.int32), buffer)
        assert (count, classes.tolist()) == (4, [1, 1, 2])
        for size, wanted in {1: "", 5: "aa", 6: "aa猫", 7: "aa猫", 8: "aa猫é"}.items():
            length, text, _ = c.call(firmware.TEXT, [size], np.ones(size, np.uint8), buffer)
            assert (length, text.tobytes().partition(b"\0")[0].decode()) == (7, wanted)
