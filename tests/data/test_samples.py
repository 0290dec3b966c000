import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nets import Net, plain_net, write_images
from PIL import Image

import quantkit
from quantkit import QuantkitError
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.data.listing import read_entries
from quantkit.data.sample import check_preprocessing
from quantkit.engine.samples import Samples
from quantkit.engine.workers.threads import Threads
from quantkit.recipe import Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
NCHW = PIXELS.transpose(2, 0, 1)[None]


def image_input(shape=(1, 3, 4, 6), name="x", dtype=np.float32, **options):
    return Input(name, np.dtype(dtype), shape, Preprocessing(**options))


def index(dataset, *inputs):
    source = Path(dataset) if isinstance(dataset, str) else dataset
    return Indexer(inputs or [image_input()], Path()).index(source)


def loaded(pixels, shape=(1, 3, 4, 6), **options):
    Image.fromarray(pixels).save("a.png")
    return index("a.png", image_input(shape, **{"mean": 0, "std": 1} | options))[0].load()["x"]


@pytest.mark.parametrize(
    ("text", "encoding", "label"),
    [
        ("img/0.png\nimg/1.png", "utf-8", None),
        ("img/0.png\r\nimg/1.png\r\n", "utf-16", None),
        ("# données\n\n  img/0.png \t\n,,\n.\\img\\1.png\n", "utf-8-sig", None),
        ('"img/0.png"\n"img/1.png"', "utf-8", None),
        ("img", "utf-8", None),
        ("IMG/0.PNG\rImg\\1.png", "utf-8", None),
        ("Night shots, batch 2\nimg/**/*.png", "cp1252", None),
        ("sep=;\nlabel;file\n7;img/0.png\n7;img/1.png", "utf-8-sig", "7"),
        (",path,width,label\n0,img/0.png,12,7\n1,img/1.png,12,7", "utf-8", "7"),
        ("img/*.png", "utf-8", None),
        ("img/0.png 7\nimg/1.png\t7", "utf-8", "7"),
        ("Path,Label\nimg/0.png,7\nimg/1.png, 7", "utf-8", "7"),
        ('file;class\n"img/0.png";tabby cat\nimg/1.png;"tabby cat"', "utf-8", "tabby cat"),
    ],
)
def test_lists_as_people_write_them(text, encoding, label):
    write_images("data/img", 2)
    Path("data/list.txt").write_bytes(text.encode(encoding))
    entries = list(read_entries(Path("data/list.txt"), ["x"]))
    assert [e.files for e in entries] == [(Path(f"data/img/{i}.png"),) for i in range(2)]
    assert [e.label for e in entries] == [label] * 2


def test_a_path_is_relative_to_the_list_before_the_current_folder():
    write_images("my img", 2)
    write_images("data/my img", 1)
    Path("data/list.txt").write_text("my img/0.png 3\nmy img/1.png")
    files = [entry.files[0] for entry in read_entries(Path("data/list.txt"), ["x"])]
    assert files == [Path("data/my img/0.png"), Path("my img/1.png")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("img/0.png\n\nimg/gone.png", r"dataset\.txt:3: no such file: img/gone\.png"),
        ("image.png\nimg/0.png", r"dataset\.txt:1: no such file: image\.png"),
        ("img/0.png img/1.png", r"dataset\.txt:1: .*more files than the model has inputs"),
        ("photos\nimg/0.png", r"dataset\.txt:1: no such file: photos"),
        ("my image 1.png\nimg/0.png", r"dataset\.txt:1: no such file"),
        ("img/0.png\nSome more", r"dataset\.txt:2: no such file"),
        ("img/*.jpg", r"dataset\.txt:1: no such file"),
        ("# nothing", r"dataset\.txt: holds no samples"),
    ],
)
def test_a_bad_list_is_refused_at_its_line(text, message):
    write_images()
    Path("dataset.txt").write_text(text)
    with pytest.raises(QuantkitError, match=message):
        index("dataset.txt")


def test_mean_and_std_follow_the_colour_order():
    values = loaded(PIXELS, color="bgr", mean=[1, 2, 3], std=[2, 4, 8])
    assert np.array_equal(values[0, 0], (PIXELS[..., 2] - 1.0) / 2)
    assert np.array_equal(values[0, 2], (PIXELS[..., 0] - 3.0) / 8)


def test_layouts_and_batches():
    assert np.array_equal(loaded(PIXELS, (None, 4, 6, 3)), PIXELS[None])
    assert np.array_equal(loaded(PIXELS, (3, 4, 6)), NCHW[0])
    assert np.array_equal(loaded(PIXELS, (2, 3, 4, 6)), NCHW.repeat(2, 0))
    assert np.array_equal(loaded(PIXELS[..., 0], (1, 1, 4, 6)), NCHW[:, :1])


def test_an_ambiguous_layout_must_be_given():
    with pytest.raises(QuantkitError, match="--layout"):
        loaded(PIXELS[:3, :3], (1, 3, 3, 3))
    assert np.array_equal(loaded(PIXELS[:3, :3], (1, 3, 3, 3), layout="NHWC")[0], PIXELS[:3, :3])


