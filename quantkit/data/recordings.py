"""Cut a recording into clips of one channel at the model's rate. Only a clip's part is decoded."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quantkit.arrays import Array
from quantkit.data.front_end import features
from quantkit.data.inputs import Input
from quantkit.errors import AUDIO_CHANNELS, AUDIO_RATE, AUDIO_SECONDS, QuantkitError
from quantkit.files.paths import file_errors
from quantkit.recipe.audio import Audio

if TYPE_CHECKING:
    from soundfile import SoundFile

# The last two are refused by name. Otherwise a folder would lose them in silence.
SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a"}
FORMATS = {"WAV", "WAVEX", "RF64", "FLAC", "OGG"}
FIX = "Replace it with a WAV, FLAC or Ogg file, or remove it from the list."

# libsndfile reads what is left of a damaged file, and only its log tells.
LOGGED_DAMAGE = re.compile(
    r"lacks an end-of-stream|reports a hole|does not match value from 'ds64'"
)
LOGGED_SIZE = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
UNKNOWN_SIZE = (
    0x7FFF0000  # A program that writes a WAV to a pipe states this size, or a larger one.
)
UNKNOWN_LENGTH = 2**63 - 1
LONGEST_VORBIS_PAGE = 255 * 4096  # samples
FILTER_REACH = 10  # of scipy's resampling, in samples at the lower rate
LOUDEST = 100  # Floats may pass 1, but not by this much.


def sample_rate(path: Path) -> int:
    with _opened(path) as file:
        return int(file.samplerate)


def clip_count(path: Path, audio: Audio) -> int:
    """Count the clips. The last counts if the recording fills half of it, or if it is the first."""
    with _opened(path) as file:
        if file.format == "FLAC":  # One that is cut off fails here.
            _read(file, file.frames - 1, file.frames)
        length = file.frames * audio.sample_rate / file.samplerate
    return max(int(length / (audio.clip_length - audio.context) + 0.5), 1)


def load_clip(path: Path, index: int, model_input: Input) -> Array:
    """Return what the front end makes of one clip, in the input's shape."""
    audio = model_input.options.audio
    assert audio and model_input.shape  # noqa: PT018
    values = features(read_clip(path, index, audio), audio)
    if model_input.dtype.kind != "f":
        limits = np.iinfo(model_input.dtype)
        values = np.rint(values).clip(limits.min, limits.max)
    return values.reshape([size or 1 for size in model_input.shape])


def read_clip(path: Path, index: int, audio: Audio) -> Array:
    """Return a clip's samples. There are zeros before and after the recording."""
    start = index * (audio.clip_length - audio.context) - audio.context
    with _opened(path) as file:
        if file.samplerate == audio.sample_rate:
            return _read(file, start, start + audio.clip_length)
        return _resampled(file, start, start + audio.clip_length, audio.sample_rate)


def _resampled(file: "SoundFile", start: int, stop: int, rate: int) -> Array:
    """Return the samples that resampling the whole recording would give in this stretch."""
    from scipy.signal import resample_poly  # It is slow to import.

    divisor = math.gcd(rate, file.samplerate)
    up, down = rate // divisor, file.samplerate // divisor
    # In each period, `down` samples become `up`.
    margin = math.ceil(FILTER_REACH / min(up, down))
    first, last = start // up - margin, math.ceil(stop / up) + margin
    values: Array = resample_poly(_read(file, first * down, last * down), up, down)
    return values[start - first * up : stop - first * up]


def _read(file: "SoundFile", start: int, stop: int) -> Array:
    """Return the mean of the channels."""
    values = np.zeros(stop - start, np.float32)
    first, last = max(start, 0), min(stop, file.frames)
    if first < last:
        _seek(file, first)
        channels = file.read(last - first, "float32", always_2d=True)
        if len(channels) < last - first or LOGGED_DAMAGE.search(file.extra_info):
            raise QuantkitError(f"a part of the recording is missing. {FIX}")
        values[first - start : last - start] = channels.mean(axis=1)
    if (peak := np.abs(values).max()) > LOUDEST:
        raise QuantkitError(
            f"its samples reach {peak:g}, but floats should go from -1 to 1. Scale them."
        )
    return values


def _seek(file: "SoundFile", position: int) -> None:
    """libsndfile misses a position in the last page of a Vorbis file, so read up to that one."""
    start = position
    if file.subtype == "VORBIS":
        start = min(position, max(file.frames - LONGEST_VORBIS_PAGE, 0))
    file.seek(start)
    file.read(position - start, "int16")


@contextmanager
def _opened(path: Path) -> Iterator["SoundFile"]:
    try:
        import soundfile
    except OSError as error:  # Most of its wheels hold the library.
        raise QuantkitError(f"recordings need libsndfile: {error}. Install it.") from error

    try:
        with file_errors(), path.open("rb") as content, soundfile.SoundFile(content) as file:
            _check(file)
            yield file
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise QuantkitError(f"it is damaged, or no recording: {cause}. {FIX}") from error


def _check(file: "SoundFile") -> None:
    if file.format not in FORMATS:
        raise QuantkitError(f"its format is {file.format}. {FIX}")
    if not file.seekable():
        raise QuantkitError(
            f"its encoding is {file.subtype}, which allows no seek. Save it as PCM."
        )
    if LOGGED_DAMAGE.search(file.extra_info):
        raise QuantkitError(f"it is damaged or cut off. {FIX}")
    size = LOGGED_SIZE.search(file.extra_info)
    if size and int(size[2]) + 1 < int(size[1]) < UNKNOWN_SIZE:  # A byte of padding may lack.
        raise QuantkitError(f"it is cut off after {size[2]} of {size[1]} bytes of sound. {FIX}")
    if not file.frames:
        raise QuantkitError(f"it holds no sound. {FIX}")
    if file.frames == UNKNOWN_LENGTH:
        raise QuantkitError("it does not state its length. Save it again, and not through a pipe.")
    AUDIO_RATE.check(file.samplerate)
    AUDIO_CHANNELS.check(file.channels)
    AUDIO_SECONDS.check(file.frames // file.samplerate)
