"""Videos, animations and the pages of a TIFF, as samples."""

import sys
from pathlib import Path

import av
import numpy as np
import pytest
from media_files import number_of, numbered, tone, write_sound, write_video
from nets import Net, write_images
from PIL import Image

from quantkit import QuantkitError
from quantkit.data import frames, videos
from quantkit.data.datasets import Datasets, class_folders
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.errors import Capacity
from quantkit.graph.network import Network
from quantkit.loading.inputs import describe_inputs
from quantkit.loading.samples import read_samples
from quantkit.recipe import Preprocessing, Recipe
from quantkit.tasks.labels import read_texts

PICTURES = [numbered(number) for number in range(400)]


@pytest.fixture(autouse=True)
def fewer_frames(monkeypatch):
    monkeypatch.setattr(frames, "VIDEO_FRAMES", 40)


def index(dataset, channels=3, in_sequence=False, **options):
    options = Preprocessing(mean=0, std=1, layout="nhwc", **options)
    model_input = Input("x", np.dtype("f"), (1, 48, 64, channels), options)
    return Indexer([model_input], Path(), in_sequence=in_sequence).index(Path(dataset))


def numbers(samples):
    return [number_of(sample.load()["x"][0]) for sample in samples]


def write_pictures(path, pictures):
    first, *others = map(Image.fromarray, pictures)
    first.save(path, save_all=True, append_images=others)
    return path


def cut_off(path, share):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: int(share * len(content))])


@pytest.mark.parametrize("name", ["a.mp4", "a.MKV", "a.ts", "a.avi", "a.flv"])
def test_frames_come_from_the_whole_length(name):
    samples = index(write_video(name, PICTURES))
    assert numbers(samples) == list(range(5, 400, 10))
    assert samples[1].short_name == f"{name}[15]"


def test_key_frames_spare_the_decoding_of_others():
    found = numbers(index(write_video("a.mp4", PICTURES, key_every=8)))
    assert len(found) == 40
    assert all(number % 8 == 0 for number in found)


def test_the_frames_between_are_not_decoded(monkeypatch):
    monkeypatch.setattr(frames, "VIDEO_FRAMES", 2)
    with av.open(write_video("a.mp4", PICTURES)) as video:
        places = [packet.pos for packet in video.demux() if packet.size]
    content = bytearray(Path("a.mp4").read_bytes())
    content[places[150] : places[250]] = b"\xff" * (places[250] - places[150])
    Path("a.mp4").write_bytes(content)
    assert numbers(index("a.mp4")) == [100, 300]
    monkeypatch.setattr(frames, "VIDEO_FRAMES", 40)
    with pytest.raises(QuantkitError, match=r"a.mp4: it is damaged"):
        index("a.mp4")


def test_a_short_video_gives_all_frames_and_a_stream_its_first():
    assert numbers(index(write_video("a.webm", PICTURES[:3], "libvpx"))) == [0, 1, 2]
    assert numbers(index(write_video("a.mp4", PICTURES), in_sequence=True)) == list(range(40))


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_frame_is_turned_upright(turns):
    stored = np.ascontiguousarray(np.rot90(numbered(11), -turns))
    assert numbers(index(write_video("a.mov", [stored], rotation=90 * turns))) == [11]


def test_videos_share_the_frames_and_give_them_their_labels():
    for name in ("day", "night"):
        write_video(f"all/{name}/a.mp4", PICTURES[:100])
    samples = index("all")
    assert list(read_texts(Path("all"), samples).values()) == ["day"] * 20 + ["night"] * 20


def test_held_out_frames_and_those_of_the_search_are_stretches():
    net = Net((1, 48, 64, 3))
    net.op("Relu", net.x)
    network, recipe = Network.of(net.model()), Recipe(mean=0, std=1)
    datasets = Datasets(Path(write_video("a.mp4", PICTURES[:40])))
    found = read_samples(network, describe_inputs(network, recipe), datasets, recipe, Path())
    assert numbers(found.report.items) == [17, 18, 19, 20, 21]
    validation, fitting = found.calibration.hold_out(4)
    assert numbers(validation.items) == [15, 16, 22, 23]
    assert numbers(fitting.items) == [*range(15), *range(24, 40)]


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi", "a.flv"])
@pytest.mark.parametrize("share", [0, 0.65])
def test_a_video_that_is_cut_off_is_named(name, share):
    write_video(name, PICTURES[:200], **({"movflags": "faststart"} if "fast" in name else {}))
    cut_off(name, share)
    with pytest.raises(QuantkitError, match=f"^{name}: it is (damaged|cut off)"):
        index(name)


