"""The description of an audio front end: plain data, from which a firmware can compute the same.

docs/reference/audio.md explains each key, in the order in which they are applied.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from quantkit.errors import AUDIO_CLIP, AUDIO_RATE
from quantkit.recipe.values import Numbers, Word, check_no_booleans, keywords

FrameSize = Annotated[int, Field(ge=0, le=2**14)]
ClipSize = Annotated[int, Field(ge=0, le=AUDIO_CLIP.maximum)]
Amount = Annotated[FiniteFloat, Field(ge=0)]
Features = Literal["waveform", "spectrogram", "mel", "mfcc"]


class Audio(BaseModel):
    """How a recording becomes the values of an input. Lengths are in samples; 0 means none."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    sample_rate: Annotated[int, Field(ge=0, le=AUDIO_RATE.maximum)] = 0
    rate_input: str | None = None  # another input of the model, which takes the sample rate
    clip_length: ClipSize = 0
    context: ClipSize = 0
    normalize: Annotated[Literal["none", "maximum"], Word] = "none"
    gain: Annotated[FiniteFloat, Field(gt=0)] = 1.0

    frame_length: FrameSize = 0
    hop_length: FrameSize = 0
    padding: Annotated[Literal["none", "reflect", "zeros"], Word] = "none"
    drop_last_frame: bool = False
    remove_dc: bool = False
    preemphasis: Annotated[float, Field(ge=0, le=1)] = 0.0
    window: Annotated[Literal["hann", "hamming", "povey", "rectangular"], Word] = "hann"
    periodic: bool = True
    fft_length: FrameSize = 0
    power: Annotated[int, Field(ge=1, le=2)] = 2

    mel_bands: Annotated[int, Field(ge=0, le=2**10)] = 0
    low_frequency: Amount = 0.0
    high_frequency: Amount = 0.0
    mel_scale: Annotated[Literal["htk", "slaney"], Word] = "htk"
    mel_triangles: Annotated[Literal["mel", "hertz"], Word] = "mel"
    mel_unit_area: bool = False

    log: Annotated[Literal["ln", "log10", "none"], Word] = "ln"
    log_offset: Amount = 0.0
    log_floor: Annotated[FiniteFloat, Field(gt=0)] = 1e-10
    dynamic_range: Amount = 0.0

    coefficients: FrameSize = 0
    dct: Annotated[Literal["orthonormal", "htk"], Word] = "orthonormal"

    mean: Numbers = (0.0,)
    std: Numbers = (1.0,)
    order: Annotated[Literal["frames-first", "frames-last"] | None, Word] = None

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        table = keywords(value) if isinstance(value, Mapping | str | list | tuple) else value
        if isinstance(table, dict):
            check_no_booleans(table, cls)
        return table

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)

    @property
    def features(self) -> Features:
        if not self.frame_length:
            return "waveform"
        return "mfcc" if self.coefficients else "mel" if self.mel_bands else "spectrogram"

    @property
    def frame_size(self) -> int:
        """The number of values for each frame. A frame of a waveform is one sample."""
        return self.coefficients or self.mel_bands or self.fft_length // 2 + 1

    @property
    def frames(self) -> int:
        """The number of frames in a clip."""
        if not self.frame_length:
            return self.clip_length
        return (self.clip_length - self.shortest_clip) // self.hop_length + 1

    @property
    def shortest_clip(self) -> int:
        """The length of the shortest clip that has a frame. Each hop adds another."""
        padded = 0 if self.padding == "none" else 2 * (self.frame_length // 2)
        return self.frame_length - padded + self.hop_length * self.drop_last_frame


# The keys of each step, which does nothing unless the key on the left is set.
STEP_KEYS = {
    "frame_length": (
        "hop_length", "padding", "drop_last_frame", "remove_dc", "preemphasis", "window",
        "periodic", "fft_length", "power", "mel_bands", "log", "log_offset", "log_floor",
        "dynamic_range",
    ),
    "mel_bands": (
        "low_frequency", "high_frequency", "mel_scale", "mel_triangles", "mel_unit_area",
        "coefficients",
    ),
}  # fmt: skip
