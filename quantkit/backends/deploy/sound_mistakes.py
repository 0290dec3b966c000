"""Name the key of an audio front end that a firmware has got wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.deploy.board import CLEAR_LEAD
from quantkit.backends.deploy.raw_inputs import clip_features
from quantkit.data.audio_inputs import FULL_SCALE
from quantkit.formatting import hyphenated
from quantkit.recipe.audio import Audio
from quantkit.run.export_file import ContractInput
from quantkit.run.records.common import Finding


def sound_mistakes(
    port: ContractInput, sound: Array, values: Array, expected: Array
) -> list[Finding]:
    """`values` are the dump's, dequantized."""
    audio = port.audio
    assert audio

    def error(buffer: Array) -> float:
        difference = port.without_padding(values.reshape(port.shape) - port.dequantized(buffer))
        return float(np.nan_to_num(np.square(difference, dtype=float).sum(), nan=np.inf))

    def error_with(keys: dict[str, Any]) -> float:
        return error(port.to_device(clip_features(sound, audio.model_copy(update=keys))))

    best = min(_other_keys(audio), key=error_with)
    if np.ptp(values) == 0 or error_with(best) > error(expected) / CLEAR_LEAD:
        return []
    right = {key: getattr(audio, key) for key in best}
    finding = Finding(
        kind="front-end",
        cause=f"The front end of {port.name!r} has {_text(best)}, not {_text(right)}.",
        evidence=f"Computed that way, {port.raw_file} fits the dump.",
        mend="Follow `audio` in deploy.json, or call quantkit_prepare_audio.",
    )
    return [finding]


def _other_keys(audio: Audio) -> Iterator[dict[str, Any]]:
    """Yield the choices in which libraries differ. One that changes nothing does no harm."""
    usual: dict[str, list[Any]] = {
        "normalize": ["none", "maximum"],
        "gain": [1.0, FULL_SCALE],
        "remove_dc": [False, True],
        "preemphasis": [0.0, 0.97],
        "window": ["hann", "hamming", "povey", "rectangular"],
        "periodic": [False, True],
        "power": [1, 2],
        "low_frequency": [0.0, 20.0],
        "high_frequency": [audio.sample_rate / 2, audio.sample_rate / 4],
        "mel_scale": ["htk", "slaney"],
        "mel_triangles": ["mel", "hertz"],
        "mel_unit_area": [False, True],
        "log": ["ln", "log10", "none"],
        "dynamic_range": [0.0],
        "dct": ["orthonormal", "htk"],
        "order": ["frames-first", "frames-last"],
    }
    yield {"mean": (0.0,), "std": (1.0,)}
    for key, choices in usual.items():
        yield from ({key: choice} for choice in choices if choice != getattr(audio, key))


def _text(keys: dict[str, Any]) -> str:
    def word(value: Any) -> str:
        if isinstance(value, tuple):
            return word(value[0]) + ",..." * (len(value) > 1)
        return f"{value:g}" if isinstance(value, float) else str(value).lower()

    return " and ".join(f"{hyphenated(key)}={word(value)}" for key, value in keys.items())
