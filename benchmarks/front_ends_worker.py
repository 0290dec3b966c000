"""Compute the features of some recordings with Whisper's, Kaldi's and MLPerf Tiny's own code."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import soundfile
import whisper

kaldi, tiny, *files = sys.argv[1:]
sys.argv[1:] = []  # MLPerf Tiny reads its defaults from the command line.
sys.path.append(f"{tiny}/benchmark/training/keyword_spotting")
sys.modules["tensorflow_datasets"] = MagicMock()  # It only downloads the recordings.


def of_whisper(samples):
    return whisper.log_mel_spectrogram(whisper.pad_or_trim(np.float32(samples) / 32768))[None]


def of_kaldi(file):
    command = [
        f"{kaldi}/compute-fbank-feats",
        "--dither=0",
        "--num-mel-bins=80",
        "scp:-",
        "ark,t:-",
    ]
    done = subprocess.run(command, input=f"x {file}\n", capture_output=True, text=True, check=True)
    matrix = done.stdout.partition("[")[2].partition("]")[0]
    return np.loadtxt(matrix.splitlines(), np.float32)[None]


def of_mlperf(samples):
    import get_dataset
    import keras_model
    import kws_util

    settings = keras_model.prepare_model_settings(12, kws_util.parse_command()[0])
    return get_dataset.get_preprocess_audio_func(settings)({"audio": samples})["audio"][None]


for file in map(Path, files):
    samples, _ = soundfile.read(file, dtype="int16")
    results = {
        "whisper": of_whisper(samples),
        "kaldi-fbank": of_kaldi(file),
        "mlperf-kws": of_mlperf(samples),
    }
    np.savez(file.with_suffix(".npz"), **results)