@pytest.mark.parametrize(
    ("resize", "size", "covered"),
    [
        ("stretch", (2, 4), np.s_[:, :]),
        ("letterbox", (2, 4), np.s_[2:6, :]),
        ("letterbox", (4, 2), np.s_[:, 2:6]),
        ("letterbox-top-left", (2, 4), np.s_[:4, :]),
        ("pad-right", (4, 2), np.s_[:, :4]),
        ("pad-right", (2, 40), np.s_[:, :]),
    ],
)
def test_image_placement(resize, size, covered):
    wanted = np.full((8, 8), 114)
    wanted[covered] = 200
    values = loaded(np.full(size, 200, np.uint8), (1, 1, 8, 8), resize=resize, pad_value=113.6)
    assert np.array_equal(values[0, 0], wanted)


def test_center_crop():
    values = loaded(PIXELS, (1, 3, 2, 2), resize="center-crop", resize_short=4)
    assert np.array_equal(values, NCHW[..., 1:3, 2:4])
    assert np.array_equal(loaded(PIXELS, (1, 3, 4, 4), resize="center-crop"), NCHW[..., 1:5])


def test_opencv_interpolation_does_not_antialias():
    stripes = np.tile(np.array([200, 10, 20, 200], np.uint8), (4, 2))
    assert loaded(stripes, (1, 1, 1, 2), layout="nchw", interpolation="opencv").tolist() == [
        [[[15, 15]]]
    ]
    assert loaded(stripes, (1, 1, 1, 2), layout="nchw").min() > 80


def test_sixteen_bit_pixels_are_scaled_not_clipped():
    assert np.array_equal(loaded(PIXELS[..., 0].astype(np.uint16) * 257)[0, 1], PIXELS[..., 0])


@pytest.mark.parametrize(
    ("array", "count"),
    [
        (NCHW, 1),
        (NCHW[0].astype(np.float64), 1),
        (PIXELS, 1),
        (NCHW.repeat(5, 0), 5),
        (np.stack([NCHW] * 2), 2),
        (np.stack([PIXELS] * 2), 2),
    ],
)
@pytest.mark.parametrize("file", ["a.npy", "a.npz"])
def test_arrays_are_fed_unchanged(array, count, file):
    np.save(file, array) if file == "a.npy" else np.savez(file, array)
    feeds = [sample.load() for sample in index(file)]
    assert len(feeds) == count
    assert all(np.array_equal(f["x"], NCHW) and f["x"].dtype == np.float32 for f in feeds)


def test_mean_and_std_apply_to_arrays_unless_they_look_normalized():
    model_input = image_input(mean=100, std=50)
    raw, normalized = index([NCHW, NCHW / 255], model_input)
    assert np.allclose(raw.load()["x"], (NCHW - 100.0) / 50)
    check_preprocessing([normalized, raw])
    check_preprocessing(index([NCHW / 255], image_input(mean=0.5, std=0.25)))
    with pytest.raises(QuantkitError, match="looks normalized already"):
        check_preprocessing([normalized])


def test_resize_short_needs_a_crop():
    with pytest.raises(QuantkitError, match="--resize center-crop"):
        check_preprocessing(index(write_images(), image_input(resize_short=9)))


def test_several_inputs_from_files_an_npz_or_python():
    inputs = [image_input(), image_input((1, 2), "ids", np.int64)]
    np.save("x.npy", NCHW)
    np.save("ids.npy", [[3, 4]])
    np.savez("both.npz", ids=[[3, 4]], x=NCHW)
    Path("dataset.txt").write_text("x,ids\nx.npy, ids.npy\nboth.npz 1\n")
    given = iter([{"x": NCHW, "ids": [3, 4]}, (NCHW, np.array([[3.0, 4.0]])), "both.npz"])
    feeds = [sample.load() for sample in index("dataset.txt", *inputs) + index(given, *inputs)]
    assert [feed["ids"].tolist() for feed in feeds] == [[[3, 4]]] * 5
    assert all(np.array_equal(feed["x"], NCHW) for feed in feeds)


@pytest.mark.parametrize(
    ("array", "model_input", "message"),
    [
        (np.zeros((5, 7)), image_input(), r"a\.npy: its shape \[5,7\] does not fit .*\[1,3,4,6\]"),
        (NCHW * np.nan, image_input(), r"a\.npy: it holds NaN"),
        (NCHW * 1e300, image_input(), "infinite"),
        (NCHW / 7, image_input(dtype=np.int64), "do not fit .* int64"),
        (np.array([{}]), image_input(), "not an array of numbers"),
        (np.zeros((0, 3, 4, 6)), image_input(), "does not fit"),
    ],
)
def test_a_bad_array_is_refused_by_name(array, model_input, message):
    np.save("a.npy", array)
    with pytest.raises(QuantkitError, match=message):
        index("a.npy", model_input)[0].load()


def test_the_users_function_replaces_preprocessing():
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("1 2 3")
    Path("reader.py").write_text("import numpy\ndef read(path): return numpy.loadtxt(path) * 2")
    [sample] = index("texts", image_input((1, 3), preprocess="reader:read"))
    assert sample.load()["x"].tolist() == [[2, 4, 6]]


