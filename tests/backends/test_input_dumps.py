"""`compare` names the mistake of a firmware's own preprocessing."""

import shutil
from pathlib import Path

import mock_device
import numpy as np
import pytest
import soundfile
from examples import run_example
from nets import ROOT, Net, plain_net
from PIL import Image
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.cli.commands import app
from quantkit.data.front_end import features
from quantkit.run.export_file import read_contract

pytest.importorskip("ai_edge_litert")
WIDTH, HEIGHT = 50, 48
MEAN, STD = np.array([123.7, 116.3, 103.5]), np.array([58.4, 57.1, 57.4])
PHOTOS = [ROOT / f"calibration/images/00{index}.jpg" for index in range(4)]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("exports"))
        mock_device.use(patch)
        model = plain_net((1, 3, HEIGHT, WIDTH)).save()
        options = {"resize": "letterbox", "pad_value": 114, "effort": "fast", "no_report": True}
        for target, name, mean, std in [
            ("tflite", "tflite", MEAN, STD),
            ("rv1106", "rknn", 0, 255),
        ]:
            normalization = {"mean": np.ravel(mean).tolist(), "std": np.ravel(std).tolist()}
            run = quantkit.calibrate(
                model, PHOTOS, target=target, out=name, **options, **normalization
            )
            quantkit.export(run, name)
    return folder


@pytest.fixture
def run(exports):
    return exports / "tflite"


def raw_of(export):
    [port] = read_contract(export).inputs
    return port, np.fromfile(export / port.raw_file, "i2" if port.audio else "u1").reshape(
        port.raw_shape
    )


def letterbox(picture, fill=114, method=Image.BILINEAR, share=0.5):
    height = round(picture.shape[0] * WIDTH / picture.shape[1])
    top = int((HEIGHT - height) * share)
    resized = np.asarray(Image.fromarray(picture).resize((WIDTH, height), method), float)
    return np.pad(resized, [(top, HEIGHT - height - top), (0, 0), (0, 0)], constant_values=fill)


def opencv_letterbox(picture):
    """Pillow's affine transform mixes four pixels, as OpenCV does."""
    height, width, _ = picture.shape
    size = WIDTH, round(height * WIDTH / width)
    small = Image.fromarray(picture).transform(
        size, Image.EXTENT, (0, 0, width, height), Image.BILINEAR
    )
    return letterbox(np.asarray(small))


def stretched(picture):
    return np.asarray(Image.fromarray(picture).resize((WIDTH, HEIGHT), Image.BILINEAR))


def normalized(pixels):
    return (pixels - MEAN) / STD


def long_rows(numbers):
    return np.pad(numbers, [(0, 0), (0, 14), (0, 0)])


def zeros_around(picture):
    return np.nan_to_num(normalized(letterbox(picture, np.nan)))


def compared(run, numbers, file="input_0.bin"):
    Path("dumps").mkdir(exist_ok=True)
    numbers.tofile(f"dumps/{file}", sep=" " if file.endswith("txt") else "")
    return quantkit.compare(run, "dumps")


def quantizer(port):
    return lambda x: (np.rint(x / port.scale) + port.zero_point).clip(-128, 127).astype(np.int8)


# The kinds, some words of the cause, and the buffer of a picture `p` with the quantizer `q`.
MISTAKES = [
    ("swapped-colours", "swapped", lambda p, q: q(normalized(letterbox(p[..., ::-1])))),
    ("resize", "by stretch, not by letterbox", lambda p, q: q(normalized(stretched(p)))),
    ("resize", "letterbox-top-left", lambda p, q: q(normalized(letterbox(p, share=0)))),
    (
        "interpolation",
        "unknown filter",
        lambda p, q: q(normalized(letterbox(p, method=Image.HAMMING))),
    ),
    ("interpolation", "OpenCV", lambda p, q: q(normalized(opencv_letterbox(p)))),
    ("interpolation", "nearest", lambda p, q: q(normalized(letterbox(p, method=Image.NEAREST)))),
    ("padding", "level 0, not", lambda p, q: q(normalized(letterbox(p, 0)))),
    ("padding", "zeros after", lambda p, q: q(zeros_around(p))),
    ("normalization-missing", "is not normalized", lambda p, q: q(letterbox(p))),
    ("normalization-missing", "only divided", lambda p, q: q(letterbox(p) / 255)),
    ("normalization-missing", "themselves", lambda p, q: letterbox(p).astype(np.uint8)),
    ("normalized-twice", "twice", lambda p, q: q(normalized(normalized(letterbox(p))))),
    ("normalized-twice", "by 255", lambda p, q: q(normalized(letterbox(p) / 255))),
    ("other-normalization", "(pixel - 127.", lambda p, q: q(letterbox(p) / 127.5 - 1)),
    ("signedness", "128", lambda p, q: q(normalized(letterbox(p))) ^ np.int8(-128)),
    ("not-quantized", "cast", lambda p, q: normalized(letterbox(p)).astype(np.int8)),
    ("layout", "plane", lambda p, q: q(normalized(letterbox(p))).transpose(2, 0, 1)),
    ("layout", "of 4", lambda p, q: np.pad(q(normalized(letterbox(p))), [(0, 0), (0, 0), (0, 1)])),
    (
        "padded-row",
        "192 values apart, not 150",
        lambda p, q: long_rows(q(normalized(letterbox(p)))),
    ),
    ("padded-row", "192", lambda p, q: long_rows(q(normalized(letterbox(p)))).ravel()[:7200]),
    (
        "swapped-colours resize interpolation padded-row normalization-missing",
        "",
        lambda p, q: long_rows(q(letterbox(p[..., ::-1], method=Image.NEAREST, share=0) / 255)),
    ),
    ("constant-input", "never written", lambda p, q: np.zeros(7200, np.int8)),
    ("other-input", "another sample", lambda p, q: q(normalized(letterbox(p[::-1, ::-1])))),
    ("other-input", "", lambda p, q: q(np.random.default_rng(0).normal(size=7200))),
]


