"""Follow the audio guide with MLPerf Tiny's keyword spotter and Silero's voice detector.

The speech is synthesized by espeak-ng, at several rates and in several formats. Its voices for
the report are not among those for calibration.
"""

import tempfile
from itertools import cycle, product
from pathlib import Path

import numpy as np
import soundfile
from measure import QUANTKIT, measure
from shared import CORPUS, row
from speech import spoken

import quantkit

KEYWORDS = ["down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes"]
OTHER_WORDS = ["bed", "bird", "cat", "happy", "house", "marvin", "seven", "three", "tree", "zero"]
VOICES = {
    "train": ["en-us+m1", "en-us+f1", "en-us+m3", "en-gb+f3", "en-gb+m5"],
    "val": ["en-us+m2", "en-us+f2", "en-us+f4", "en-gb+m4", "en-us+m7", "en-gb+f5"],
}
SPEEDS_AND_PITCHES = [(120, 40), (140, 60), (160, 50), (175, 35)]
FILE_KINDS = [(16000, "wav"), (44100, "wav"), (22050, "flac"), (48000, "ogg")]
RNG = np.random.default_rng(0)


def write(path, speech, rate, seconds):
    """Put the speech at a random place in quiet noise."""
    values = RNG.normal(0, 0.002, int(rate * seconds))
    speech = np.trim_zeros(speech)[: len(values)]
    start = RNG.integers((len(values) - len(speech)) // 2 + 1)
    values[start : start + len(speech)] += speech * RNG.uniform(0.3, 0.9)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, values, rate)


def write_words(folder, voices):
    kinds, others = cycle(FILE_KINDS), cycle(OTHER_WORDS)
    for index, (voice, manner) in enumerate(product(voices, SPEEDS_AND_PITCHES)):
        rate, suffix = next(kinds)
        for name, word in ({word: word for word in KEYWORDS} | {"unknown": next(others)}).items():
            write(folder / name / f"{index}.{suffix}", spoken(word, voice, *manner, rate), rate, 1)
        write(folder / "silence" / f"{index}.{suffix}", np.zeros(0), rate, 1)


def write_calls(folder, voices):
    for index, voice in enumerate(voices):
        sentence = " ".join(RNG.choice(KEYWORDS + OTHER_WORDS, 5))
        write(folder / f"{index}.flac", spoken(sentence, voice, 160, 50, 44100), 44100, 4)


def calibrate(title, out, *options):
    cost = measure([*QUANTKIT, "calibrate", "--out", out, *options])
    report = quantkit.load(out).report
    metric = report.task and report.task.metrics[0]
    accuracy = (
        [f"{x:.1f}" for x in (metric.float_value, metric.quantized_value)] if metric else "--"
    )
    counts = report.samples.calibration, report.samples.report
    row(title, *counts, *accuracy, f"{report.outputs[0].sqnr_db:.1f}", round(cost.seconds))


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for subset, voices in VOICES.items():
        write_words(folder / "words" / subset, voices)
        write_calls(folder / "calls" / subset, voices)
    (folder / "names.txt").write_text("\n".join([*KEYWORDS, "silence", "unknown"]))
    row("model", "calibration clips", "report's clips", "float", "int8", "SQNR", "seconds")

    spotter = ["--model", CORPUS / "models/mlperf_tiny/kws_float.tflite", "--preset=mlperf-kws"]
    spotter += ["--dataset", folder / "words", "--names", folder / "names.txt"]
    calibrate("keyword spotter", folder / "kws", *spotter, "--target=tflite-micro")
    measure([*QUANTKIT, "export", folder / "kws", "--format=tflite"])
    assert (folder / "kws/tflite/model_data.c").is_file()
    for mistake in ["power=2", "high-frequency=8000"]:
        calibrate(mistake, folder / "wrong", *spotter, "--effort=fast", "--audio", mistake)

    detector = ["--model", CORPUS / "models/silero_vad/silero_vad_16k_op15.onnx"]
    detector += ["--dataset", folder / "calls/train", "--eval-dataset", folder / "calls/val"]
    detector += ["--feedback=state=stateN", "--input-shape=input=1,576"]
    detector += ["--audio=sample-rate=16000,context=64,rate-input=sr"]
    calibrate("voice detector", folder / "vad", *detector)