def test_samples_are_streamed_in_order():
    started = []
    samples = Samples(index([np.full((1, 3, 4, 6), i) for i in range(40)]), Threads(2))
    for done, value in enumerate(samples.map(lambda f: started.append(1) or f["x"].max(), "")):
        assert value == done
        assert len(started) <= done + 4


WORDS = ["img", "/", "0.png", "*", "**", "[", "]", '"', "'", ",", ";", " ", "\t", "\n", "~", "\0"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([*WORDS, "path", "x", "#"]) | st.text(max_size=3), max_size=12))
def test_any_text_gives_samples_or_our_error(words):
    if not Path("img").exists():
        write_images(count=1)
    # Every line starts inside this folder, so that no pattern searches the whole disk.
    lines = "".join(words).replace("~", "~x").replace("..", "").splitlines()
    text = "\n".join(re.sub(r"^([\s\"']*)[/\\]+", r"\1", line) for line in lines)
    Path("list").write_bytes(text.encode(errors="replace"))
    with suppress(QuantkitError):
        assert all(sample.file.is_file() for sample in index("list"))


def test_a_header_puts_the_inputs_in_order():
    for name in "ab":
        np.save(f"{name}.npy", [ord(name)])
    Path("list.csv").write_text("second,first\nb.npy,a.npy")
    [sample] = index("list.csv", *(image_input((1,), name) for name in ("first", "second")))
    assert sample.load() == {"first": ord("a"), "second": ord("b")}


def test_a_folder_with_circular_links_and_hidden_files():
    write_images(count=2)
    for name in ("self", "again"):
        Path("img", name).symlink_to(".")
    Path("img/._0.png").write_text("a fork")
    assert [len(index(source)) for source in ("img", "img/**/*.png", "img/**")] == [2, 2, 2]


FEW_COLOURS = PIXELS // 128 * 255


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.gif", "P"), ("a.tif", "CMYK"), ("a.BMP", "RGB"), ("a.tga", "RGB")],
)
def test_images_in_any_mode(name, mode):
    Image.fromarray(FEW_COLOURS).convert(mode).save(name)
    actual = index(name, image_input(mean=0, std=1))[0].load()["x"]
    assert np.array_equal(actual[0].transpose(1, 2, 0), FEW_COLOURS)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save("a.png", exif=exif)
    assert np.array_equal(index("a.png", image_input(mean=0, std=1))[0].load()["x"], NCHW)


def test_16_bit_pixels_of_unclear_range_are_refused():
    with pytest.raises(QuantkitError, match="white level is unclear"):
        loaded(PIXELS[..., 0].astype(np.uint16))


@pytest.mark.parametrize("dtype", ["float16", ">f4", "float64", "longdouble"])
def test_features_in_either_layout_and_any_float_type(dtype):
    features = [np.arange(4.0 * length).reshape(1, 4, length) for length in (3, 4, 5)]
    stored = [array.transpose(0, 2, 1).astype(dtype) for array in features]
    for sample, wanted in zip(index(stored, image_input((1, 4, None))), features, strict=True):
        assert np.array_equal(sample.load()["x"], wanted)


def test_bad_samples_are_skipped_on_request_and_labels_stay_aligned():
    names = write_images(count=8)
    Path(names[1]).unlink()
    Path(names[4]).write_text("<html>")
    net = Net()
    net.op(
        "Flatten", net.op("GlobalAveragePool", net.op("Conv", net.x, np.eye(3)[..., None, None]))
    )
    answers = [
        np.asarray(Image.open(n)).mean((0, 1)).argmax() if i not in (1, 4) else 0
        for i, n in enumerate(names)
    ]
    Path("labels.txt").write_text("\n".join(map(str, ["The true classes", *answers])))
    with pytest.raises(QuantkitError, match=r"dataset\.txt:2: no such file"):
        quantkit.calibrate(net.save(), "dataset.txt")
    run = quantkit.calibrate(net.save(), "dataset.txt", skip_bad_samples=True, labels="labels.txt")
    assert [text.split(": ")[0] for text in run.report.skipped_samples] == [
        "dataset.txt:2",
        "dataset.txt:5",
    ]
    assert run.report.task.metrics[0].float_value == 100
    assert "dataset.txt:5" in (run.folder / "report.html").read_text()


def test_skipping_every_sample_is_an_error():
    with pytest.raises(QuantkitError, match=r"No sample could be read.*NaN"):
        quantkit.calibrate(
            plain_net().save(), np.full((2, 3, 12, 12), np.nan), skip_bad_samples=True
        )


def test_augmented_copies_follow_the_images_and_are_shifted_or_mirrored():
    write_images(count=2)
    samples = Samples(index("img", image_input((1, 3, 12, 12)))).augmented(2)
    first, _, *others = (sample.load()["x"] for sample in samples.items)
    assert len(others) == 4
    for other in others[::2]:
        assert not np.array_equal(first, other)
        assert np.isin(first[0, 0, 4:8, 4:8], other[0, 0]).all()
    assert len(Samples(index([NCHW])).augmented(2)) == 1
