"""The programs of the guides for PP-OCR and Whisper, on stand-ins for their models."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import soundfile
from nets import ROOT, plain_net
from PIL import Image, ImageDraw


def program(path):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/examples" / path)))


def stand_in(function, inputs, outputs=()):
    return SimpleNamespace(
        run=lambda _, feed: function(**feed),
        get_inputs=lambda: [SimpleNamespace(name=n, shape=shape) for n, shape in inputs.items()],
        get_outputs=lambda: [SimpleNamespace(name=name) for name in outputs],
    )


def test_a_receipt_is_read_by_rows():
    model = plain_net().model()
    onnx.helper.set_model_props(model, {"character": "b\ng\nr"})
    onnx.save(model, "rec.onnx")
    page = Image.new("RGB", (600, 1280), "white")
    for box, colour in [(20, 104), "red"], [(400, 100), "lime"], [(20, 900), "blue"]:
        ImageDraw.Draw(page).rectangle([*box, box[0] + 150, box[1] + 20], colour)
    page.save("page.png")

    def detect(x):
        assert x.shape == (1, 3, 640, 480)
        return [np.float32(x.min(axis=1, keepdims=True) < 0)]

    def recognize(x):
        """It reads the name of the colour twice, with a blank between."""
        assert x.shape == (1, 3, 48, 320)
        colour = 1 + x[0, :, 24, 80].argmax()
        return [np.eye(5)[[[0, colour, colour, 0, colour]]]]

    models = {"det": stand_in(detect, {"x": None}), "rec": stand_in(recognize, {"x": None})}
    ocr = program("ocr/read.py")
    assert ocr.read(models, Path("page.png")) == "rr\ngg\nbb"
    assert ocr.lines_found(["Total: 5\nCash", "x"], ["TOTAL:5|CASH|TAX", "CASH"]) == 50


@pytest.fixture
def whisper():
    tables = {"mel_filters": np.eye(201).tolist(), "prompt": [7, 8], "texts": ["Press", " 1", "."]}
    Path("tables.json").write_text(json.dumps(tables))
    soundfile.write("tone.wav", np.sin(2 * np.pi * 2000 * np.arange(4000) / 8000) / 2, 8000)
    return program("whisper/transcribe.py")


def test_the_decoder_gets_its_own_tokens_and_cache(whisper):
    steps = []

    def encode(mel):
        assert mel.shape == (1, 201, 100)
        assert mel[0, :, 25].argmax() == 2000 * 400 / 16000
        return [mel]

    def decode(token, position, audio_keys, cache_keys):
        steps.append((token.item(), position.item(), cache_keys.max()))
        return [np.eye(9)[[[max(position.item() - 1, 0)]]], cache_keys + 1]

    models = {
        "encoder": stand_in(encode, {"mel": [1, 201, 100]}, ["audio_keys"]),
        "decoder": stand_in(decode, {"token": [1, 1], "cache_keys": [1, 1, 16]}),
    }
    assert whisper.transcribe(models, Path("tone.wav")) == "press one"
    assert steps == [(7, 0, 0), (8, 1, 1), (0, 2, 2), (1, 3, 3), (2, 4, 4)]


def test_a_recording_is_not_cut_in_silence(whisper):
    with pytest.raises(ValueError, match=r"tone\.wav is longer than the encoder's 0\.25 seconds"):
        whisper.log_mel("tone.wav", frames=25)