def test_a_playlist_opens_no_other_file():
    write_video("a.mp4", PICTURES[:2])
    Path("b.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(QuantkitError, match=r"b.mp4: it is damaged, or no video"):
        index("b.mp4")


def test_a_video_has_a_limit_and_needs_its_library(monkeypatch):
    write_video("a.mp4", PICTURES[:2])
    monkeypatch.setattr(videos, "VIDEO_BYTES", Capacity(100, "bytes", ""))
    with pytest.raises(QuantkitError, match=r"a.mp4: it has more than 100 bytes"):
        index("a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(QuantkitError, match=r"a.mp4: a video needs PyAV. Run `pip install av`"):
        index("a.mp4")


def test_a_video_or_a_sound_among_images_changes_nothing():
    names = [*write_images("all/a", 1), *write_images("all/b", 1)]
    write_video("all/clip.mp4", PICTURES[:2])
    write_sound("all/a/note.wav", tone(440, 0.1))
    assert [sample.name for sample in index("all")] == names
    assert class_folders(Path("all")) == ["a", "b"]
    Path("list.csv").write_text("source,file,label\nall/clip.mp4,all/a/0.png,cat\n")
    [sample] = index("list.csv")
    assert (sample.short_name, sample.label) == ("0.png", "cat")
    assert list(read_texts(Path("list.csv"), [sample]).values()) == ["cat"]


@pytest.mark.parametrize("suffix", ["tiff", "gif", "png", "webp"])
def test_each_page_or_frame_is_a_sample(suffix):
    assert numbers(index(write_pictures(f"a.{suffix}", PICTURES[:5]))) == [0, 1, 2, 3, 4]
    cut_off(f"a.{suffix}", 0.9)
    with pytest.raises(QuantkitError, match=f"^a.{suffix}.*cannot be read as an image"):
        numbers(index(f"a.{suffix}"))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_tiff_that_is_cut_off_between_pages_is_named():
    with Image.open(write_pictures("a.tif", PICTURES[:5])) as file:
        file.seek(2)
        end = file.tag_v2.next
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:end])
    with pytest.raises(QuantkitError, match=r"a.tif.*cut off after 3 pages"):
        numbers(index("a.tif"))


def test_pages_of_16_bits_are_scaled_by_their_white_level():
    write_pictures("a.tif", [np.full((48, 64), level, np.uint16) for level in (0, 819, 4095)])
    with pytest.raises(QuantkitError, match="--white-level"):
        index("a.tif", 1)
    samples = index("a.tif", 1, white_level=4095)
    assert [sample.load()["x"].max() for sample in samples] == [0, 51, 255]


def test_among_single_images_no_frame_is_dropped_in_silence(caplog):
    write_images("all", 2)
    write_pictures("all/a.gif", PICTURES[7:10])
    assert numbers(index("all")[2:]) == [7]
    assert "Only the first frame is taken of 1 animation" in caplog.text
    write_pictures("all/b.tif", PICTURES[:2])
    with pytest.raises(QuantkitError, match=r"b.tif: it has 2 pages"):
        numbers(index("all"))


def test_the_boxes_of_a_file_are_not_given_to_each_of_its_pages():
    net = Net((1, 3, 32, 32))
    head = net.op("Reshape", net.conv(net.x, 3, 6, strides=[4, 4]), [1, 6, 64])
    net.op("Mul", net.op("Sigmoid", head), np.array([32.0, 32, 32, 32, 1, 1])[:, None])
    write_pictures("a.tif", PICTURES[:3])
    Path("a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(QuantkitError, match=r"a\.tif: gives several clips or frames"):
        net.calibrate(feeds="a.tif", task="yolov8", preset="yolo")
