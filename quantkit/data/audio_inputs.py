"""Fit the description of a front end to a model's input, which shows what it leaves out."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.arrays import Shape
from quantkit.data.inputs import Input
from quantkit.errors import AUDIO_CLIP, AUDIO_VALUES, QuantkitError
from quantkit.formatting import count_text, either, hyphenated
from quantkit.recipe.audio import STEP_KEYS, Audio
from quantkit.recipe.registry import AUDIO_PRESETS

# Half a second at 8 kHz. A shorter row of values may as well hold flattened features.
SHORTEST_PLAIN_WAVEFORM = 4000
LOWEST_RATE = 100
FULL_SCALE = 2.0**15  # of 16-bit samples


def with_audio(model_input: Input, given: Audio, is_streaming: bool = False) -> Input:
    """Return the input with a complete description, and with a size for each of its axes."""
    _check_keys(given)
    defaults: dict[str, Any] = {"gain": FULL_SCALE} if model_input.dtype == np.int16 else {}
    if is_streaming and given.padding == "none":  # The frames then go on from step to step.
        defaults["context"] = max(given.frame_length - given.hop_length, 0)
    audio = Audio(**defaults | given.given())
    audio = _updated(
        audio,
        fft_length=audio.fft_length or audio.frame_length,
        high_frequency=audio.high_frequency or (audio.sample_rate / 2 if audio.mel_bands else 0),
    )
    _check_steps(audio)
    audio, shape = _fitted(audio, model_input)
    AUDIO_VALUES.check(audio.frames * audio.fft_length, "--audio: a clip")
    if audio.context >= audio.clip_length:
        raise QuantkitError(
            f"--audio: a context of {audio.context} leaves no new samples in a clip of "
            f"{audio.clip_length}. Lower it."
        )
    options = model_input.options.model_copy(update={"audio": audio})
    return replace(model_input, shape=shape, options=options)


def as_plain_waveform(model_input: Input, sample_rate: int) -> Input:
    """Return an input for which no front end was given, if it can only take a waveform."""
    sizes = [size for size in _with_batch(model_input.shape or ()) if size != 1]
    is_long = len(sizes) == 1 and (sizes[0] or math.inf) >= SHORTEST_PLAIN_WAVEFORM
    if not (is_long and (model_input.dtype.kind == "f" or model_input.dtype == np.int16)):
        raise QuantkitError(
            f"this is a recording, but it is unclear what {model_input} takes of it. Give --preset "
            f"{either(AUDIO_PRESETS)}, or describe the front end with --audio, as in --audio "
            "sample-rate=16000 for a waveform."
        )
    return with_audio(model_input, Audio(sample_rate=sample_rate))


def _check_keys(audio: Audio) -> None:
    if audio.sample_rate < LOWEST_RATE:
        raise QuantkitError(
            "--audio needs the model's rate in hertz. Give it as in --audio sample-rate=16000."
        )
    for needed, keys in STEP_KEYS.items():
        changed = [key for key in keys if getattr(audio, key) != Audio.model_fields[key].default]
        if changed and not getattr(audio, needed):
            raise QuantkitError(
                f"--audio: {hyphenated(changed[0])} does nothing without {hyphenated(needed)}. "
                "Give that too."
            )


def _check_steps(audio: Audio) -> None:
    rules = {
        "frame-length needs a hop-length": audio.hop_length or not audio.frame_length,
        "frame-length must be at least 2": audio.frame_length != 1,
        "fft-length must be at least frame-length": audio.fft_length >= audio.frame_length,
        "coefficients must be at most mel-bands": audio.coefficients <= audio.mel_bands,
        "low-frequency must be under high-frequency, and that at most half of sample-rate": (
            audio.low_frequency < audio.high_frequency <= audio.sample_rate / 2
            or not audio.mel_bands
        ),
        f"mean and std must have one value, or {audio.frame_size}": (
            {len(audio.mean), len(audio.std)} <= {1, audio.frame_size}
        ),
        "std must be above 0": min(audio.std, default=0) > 0,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise QuantkitError(f"--audio: {broken[0]}. Check it against the training code.")


def _fitted(audio: Audio, model_input: Input) -> tuple[Audio, Shape]:
    """Find the axis of time. Its size gives the clip's length, or the other way round."""
    shape = list(_with_batch(model_input.shape or ()))
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    order = _order(audio, [shape[axis] for axis in axes], model_input)
    time_axis = axes[0 if order == "frames-first" else -1]
    per_frame = audio.frame_size if len(axes) == 1 else 1  # One axis holds all, flattened.
    size = shape[time_axis]
    if not audio.clip_length:
        if size is None:
            raise QuantkitError(
                f"{model_input} does not have a fixed length. Give the one to calibrate at, with "
                "--input-shape or --audio clip-length=SAMPLES."
            )
        frames = max(size // per_frame, 1)
        length = audio.shortest_clip + (frames - 1) * audio.hop_length if audio.hop_length else size
        AUDIO_CLIP.check(length, f"a clip for {model_input}")
        audio = _updated(audio, clip_length=length)
    if audio.frames < 1 or size not in (None, audio.frames * per_frame):
        raise QuantkitError(
            f"--audio: a clip of {count_text(audio.clip_length, 'sample')} has "
            f"{count_text(max(audio.frames, 0), 'frame')} of "
            f"{count_text(audio.frame_size, 'value')}, which does not fit {model_input}. Fix "
            "clip-length or hop-length."
        )
    shape[time_axis] = audio.frames * per_frame
    return _updated(audio, order=order), tuple(shape)


def _order(audio: Audio, sizes: list[int | None], model_input: Input) -> str:
    """Return whether the frames or their values come first, among the axes that are not 1."""
    if len(sizes) == 1:
        return audio.order or "frames-first"
    others = {"frames-first": sizes[1:], "frames-last": sizes[:-1]}
    fitting = [order for order, rest in others.items() if rest == [audio.frame_size]]
    fitting = [order for order in fitting if audio.order in (None, order)]
    if len(fitting) > 1:
        raise QuantkitError(
            f"it is unclear which axis of {model_input} is time. Give --audio order=frames-first "
            "or order=frames-last."
        )
    if not fitting:
        gives = f"{audio.frame_size} values a frame" if audio.frame_length else "one waveform"
        raise QuantkitError(
            f"the audio front end gives {gives}, which does not fit {model_input}. Give "
            "--input-shape for its dynamic axes, or change the front end, as in --audio "
            "mel-bands=40."
        )
    return fitting[0]


def _with_batch(shape: Shape) -> Shape:
    return (shape[0] or 1, *shape[1:]) if len(shape) > 1 else shape


def _updated(audio: Audio, **keys: Any) -> Audio:
    return Audio(**dict(audio) | keys)
