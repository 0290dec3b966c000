"""Recordings as people have them: their clips, their labels, their damage, and their export."""

import json
import pickle
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from media_files import spotter, tone, voice_detector, write_sound, write_words
from nets import Net, write_images
from scipy.signal import resample_poly

import quantkit
from quantkit import QuantkitError
from quantkit.data.audio_inputs import with_audio
from quantkit.data.datasets import Datasets
from quantkit.data.front_end import features
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.graph.network import Network
from quantkit.loading.inputs import describe_inputs
from quantkit.loading.samples import read_samples
from quantkit.recipe import Preprocessing, Recipe
from quantkit.recipe.audio import Audio
from quantkit.report.measure.looks import look_at
from quantkit.report.measure.samples import sample_counts

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 100_000).astype("f")


def index(path, length=4000, dtype="f", **keys):
    model_input = Input("x", np.dtype(dtype), (1, length), Preprocessing())
    model_input = with_audio(model_input, Audio(**keys)) if keys else model_input
    return Indexer([model_input], Path()).index(Path(path))


def clips(path, *arguments, **keys):
    samples = index(path, *arguments, **{"sample_rate": 16000} | keys)
    return np.concatenate([sample.load()["x"] for sample in samples])


def split(model, dataset, evaluation=None, **options):
    network, recipe = Network.of(model), Recipe(**options)
    inputs = describe_inputs(network, recipe)
    return read_samples(network, inputs, Datasets(Path(dataset), evaluation), recipe, Path())


@pytest.mark.parametrize(
    ("name", "rate", "settings", "tolerance"),
    [
        ("a.wav", 16000, {"subtype": "PCM_U8"}, 0.01),
        ("a.WAV", 8000, {"subtype": "ULAW"}, 0.02),
        ("a.wav", 44100, {"subtype": "PCM_24", "format": "WAVEX"}, 0.002),
        ("a.wav", 22050, {"subtype": "FLOAT", "format": "RF64"}, 0.002),
        ("a.flac", 96000, {}, 0.002),
        ("a.ogg", 44100, {}, 0.03),
        ("a.opus", 48000, {"format": "OGG", "subtype": "OPUS"}, 0.05),
    ],
)
def test_any_rate_depth_and_channels_give_the_same_sound(name, rate, settings, tolerance):
    write_sound(name, np.outer(tone(440, 1, rate), [1.5, 0.5]), rate, **settings)
    assert abs(clips(name).ravel() - tone(440))[400:-400].max() < tolerance


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 48000])
def test_clips_are_pieces_of_the_whole_recording_resampled(rate):
    write_sound("a.wav", NOISE[:rate], rate, subtype="FLOAT")
    actual = clips("a.wav", 1000).ravel()
    assert abs(actual - resample_poly(NOISE[:rate], 16000, rate)).max() < 1e-5


def test_the_last_clips_of_an_ogg_are_not_shifted():
    write_sound("a.ogg", tone(127, 7.3, 44100), 44100)
    actual = clips("a.ogg", 32193, sample_rate=44100).ravel()
    assert abs(actual - soundfile.read("a.ogg")[0]).max() < 1e-6


def test_an_encoding_that_allows_no_seek_is_named():
    with pytest.raises(QuantkitError, match=r"a.wav: its encoding is GSM610.*PCM"):
        clips(write_sound("a.wav", NOISE[:800], 8000, subtype="GSM610"))


def test_a_clip_decodes_only_its_own_part(monkeypatch):
    write_sound("a.flac", NOISE, 48000)
    samples, counts, read = index("a.flac", 1000, sample_rate=16000), [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda *a, **k: counts.append(a[1]) or read(*a, **k)
    )
    clip = pickle.loads(pickle.dumps(samples[20]))  # as a worker gets it
    assert clip.load()["x"].any()
    assert clip.digest() != samples[21].digest()
    assert 3000 <= max(counts) < 3100


@pytest.mark.parametrize(("length", "count"), [(1, 1), (4000, 1), (5999, 1), (6000, 2)])
def test_zeros_fill_the_last_clip_and_a_short_rest_is_left_out(length, count):
    write_sound("a.wav", NOISE[:length], subtype="FLOAT")
    assert np.array_equal(clips("a.wav").ravel(), np.pad(NOISE[:length], (0, 4000))[: 4000 * count])


def test_an_int16_input_gets_the_files_integers():
    integers = np.int16(NOISE[:4000] * 65535)
    assert np.array_equal(clips(write_sound("a.wav", integers), dtype="i2")[0], integers)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "rf64.wav"])
