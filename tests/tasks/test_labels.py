"""Each label reaches its own sample, or the doubt is named."""

import json
from pathlib import Path

import numpy as np
import pytest
from nets import write_images
from PIL import Image

from quantkit import QuantkitError
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.recipe import Preprocessing
from quantkit.tasks.classification import read_classes
from quantkit.tasks.detection.labels.reading import read_objects
from quantkit.tasks.labels import read_texts
from quantkit.tasks.mask_files import find_masks


def index(dataset):
    model_input = Input("x", np.dtype("f"), (1, 3, 12, 12), Preprocessing())
    return Indexer([model_input], Path()).index(Path(dataset))


def touched(*names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Image.new("RGB", (12, 12)).save(name)


def classes(text, dataset="dataset.txt", encoding="utf-8"):
    Path("labels.txt").write_bytes(text.encode(encoding))
    return list(read_classes(Path("labels.txt"), index(dataset), 20).values())


@pytest.mark.parametrize("dataset", ["d", "d/**/*.png", "folder.txt"])
@pytest.mark.parametrize(
    ("first", "second", "in_doubt"),
    [
        ("10.png", "2.png", True),
        ("img10.png", "img2.png", True),
        ("100.png", "99.png", True),
        ("010.png", "02.png", True),
        ("take10/a.png", "take2/a.png", True),
        ("B.png", "a.png", True),
        ("02.png", "10.png", False),
        ("1.png", "10.png", False),
        ("cat/9.png", "dog/1.png", False),
    ],
)
def test_labels_by_position_for_a_folder(first, second, in_doubt, dataset):
    touched(f"d/{first}", f"d/{second}")
    Path("folder.txt").write_text("d")
    if in_doubt:
        with pytest.raises(QuantkitError, match=f"{first} comes before {second}"):
            classes("3\n4", dataset)
    else:
        assert classes("3\n4", dataset) == [3, 4]
    assert classes(f"{second} 4\n{first} 3", dataset) == [3, 4]
    assert [sample.file for sample in index(dataset)] == [
        Path("d", n).absolute() for n in (first, second)
    ]


def test_the_order_is_in_doubt_whichever_samples_are_taken():
    touched("d/1.png", "d/10.png", "d/2.png")
    Path("labels.txt").write_text("1\n2\n10\n")
    with pytest.raises(QuantkitError, match="order is unclear"):
        read_classes(Path("labels.txt"), index("d")[:2], 20)


def test_a_list_or_labels_with_names_leave_no_doubt(caplog):
    touched("d/10.png", "d/2.png")
    Path("dataset.txt").write_text("d/10.png\nd/2.png")
    assert classes("3\n4") == classes("2.png 4\n10.png 3", "d") == [3, 4]
    assert not caplog.text


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "|"])
@pytest.mark.parametrize(
    "table",
    [
        "path,label\nimg/0.png,7\nimg/1.png,",
        "path,width,label\nimg/0.png,12,7\nimg/1.png,12,",
        "path,width,label\nimg/0.png,12,7\nimg/1.png,12",
        "label,path,width\n7,img/0.png,12\n,img/1.png,12",
        "id,path,label\n0,img/0.png,7\n1,img/1.png,",
        "path,label,width\nimg/0.png,7,12\nimg/1.png,,12",
        "img/0.png,7\nimg/1.png,",
    ],
)
def test_an_empty_cell_never_takes_its_neighbour(table, separator):
    write_images(count=2)
    Path("list.csv").write_text(text := table.replace(",", separator))
    with pytest.raises(QuantkitError, match=r"no labels for dataset\.txt:2"):
        classes(text)
    with pytest.raises(QuantkitError, match=r"1\.png: has no label"):
        read_classes(None, index("list.csv"), 20)


@pytest.mark.parametrize(
    "text",
    [
        "\tpath\twidth\tlabel\n0\timg/0.png\t12\t7\n1\timg/1.png\t12\t8",
        "path,width,label\nimg/0.png,12,7,,\nimg/1.png,,8",
        "path,label,note\nimg/0.png,7,dark\nimg/1.png,8",
        "Test image labels\nimg/0.png 7\nimg/1.png 8",
        "Test image labels\npath;width;label\nimg/0.png;12;7\nimg/1.png;12;8",
        "\t7,img/0.png\t\n\t8,img/1.png\t",
    ],
)
def test_the_label_column_of_a_ragged_table(text):
    write_images(count=2)
    assert classes(text) == [7, 8]
    assert [sample.label for sample in index("labels.txt")] == ["7", "8"]


