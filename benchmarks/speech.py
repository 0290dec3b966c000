"""Synthesized speech, from espeak-ng."""

import io
import subprocess

import soundfile
from scipy.signal import resample_poly

RATE = 16000


def spoken(text, voice, words_a_minute, pitch, rate=RATE):
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", words_a_minute, "-p", pitch, text]
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    values, own_rate = soundfile.read(io.BytesIO(done.stdout))
    return resample_poly(values, rate, own_rate).clip(-1, 1)
