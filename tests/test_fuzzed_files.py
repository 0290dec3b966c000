"""Whatever a file holds, its reader returns something valid, or an error that names the file."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nets import write_images
from PIL import Image

from quantkit import QuantkitError
from quantkit.backends.ncnn.importer import CONVERTERS, COPY_LAYERS, import_ncnn
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.data.listing import read_entries
from quantkit.recipe import Preprocessing, Recipe
from quantkit.recipe.files import read_recipe, recipe_text
from quantkit.targets.target import Target, load_target
from quantkit.tasks.classification import read_classes
from quantkit.tasks.detection.labels.reading import read_objects
from quantkit.tasks.mask_files import IGNORED, find_masks
from quantkit.tasks.segmentation import read_mask

fuzzed = settings(max_examples=60, suppress_health_check=list(HealthCheck))

WORDS = ["", "1", "1,2", "a=b", "x=1x3", "4GiB", "~x", "a.toml", "a.py:f", "uint8", "Relu", "\0"]
SCALARS = st.sampled_from([*WORDS, True, 0, 1, -1, 13, 2**70, 0.5, 1e999, float("nan")])
KEYS = st.sampled_from(["", "x", "mean", "range", "type", "preprocess", "quantkit", "Sigmoid"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def tables(keys, values=VALUES):
    return st.dictionaries(st.sampled_from(keys), values, min_size=1, max_size=2)


def texts(*words):
    """Lines of these words, of separators and of noise, as bytes in some encoding."""
    pieces = st.sampled_from([*words, *",; \t|\"'#\r\x0c\x85", "\n", "\n"]) | st.text(max_size=2)
    encodings = st.sampled_from(["utf-8", "utf-8", "utf-16", "gbk"])
    return st.builds(
        lambda parts, encoding: "".join(parts).encode(encoding, "replace"),
        st.lists(pieces, max_size=12),
        encodings,
    ) | st.binary(max_size=12)


@contextmanager
def refusal_names(file):
    try:
        yield
    except QuantkitError as error:
        assert file in str(error)  # noqa: PT017


@pytest.fixture
def samples():
    write_images(count=2)
    Path("truth").mkdir()
    model_input = Input("x", np.dtype("f"), (1, 3, 12, 12), Preprocessing())
    return Indexer([model_input], Path()).index(Path("img"))


@settings(fuzzed, max_examples=200)
@given(tables([*Recipe.model_fields, "version", "tool", "self", ""]))
def test_recipes(table):
    Path("r.toml").write_text(tomli_w.dumps(table))
    with refusal_names("r.toml"):
        text = recipe_text(read_recipe(Path("r.toml")), Path.cwd())
        Path("stored.toml").write_text(text)
        assert recipe_text(read_recipe(Path("stored.toml")), Path.cwd()) == text


@settings(fuzzed, max_examples=100)
@given(tables([*Target.model_fields, "like", "self", ""]))
def test_targets(table):
    Path("t.toml").write_text(tomli_w.dumps(table))
    with refusal_names("t.toml"):
        target = load_target("t.toml")
        assert (
            Target.model_validate_json(target.model_dump_json()).weight_spec == target.weight_spec
        )


@fuzzed
@given(texts("img", "img/0.png", "img/*.png", "path", "label", "x", "7", "sep="))
def test_lists(samples, content):
    if (
        b"/" in content.replace(b"img/", b"")
        or any(byte in content for byte in b"\\~")
        or b".." in content
    ):
        return  # No pattern may search the disk outside this folder.
    Path("list.txt").write_bytes(content)
    with refusal_names("list.txt"):
        for entry in read_entries(Path("list.txt"), ["x"]):
            assert entry.error or entry.files[0].is_file()


@settings(fuzzed, max_examples=100)
@given(
    texts("0.png", "1.png", ".png", "c:", "/", "path", "label", "1\n", "2", "-1", "nan", "1e999")
)
def test_text_labels(samples, content):
    Path("labels.txt").write_bytes(content)
    with refusal_names("labels.txt"):
        labels = read_classes(Path("labels.txt"), samples, 3)
        assert [labels[sample.name] in range(3) for sample in samples] == [True, True]


def assert_valid(objects):
    for found in objects.values():
        assert np.isfinite(found.boxes).all()
        assert (found.boxes[:, 2:] >= found.boxes[:, :2]).all()
        assert set(found.classes) <= {0, 1}


@settings(fuzzed, max_examples=100)
@given(st.data())
def test_coco_labels(samples, data):
    images = [{"id": i, "file_name": f"{i}.png"} for i in range(2)]
    annotation = {"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4], "iscrowd": 0}
    truth = {"images": images, "annotations": [annotation], "categories": [{"id": 1}]}
    part = data.draw(st.sampled_from([truth, images[0], annotation, truth["categories"][0]]))
    boxes = st.lists(SCALARS | st.just(10**400), min_size=4, max_size=4)
    part |= data.draw(tables(list(part), VALUES | boxes | st.none()))
    Path("coco.json").write_text(json.dumps(truth))
    with refusal_names("coco.json"):
        assert_valid(read_objects(Path("coco.json"), samples, 2))


@fuzzed
@given(texts("1 0.5 0.5 ", "0.5 ", "0", "-0.05 ", "2", "nan ", "1e999"))
def test_yolo_labels(samples, content):
    Path("truth/0.txt").write_bytes(content)
    with refusal_names("0.txt"):
        assert_valid(read_objects(Path("truth"), samples, 2))


@pytest.mark.filterwarnings("ignore::UserWarning")
@fuzzed
@given(
    st.sampled_from(["1", "L", "P", "LA", "RGB", "I;16", "I", "F"]),
    st.sampled_from([0, 1, 3, 255]),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=2),
)
def test_masks(samples, mode, value, damage):
    Image.new(mode, (5, 4), value).save("truth/0.png", "TIFF" if mode in "IF" else "PNG")
    content = bytearray(Path("truth/0.png").read_bytes())
    for position, byte in damage:
        content[position % len(content)] = byte
    Path("truth/0.png").write_bytes(content)
    with refusal_names("0.png"):
        [file] = find_masks(Path("truth"), samples[:1], 3).values()
        assert set(read_mask(file, 3, (6, 6), None).flat) <= {IGNORED, 0, 1, 2}


LAYERS = st.builds(
    lambda kind, blobs, keys: " ".join(
        [kind, "layer", blobs, *(f"{k}={v}" for k, v in keys.items())]
    ),
    st.sampled_from([*CONVERTERS, *COPY_LAYERS, "Input"]),
    st.sampled_from(["1 1 x y"] * 4 + ["2 1 x x y", "1 2 x y z", "0 1 y", "1 1 x", "-1 1 y"]),
    st.dictionaries(
        st.sampled_from([*range(12), -23300, -23301, -23309, -23310, 30]),
        st.sampled_from(
            [0, 1, 1, 2, 4, 16, -1, -233, 0.5, 2**31, "inf", "1,1", "2,1,-233", "0,", "a", ""]
        ),
        max_size=4,
    ),
)


@settings(fuzzed, max_examples=150)
@given(st.sampled_from(["0=6 1=6 2=4", "0=4", "0=-1", "", "30=9,1,1,1"]), LAYERS)
def test_ncnn_layers(shape, layer):
    Path("m.param").write_text(f"7767517\n2 2\nInput x 0 1 x {shape}\n{layer}\n")
    with refusal_names("m.param"):
        network = import_ncnn(Path("m.param"), {}, needs_weights=False)
        assert set(network.outputs) <= {name for node in network.nodes for name in node.outputs}


@fuzzed
@given(texts("7767517\n", "7767517\n2 2\nInput x 0 1 x\n", "ReLU r 1 1 x y", "0=1", "1", "="))
def test_ncnn_text(content):
    Path("m.param").write_bytes(content)
    with refusal_names("m.param"):
        assert "x" in import_ncnn(Path("m.param"), {}, needs_weights=False).inputs
