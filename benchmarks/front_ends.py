"""Compare each audio preset with its project's own code: front_ends.py PYTHON KALDI_BIN TINY

PYTHON has openai-whisper, tensorflow, matplotlib and soundfile. KALDI_BIN is the folder of
compute-fbank-feats, and TINY is a checkout of github.com/mlcommons/tiny. Needs espeak-ng.
With --store, the projects' values for one signal become the reference of the tests.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from measure import row
from speech import RATE, spoken

from quantkit.data.audio_inputs import with_audio
from quantkit.data.inputs import Input
from quantkit.data.recordings import load_clip
from quantkit.recipe import Preprocessing
from quantkit.recipe.audio import Audio
from quantkit.recipe.registry import AUDIO_PRESETS

STORED = Path(__file__).parents[1] / "tests/data/front_ends.npz"
STORED_SAMPLES = 2400
STORED_FRAMES = [0, 1, 7, 12, 15, -1]  # the start, the signal, its end, and the padding


def recordings():
    """The first is short, and has an offset, a falling tone and noise."""
    time = np.arange(STORED_SAMPLES) / RATE
    noise = np.random.default_rng(0).normal(0, 0.01, len(time))
    yield 0.02 + 0.4 * np.sin(2 * np.pi * (7000 - 22000 * time) * time) + noise
    yield np.random.default_rng(1).normal(0, 0.1, RATE)
    for index, word in enumerate(["yes", "stop", "left", "seven"]):
        yield spoken(word, "en-us", 150, 50)[:RATE] / 4**index


def ours(preset, file, shape):
    given = Input("x", np.dtype("f4"), shape, Preprocessing())
    return load_clip(file, 0, with_audio(given, Audio(**AUDIO_PRESETS[preset])))


python, kaldi, tiny = sys.argv[1:4]
with tempfile.TemporaryDirectory() as folder:
    files = []
    for index, values in enumerate(recordings()):
        files.append(Path(folder, f"{index}.wav"))
        soundfile.write(files[-1], values, RATE)
    worker = Path(__file__).with_name("front_ends_worker.py")
    subprocess.run([python, worker, kaldi, tiny, *files], check=True)
    theirs = [dict(np.load(file.with_suffix(".npz"))) for file in files]
    row("preset", "values", "their range", "largest difference")
    for preset in AUDIO_PRESETS:
        expected = [each[preset] for each in theirs]
        pairs = zip(files, expected, strict=True)
        errors = [np.abs(ours(preset, file, x.shape) - x).max() for file, x in pairs]
        flat = np.concatenate(expected, axis=None)
        row(preset, flat.size, f"{flat.min():.1f} to {flat.max():.1f}", f"{max(errors):.1g}")
    if "--store" in sys.argv:
        first = {preset: np.squeeze(values) for preset, values in theirs[0].items()}
        np.savez_compressed(
            STORED,
            signal=soundfile.read(files[0], dtype="int16")[0],
            frames=STORED_FRAMES,
            whisper=first["whisper"][:, STORED_FRAMES],
            kaldi=first["kaldi-fbank"],
            mlperf=first["mlperf-kws"],
        )
