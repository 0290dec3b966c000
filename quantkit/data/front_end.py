"""Compute a clip's waveform, spectrogram, mel bands or MFCCs, as its `Audio` describes them."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantkit.arrays import Array
from quantkit.recipe.audio import Audio

# Slaney's scale is linear up to this frequency, and logarithmic above it.
KNEE_HERTZ, KNEE_MEL, LOG_STEP = 1000, 15, np.log(6.4) / 27


def features(clip: Array, audio: Audio) -> Array:
    """Return the values of one input, for `clip_length` samples from -1 to 1."""
    clip = clip.astype(np.float64)
    if audio.normalize == "maximum" and clip.max() > 0:
        clip /= clip.max()
    values = audio.gain * clip[:, None]
    if audio.frame_length:
        values = _spectrum(_frames(values[:, 0], audio), audio)
        if audio.mel_bands:
            values = values @ mel_filters(audio)
        if audio.log != "none":
            values = _logarithm(values, audio)
        if audio.coefficients:
            values = values @ _dct_matrix(audio)
    values = (values - audio.mean) / audio.std
    return values.T if audio.order == "frames-last" else values


@lru_cache
def mel_filters(audio: Audio) -> Array:
    """Return the weight of each of the FFT's bins (rows) in each band (columns)."""
    ends = _to_mel(np.array([audio.low_frequency, audio.high_frequency]), audio)
    corners = np.linspace(ends[0], ends[1], audio.mel_bands + 2)
    hertz = _to_hertz(corners, audio)
    bins = np.fft.rfftfreq(audio.fft_length, 1 / audio.sample_rate)[:, None]
    if audio.mel_triangles == "mel":
        bins = _to_mel(bins, audio)
    else:
        corners = hertz
    left, top, right = corners[:-2], corners[1:-1], corners[2:]
    weights: Array = np.minimum((bins - left) / (top - left), (right - bins) / (right - top))
    if audio.mel_unit_area:
        weights *= 2 / (hertz[2:] - hertz[:-2])
    return weights.clip(0)


def _frames(clip: Array, audio: Audio) -> Array:
    if audio.padding == "reflect":
        clip = np.pad(clip, audio.frame_length // 2, "reflect")
    elif audio.padding == "zeros":
        clip = np.pad(clip, audio.frame_length // 2)
    return sliding_window_view(clip, audio.frame_length)[:: audio.hop_length][: audio.frames]


def _spectrum(frames: Array, audio: Audio) -> Array:
    if audio.remove_dc:
        frames = frames - frames.mean(axis=1, keepdims=True)
    if audio.preemphasis:
        frames = frames - audio.preemphasis * np.hstack([frames[:, :1], frames[:, :-1]])
    return np.abs(np.fft.rfft(frames * window_of(audio), audio.fft_length)) ** audio.power


def window_of(audio: Audio) -> Array:
    period = audio.frame_length if audio.periodic else audio.frame_length - 1
    cosine = np.cos(2 * np.pi * np.arange(audio.frame_length) / period)
    windows: dict[str, Array] = {
        "hann": 0.5 - 0.5 * cosine,
        "hamming": 0.54 - 0.46 * cosine,
        "povey": (0.5 - 0.5 * cosine) ** 0.85,
        "rectangular": np.ones_like(cosine),
    }
    return windows[audio.window]


def _logarithm(values: Array, audio: Audio) -> Array:
    values = np.maximum(values + audio.log_offset, audio.log_floor)
    values = np.log10(values) if audio.log == "log10" else np.log(values)
    return values.clip(values.max() - audio.dynamic_range) if audio.dynamic_range else values


def _dct_matrix(audio: Audio) -> Array:
    angles = np.outer(np.arange(audio.mel_bands) + 0.5, np.arange(audio.coefficients))
    matrix: Array = np.sqrt(2 / audio.mel_bands) * np.cos(np.pi / audio.mel_bands * angles)
    if audio.dct == "orthonormal":
        matrix[:, 0] /= np.sqrt(2)
    return matrix


def _to_mel(hertz: Array, audio: Audio) -> Array:
    if audio.mel_scale == "htk":
        return np.asarray(1127 * np.log1p(hertz / 700))
    ratio = hertz / KNEE_HERTZ
    return np.asarray(KNEE_MEL * ratio.clip(max=1) + np.log(ratio.clip(1)) / LOG_STEP)


def _to_hertz(mel: Array, audio: Audio) -> Array:
    if audio.mel_scale == "htk":
        return np.asarray(700 * np.expm1(mel / 1127))
    above = (mel - KNEE_MEL).clip(0)
    return np.asarray(KNEE_HERTZ * (mel / KNEE_MEL).clip(max=1) * np.exp(LOG_STEP * above))