def test_an_empty_line_among_labels_by_position(caplog):
    write_images(count=3)
    assert classes("label\n\n1\n2\n3\n\n") == [1, 2, 3]
    assert not caplog.text
    with pytest.raises(QuantkitError, match="2 labels for 3 samples, and line 2 is empty"):
        classes("1\n\n3\n")
    with pytest.raises(QuantkitError, match=r"labels\.txt:3: the label is empty"):
        classes('0\n1\n""\n3\n')  # pandas gives an unnamed column the heading 0.
    assert classes("1\n\n2\n3\n") == [1, 2, 3]
    Path("labels.txt").write_text("species\ncat\n\ndog\n")
    with pytest.raises(QuantkitError, match="'species' is a label or a heading"):
        read_texts(Path("labels.txt"), index("dataset.txt"))


def test_a_column_that_may_not_hold_labels_is_named():
    write_images(count=2)
    Path("list.csv").write_text("path,width\nimg/0.png,12\nimg/1.png,12")
    assert [sample.label for sample in index("list.csv")] == ["12", "12"]
    with pytest.raises(QuantkitError, match=r"No column of list\.csv is named `label`"):
        read_classes(None, index("list.csv"), 20)
    Path("list.csv").write_text("path,width,gt\nimg/0.png,12,3\nimg/1.png,12,4")
    assert list(read_classes(None, index("list.csv"), 20).values()) == [3, 4]
    with pytest.raises(QuantkitError, match="unclear which holds the labels"):
        classes("path,width,person\nimg/0.png,12,3\nimg/1.png,12,4")


def test_coco_names_may_be_decomposed_as_on_macos():
    touched("d/caf\u00e9.png")
    Path("coco.json").write_text(coco("cafe\u0301.png"), "utf-8")
    [objects] = read_objects(Path("coco.json"), index("d"), 2).values()
    assert objects.classes.tolist() == [1]


def test_file_names_may_be_the_labels():
    write_images(count=2)
    Path("labels.txt").write_text("truth/b.npy\ntruth/a.npy")
    labels = read_texts(Path("labels.txt"), index("img"))
    assert list(labels.values()) == ["truth/b.npy", "truth/a.npy"]


def coco(name="0.png", **changes):
    annotation = {"image_id": 5, "category_id": 10, "bbox": [1, 2, 3, 4]} | changes
    truth = {"images": [{"id": 5, "file_name": name}], "annotations": [annotation]}
    return json.dumps(truth | {"categories": [{"id": 2}, {"id": 10}]}, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_labels_in_any_encoding(encoding):
    touched("d/安全帽.png")
    assert classes("安全帽.png,7", "d", encoding) == [7]
    Path("coco.json").write_bytes(coco("安全帽.png").encode(encoding))
    Path("d/安全帽.txt").write_bytes("1 0.5 0.5 0.5 0.5\r\n".encode(encoding))
    for labels, box in (("coco.json", [1, 2, 4, 6]), ("d", [3, 3, 9, 9])):
        [objects] = read_objects(Path(labels), index("d"), 2).values()
        assert (objects.boxes.tolist(), objects.classes.tolist()) == ([box], [1])
    with pytest.raises(QuantkitError, match=r"no labels for .* was read as (UTF|GB)"):
        classes("车牌照片.png,7", "d", encoding)


def test_coco_numbers_may_be_written_as_text():
    write_images(count=1)
    Path("coco.json").write_text(coco(image_id="5", category_id="10", iscrowd="0"))
    [objects] = read_objects(Path("coco.json"), index("img"), 2).values()
    assert (objects.classes.tolist(), objects.crowds.tolist()) == ([1], [False])


@pytest.mark.parametrize("box", [[1, 2, None, 4], [1, 2, -3, 4], [1, 2, 1e999, 4]])
def test_a_coco_box_that_is_no_box_is_refused(box):
    write_images(count=1)
    Path("coco.json").write_text(coco(bbox=box))
    with pytest.raises(QuantkitError, match=r"a bbox of 0\.png"):
        read_objects(Path("coco.json"), index("img"), 2)


def test_one_label_does_not_serve_two_files_of_one_name():
    touched("d/day/0.png", "d/night/0.png")
    Path("truth").mkdir()
    Path("truth/0.txt").write_text("1 0.5 0.5 0.5 0.5")
    Image.new("L", (12, 12)).save("truth/0.png")
    Path("coco.json").write_text(coco())
    assert classes("night/0.png 2\nday/0.png 1", "d") == [1, 2]
    for read in (
        lambda: classes("day/0.png 1", "d"),
        lambda: read_objects(Path("coco.json"), index("d"), 2),
        lambda: read_objects(Path("truth"), index("d"), 2),
        lambda: find_masks(Path("truth"), index("d"), 2),
    ):
        with pytest.raises(QuantkitError, match=r"fits both d/day/0\.png and d/night/0\.png"):
            read()
