"""Transcribe English speech with the files of export.py, which are in the current folder.

python transcribe.py RECORDING.wav... runs the float models.
"""

import json
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
from scipy.signal import get_window, resample_poly

RATE, FRAME, HOP = 16000, 400, 160
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def transcribe(models, sample):
    """Return the words of one recording."""
    encoder, decoder = models["encoder"], models["decoder"]
    mel = log_mel(sample, frames=encoder.get_inputs()[0].shape[-1])
    names = [port.name for port in encoder.get_outputs()]
    audio = dict(zip(names, encoder.run(None, {"mel": mel}), strict=True))

    ports = [port for port in decoder.get_inputs() if port.name.startswith("cache_")]
    past = {port.name: np.zeros(port.shape, np.float32) for port in ports}
    prompt, texts = tables()["prompt"], tables()["texts"]
    tokens, end = list(prompt), len(texts)
    for position in range(ports[0].shape[-1]):
        step = {"token": np.array([[tokens[position]]]), "position": np.array([[position]])}
        logits, *present = decoder.run(None, step | audio | past)
        past = dict(zip(past, present, strict=True))
        if position + 1 < len(prompt):
            continue
        token = int(logits[0, 0, : end + 1].argmax())
        if token == end:
            break
        tokens.append(token)
    return plain_words("".join(texts[token] for token in tokens[len(prompt) :]))


def log_mel(path, frames):
    """Return Whisper's spectrogram of a recording, filled up with silence."""
    channels, rate = soundfile.read(path, always_2d=True)
    sound = resample_poly(channels.mean(axis=1), RATE, rate)
    if len(sound) > frames * HOP:
        raise ValueError(f"{path} is longer than the encoder's {frames * HOP / RATE:g} seconds.")
    sound = np.pad(np.pad(sound, (0, frames * HOP - len(sound))), FRAME // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(sound, FRAME)[::HOP][:frames]
    power = np.abs(np.fft.rfft(windows * get_window("hann", FRAME))) ** 2
    mel = np.log10(np.maximum(power @ tables()["mel_filters"], 1e-10))
    return ((np.maximum(mel, mel.max() - 8) + 4) / 4).T[None].astype(np.float32)


def plain_words(text):
    """Drop what cannot be heard: capitals, punctuation, and whether 1 or "one" is written."""
    spelled = re.sub("[0-9]", lambda digit: f" {DIGITS[int(digit[0])]} ", text.lower())
    return " ".join(re.findall(r"[\w']+", spelled))


@cache
def tables():
    return json.loads(Path("tables.json").read_text())


if __name__ == "__main__":
    sessions = {n: onnxruntime.InferenceSession(f"{n}.onnx") for n in ("encoder", "decoder")}
    for recording in sys.argv[1:]:
        print(transcribe(sessions, recording))