@pytest.mark.parametrize("share", [0, 0.0002, 0.7])
def test_a_file_that_is_cut_off_is_named(name, share):
    write_sound(name, NOISE, format="RF64" if name == "rf64.wav" else None)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(QuantkitError, match=f"^{name}: .*(cut off|damaged|missing|no sound)"):
        index(name, sample_rate=16000)


@pytest.mark.parametrize("name", ["a.flac", "a.ogg"])
def test_damage_in_the_middle_is_named(name):
    content = bytearray(Path(write_sound(name, NOISE)).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 500] = bytes(500)
    Path(name).write_bytes(content)
    with pytest.raises(QuantkitError, match=f"^{name}.*(damaged|missing)"):
        clips(name)


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    content = bytearray(Path(write_sound("a.wav", NOISE)).read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", 0x7FFFF000)
    Path("a.wav").write_bytes(content)
    assert len(clips("a.wav")) == 25


@pytest.mark.parametrize(
    ("values", "rate", "cause"),
    [
        ([], 16000, "holds no sound"),
        ([0, np.nan], 16000, "holds NaN"),
        ([0, 20000], 16000, "floats should go from -1 to 1"),
        (np.zeros((1, 65)), 16000, "more than 64 channels"),
        ([0], 800_000, "more than 768,000 samples a second"),
        (NOISE, 1, "more than 86,400 seconds"),
    ],
)
def test_unusable_recordings_are_refused(values, rate, cause):
    write_sound("a.wav", np.float32(values), rate, subtype="FLOAT")
    with pytest.raises(QuantkitError, match=f"^a.wav: .*{cause}"):
        clips("a.wav")


def test_a_plain_waveform_takes_the_recordings_rate_and_says_so(caplog):
    write_sound("calls/a.wav", NOISE[:16000], 8000)
    run = quantkit.calibrate(
        spotter(shape=(1, 4000)).save(), "calls", effort="fast", no_report=True
    )
    assert "sample-rate=8000 for 'x', taken from the recordings" in caplog.text
    assert run.recipe.audio.sample_rate == 8000
    write_sound("calls/b.wav", NOISE[:16000], 16000)
    with pytest.raises(QuantkitError, match=r"b.wav: it has 16000 samples a second.*--audio"):
        index("calls")
    with pytest.raises(QuantkitError, match=r"unclear what input 'x' .* takes.*mlperf-kws"):
        index("calls", 490)


def test_the_front_end_decides_which_files_of_a_folder_count():
    write_images("all", 2)
    write_sound("all/a.wav", NOISE[:4000])
    assert [each.short_name for each in index("all", sample_rate=16000)] == ["a.wav"]


@pytest.mark.parametrize("options", [{}, {"max_samples": 20}, {"holdout": 7}])
def test_the_clips_of_a_recording_stay_on_one_side(options):
    write_words("words", "ab", 20, seconds=1.25)
    found = split(spotter(shape=(1, 4000)).model(), "words", audio="sample-rate=16000", **options)
    held_out, others = ({s.file for s in part.items} for part in (found.report, found.calibration))
    assert len(found.report) == options.get("holdout", 12)
    assert others
    assert held_out.isdisjoint(others)


def test_a_stated_holdout_takes_the_clips_that_the_default_took():
    write_words("words", "ab", 20, seconds=1.25)
    model, options = spotter(shape=(1, 4000)).model(), {"audio": "sample-rate=16000"}
    first = split(model, "words", max_samples=9, **options).report
    again = split(model, "words", max_samples=9, holdout=len(first), **options).report
    assert [each.name for each in again.items] == [each.name for each in first.items]


def test_an_mp3_in_a_folder_is_not_left_out_in_silence():
    write_sound("all/a.wav", NOISE[:4000])
    write_sound("all/b.mp3", NOISE[:4000])
    with pytest.raises(QuantkitError, match=r"b\.mp3: its format is MP3"):
        index("all", sample_rate=16000)


def test_one_transcript_for_several_clips_is_refused():
    net = Net((1, 49, 10))
    net.op("Softmax", net.op("MatMul", net.x, net.weights(10, 3)))
    Path("letters.txt").write_text("a\nb\n")
    write_sound("short.wav", NOISE[:16000])
    write_sound("long.wav", NOISE[:32000])
    options = {"preset": "mlperf-kws", "task": "ctc", "names": "letters.txt"}
    assert net.calibrate(feeds=[["short.wav", "ab"]], **options).report.task.against == "labels"
    with pytest.raises(QuantkitError, match=r"long\.wav: gives several clips"):
        net.calibrate(feeds=[["long.wav", "ab"]], **options)


def test_compare_and_what_if_take_the_recordings_of_val_and_not_its_images():
    for subset in ("train", "val"):
        write_words(f"words/{subset}", "abc", 3)
    write_images("words/val/a", 1)
    run = spotter().calibrate(feeds="words", preset="mlperf-kws")
    assert quantkit.compare(run).samples == run.what_if(keep_float="*").samples == 3


def test_the_largest_holdout_leaves_a_clip_to_calibrate_on():
    write_words("words", "ab", 5, seconds=0.5)
    found = split(spotter(shape=(1, 4000)).model(), "words", audio="sample-rate=16000", holdout=9)
    assert (len(found.report), len(found.calibration)) == (9, 1)


def test_each_recording_is_a_sequence_with_a_context_and_the_rate():
    for name in "ab":
        write_sound(f"calls/{name}.wav", NOISE[:1536], subtype="FLOAT")
    options = {"input_shape": "input=1,576", "feedback": "state=stateN"}
    audio = "sample-rate=16000,context=64,rate-input=sr"
    steps = split(voice_detector(), "calls", audio=audio, **options).listed
    feeds = [step.load() for step in steps]
    assert [step.step for step in steps] == [0, 1, 2] * 2
    assert np.array_equal(feeds[0]["input"][0], np.pad(NOISE[:512], (64, 0)))
    assert np.array_equal(feeds[1]["input"][0], NOISE[448:1024])
    assert [feed["state"].any() for feed in feeds] == [False, True, True] * 2
    assert feeds[2]["sr"] == 16000


def test_the_frames_of_a_stream_go_on_from_step_to_step():
    net = spotter(shape=(1, 2, 80))
    net.op("Identity", net.input("state", (1,)), out="next")
    write_sound("a.wav", NOISE[:960], subtype="FLOAT")
    steps = split(
        net.model("y", "next"), "a.wav", preset="kaldi-fbank", feedback="state=next"
    ).listed
    audio = steps[0].parts[0].model_input.options.audio.model_copy(update={"clip_length": 1200})
    actual = np.concatenate([step.load()["x"][0] for step in steps])
    assert actual == pytest.approx(features(np.pad(NOISE[:960], (240, 0)), audio))


@pytest.mark.parametrize(("evaluation", "shared"), [("b.wav", 0), ("a.wav", 5)])
def test_silence_in_two_recordings_is_no_shared_sample(evaluation, shared):
    for number, name in enumerate(["a.wav", "b.wav"]):
        write_sound(name, np.pad(NOISE[number:][:16000], (4000, 0)))
    found = split(
        spotter(shape=(1, 4000)).model(), "a.wav", Path(evaluation), audio="sample-rate=16000"
    )
    assert sample_counts(found, [], False, look_at(found.calibration)).shared == shared


def test_class_folders_give_labels_and_the_export_describes_the_front_end():
    write_words("words/train", "abc", 9)
    write_words("words/val", "abc", 6, seconds=2, seed=1)
    model = spotter().model()
    train = split(model, "words", preset="mlperf-kws").calibration.items
    means = np.reshape([each.load()["x"] for each in train], (3, 3, 490)).mean(axis=1)
    weights = np.linalg.pinv(means).astype("f") * 5  # Each class's mean gets its own score.
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "c0"))
    run = quantkit.calibrate(model, "words", preset="mlperf-kws", target="tflite", effort="fast")
    assert (run.report.task.against, run.report.samples.report) == ("labels", 12)
    assert run.report.task.metrics[0].float_value == 100

    assert quantkit.export(quantkit.load(run.folder), "tflite")
    [port] = json.loads((run.folder / "tflite/deploy.json").read_text())["inputs"]
    facts = [port["audio"].pop(key) for key in ("kind", "frame_count", "values_per_frame")]
    assert (facts, port["preprocessing"]) == (["mfcc", 49, 10], None)
    assert port["audio"].keys() == Audio.model_fields.keys()
    again = features(soundfile.read(train[0].file)[0], Audio(**port["audio"]))
    assert again.ravel() == pytest.approx(train[0].load()["x"].ravel(), abs=1e-4)
    header = (run.folder / "tflite/deploy.h").read_text()
    assert "#define QUANTKIT_INPUT0_AUDIO_HOP_LENGTH 320\n" in header
    assert "#define QUANTKIT_INPUT0_AUDIO_DCT_IS_HTK 1\n" in header


@pytest.mark.parametrize("suffix", ["wav", "raw"])
def test_a_function_reads_any_file_in_train_and_val(suffix):
    for name in ("train/a/0", "train/b/1", "val/a/2"):
        Path("set", name).parent.mkdir(parents=True)
        Path(f"set/{name}.{suffix}").touch()
    found = split(spotter(shape=(1, 4)).model(), "set", preprocess=lambda file: np.ones((1, 4)))
    assert (len(found.calibration), len(found.report)) == (2, 1)
