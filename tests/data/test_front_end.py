"""The audio front end gives the values of the projects that it follows, or says why it cannot."""

from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.signal

from quantkit import QuantkitError
from quantkit.data.audio_inputs import with_audio
from quantkit.data.front_end import features
from quantkit.data.inputs import Input
from quantkit.recipe import Preprocessing, Recipe
from quantkit.recipe.audio import Audio
from quantkit.recipe.files import read_recipe, recipe_text, resolve
from quantkit.recipe.registry import AUDIO_PRESETS

# `benchmarks/front_ends.py --store` wrote it, with Whisper's, Kaldi's and MLPerf Tiny's own code.
THEIRS = dict(np.load(Path(__file__).with_name("front_ends.npz")))
SIGNAL = THEIRS["signal"] / 32768
FRAMED = {"sample_rate": 16000, "frame_length": 400, "hop_length": 160}


def fitted(shape, preset=None, **keys):
    model_input = Input("x", np.dtype("f"), shape, Preprocessing())
    return with_audio(model_input, Audio(**AUDIO_PRESETS.get(preset, {}) | keys))


def computed(*arguments, **keys):
    audio = fitted(*arguments, **keys).options.audio
    return features(np.pad(SIGNAL, (0, audio.clip_length))[: audio.clip_length], audio)


def test_whisper():
    actual = computed((1, 80, 3000), "whisper")[:, THEIRS["frames"]]
    assert actual == pytest.approx(THEIRS["whisper"], abs=1e-4)


def test_kaldi():
    assert computed((1, 13, 80), "kaldi-fbank") == pytest.approx(THEIRS["kaldi"], abs=1e-3)


def test_mlperf_tiny():
    assert computed((1, 49, 10, 1), "mlperf-kws") == pytest.approx(THEIRS["mlperf"], abs=1e-3)


@pytest.mark.parametrize(("window", "name"), [("hamming", "hamming"), ("rectangular", "boxcar")])
def test_a_spectrogram_is_scipys(window, name):
    keys = {"window": window, "padding": "zeros", "fft_length": 512, "power": 1, "log": "none"}
    weights = scipy.signal.get_window(name, 400)
    expected = scipy.signal.stft(SIGNAL, 1, weights, 400, 240, 512, padded=False)[2] * weights.sum()
    assert computed((1, 257, 16), **FRAMED, **keys) == pytest.approx(abs(expected), abs=1e-9)


def test_the_usual_dct_is_scipys_and_each_value_may_have_a_mean():
    bands = computed((1, 13, 20), **FRAMED, mel_bands=20)
    actual = computed((1, 13, 3), **FRAMED, mel_bands=20, coefficients=3, mean="1,2,3", std=2)
    assert actual == pytest.approx((scipy.fft.dct(bands, norm="ortho")[:, :3] - [1, 2, 3]) / 2)


@pytest.mark.parametrize(
    ("shape", "preset", "keys", "length", "order", "resolved"),
    [
        ((None, 80, 2000), "whisper", {}, 320000, "frames-last", (1, 80, 2000)),
        ((1, 1, 98, 80), "kaldi-fbank", {}, 15920, "frames-first", (1, 1, 98, 80)),
        ((1, 80, 80), "kaldi-fbank", {"order": "frames-last"}, 13040, "frames-last", (1, 80, 80)),
        ((1, None, 80), "kaldi-fbank", {"clip_length": 800}, 800, "frames-first", (1, 3, 80)),
        ((1, 1, 80), "kaldi-fbank", {}, 400, "frames-first", (1, 1, 80)),
        ((1, 490), "mlperf-kws", {}, 16000, "frames-first", (1, 490)),
        ((1, 1, 576), None, {"sample_rate": 8000}, 576, "frames-first", (1, 1, 576)),
    ],
)
def test_the_input_shows_the_length_and_the_order(shape, preset, keys, length, order, resolved):
    found = fitted(shape, preset, **keys)
    audio = found.options.audio
    assert (audio.clip_length, audio.order, found.shape) == (length, order, resolved)
    assert computed(shape, preset, **keys).size == np.prod(resolved)


@pytest.mark.parametrize(
    ("shape", "preset", "keys", "cause"),
    [
        ((1, 128, 3000), "whisper", {}, "gives 80 values a frame"),
        ((1, 80, 80), "kaldi-fbank", {}, "unclear which axis"),
        ((1, None, 80), "kaldi-fbank", {}, "does not have a fixed length"),
        ((1, 50, 10), "mlperf-kws", {}, "has 49 frames of 10 values"),
        ((1, 100), "kaldi-fbank", {}, "does not fit"),
        ((1, 7), "kaldi-fbank", {}, "does not fit"),
        ((1, 1), None, {"sample_rate": 8000}, "does not fit"),
        ((1, 2, 800), None, {"sample_rate": 8000}, "gives one waveform"),
        ((1, 800), None, {}, "needs the model's rate"),
        ((1, 800), None, {"sample_rate": 8000, "mel_bands": 40}, "nothing without frame-length"),
        ((1, 800), None, {"sample_rate": 8000, "context": 800}, "leaves no new samples"),
        ((1, 49, 10), "mlperf-kws", {"sample_rate": 4000}, "at most half of sample-rate"),
        ((1, 49, 10), "mlperf-kws", {"frame_length": 640}, "fft-length must be at least"),
        ((1, 49, 10), "mlperf-kws", {"mean": "1,2"}, "one value, or 10"),
        ((1, 80, 10**6), "whisper", {}, "more than 16,777,216 samples"),
        ((1, 80, 10**6), "whisper", {"hop_length": 1}, "values in its frames"),
    ],
)
def test_a_description_that_cannot_be_right_is_refused(shape, preset, keys, cause):
    with pytest.raises(QuantkitError, match=cause):
        fitted(shape, preset, **keys)


def test_flags_and_recipes_spell_the_same_description():
    Path("r.toml").write_text("[audio]\nsample-rate = 8000\nremove-dc = true\nmean = [1, -2]\n")
    recipe = read_recipe(Path("r.toml"))
    assert recipe.audio == Recipe(audio=["Sample-Rate=8000, mean=1,-2", "remove_dc=true"]).audio
    assert "sample-rate = 8000" in recipe_text(recipe, Path())
    merged = resolve({"audio": "sample-rate=16000", "model": "m.onnx"}, recipe).audio
    assert (merged.sample_rate, merged.remove_dc) == (16000, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"audio": "mel-band=40"}, "unknown option 'audio.mel-band'. Did you mean 'mel-bands'"),
        ({"inputs": {"x": {"audio": {"hop": 1}}}}, "unknown option.*hop-length"),
        ({"audio": "window=kaiser"}, "'audio.window' cannot be 'kaiser'"),
        ({"audio": {"gain": True}}, "'gain' cannot be true or false"),
    ],
)
def test_a_wrong_key_is_named(options, cause):
    with pytest.raises(QuantkitError, match=cause):
        Recipe(**options)