@pytest.mark.parametrize(("kinds", "words", "firmware"), MISTAKES)
def test_a_wrong_input_fails_with_its_cause(run, kinds, words, firmware):
    port, picture = raw_of(run / "tflite")
    result = compared(run, firmware(picture, quantizer(port)))
    assert (bool(result), [each.kind for each in result.findings]) == (False, kinds.split())
    assert words in result.findings[0].cause


def test_a_model_with_its_normalization_built_in_must_get_pixels(exports):
    pixels = letterbox(raw_of(exports / "rknn/rknn")[1])
    assert compared(exports / "rknn", pixels.astype(np.uint8))
    [finding] = compared(exports / "rknn", (pixels / 255).astype(np.uint8)).findings
    assert finding.kind == "normalized-twice"


def test_a_right_input_passes_alone_and_beside_the_outputs_of_either_sample(run):
    port, picture = raw_of(run / "tflite")
    values = normalized(letterbox(picture))
    assert compared(run, quantizer(port)(values - port.scale / 2), "input_0.txt")  # It rounds down.
    shutil.rmtree("dumps")
    assert compared(run, values.astype(np.float32)).summary.endswith("No output was judged.")

    shutil.copytree(run / "tflite", "own")
    shutil.copy("own/golden/raw/input_0.bin", "own/golden")
    for export in (run / "tflite", "own"):
        run_example(export, dumps="dumps", min_db=-np.inf)
        result = compared(run, quantizer(port)(values))
        assert result
        assert (result.samples, "input is right" in result.summary) == (4, True)
    np.fromfile("dumps/output_0.bin", np.int8)[::-1].tofile("dumps/output_0.bin")
    assert not quantkit.compare(run, "dumps")


def test_what_cannot_be_judged_is_refused(run):
    golden = np.fromfile(run / "tflite/golden/input_0.bin", np.int8)
    with pytest.raises(QuantkitError, match="no input that was made of a `raw_file`"):
        compared(run, golden)
    with pytest.raises(QuantkitError, match="7199 bytes, but the input 'x'"):
        compared(run, golden[1:])
    golden[::-1].tofile("dumps/input_0.bin")
    assert CliRunner().invoke(app, ["compare", str(run), "dumps"]).exit_code == 1
    shutil.copytree(run, "run")
    Path("run/tflite/golden/raw/sample_0.bin").write_bytes(b"")
    with pytest.raises(QuantkitError, match=r"sample_0\.bin was changed"):
        quantkit.compare("run", "dumps")


def test_the_key_of_a_wrong_front_end_is_named():
    net = Net((1, 49, 10))
    net.op("MatMul", net.x, net.weights(10, 4), out="y")
    soundfile.write("a.wav", np.random.default_rng(0).normal(0, 0.1, 32000), 16000)
    options = {"preset": "mlperf-kws", "target": "tflite", "no_report": True}
    run = net.calibrate(feeds=["a.wav"], **options)
    quantkit.export(run, "tflite")
    port, sound = raw_of(run.folder / "tflite")

    def with_keys(**keys):
        values = features(sound / 32768, port.audio.model_copy(update=keys))
        return compared(run, port.to_device(values))

    assert with_keys()
    assert "has power=2, not power=1" in with_keys(power=2).findings[0].cause
    assert "order=frames-last" in with_keys(order="frames-last").findings[0].cause
