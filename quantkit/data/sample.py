"""One sample: where it is stored, how it is loaded as a feed, and whether the options fit it."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed, digest
from quantkit.data import array_files, recordings
from quantkit.data.images import (
    WHITE_LEVEL_FIX,
    Placement,
    augment,
    load_image,
    place_image,
    thumbnail,
)
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError, located
from quantkit.files.paths import files_digest
from quantkit.recipe import Recipe

DIGEST_LENGTH = 20  # hexadecimal digits
NOISE_MARGIN = 2  # Added noise may take a pixel up to this many times white.

EXAMINED_SAMPLES = 8  # to see whether arrays are normalized already
# Raw pixels span far more than this, and normalized values far less.
PIXEL_THRESHOLD = 16


@dataclass(frozen=True, slots=True)
class InputSource:
    """The source of one input's values: an image, a recording, arrays, or the user's function."""

    model_input: Input
    location: str  # a Path uses five times the memory, which matters in a long list
    function: Callable[[Path], Any] | None = None
    array_layout: array_files.ArrayLayout | None = None
    exclusive: bool = True  # no other input reads this file
    is_state: bool = False  # not the user's data, but a streaming model's state, or the sample rate
    clips: int = 0  # how many a recording gives; 0 for any other file

    @property
    def file(self) -> Path:
        return Path(self.location)

    @property
    def is_image(self) -> bool:
        return self.function is None and self.array_layout is None and not self.clips

    @property
    def rows(self) -> int:
        """How many samples the file holds."""
        return self.array_layout.count if self.array_layout else self.clips or 1

    @property
    def holds_pixels(self) -> bool:
        """Whether the values are normalized as 0-255 pixels."""
        has_mean = self.model_input.options.mean is not None
        return self.is_image or bool(has_mean and self.model_input.layout and self.function is None)

    def shape(self) -> tuple[int, ...]:
        """Return the shape in which the file is fed, unless a function reads it."""
        if self.clips:
            return tuple(size or 1 for size in self.model_input.shape or ())
        return self.array_layout.shape if self.array_layout else self.model_input.image_shape()

    def stored_values(self, row: int) -> Array:
        """Return one sample of an array file or a recording, before any preprocessing."""
        if self.clips and self.model_input.options.audio:
            return recordings.read_clip(self.file, row, self.model_input.options.audio)
        assert self.array_layout
        content = array_files.open_arrays(self.file)
        array = array_files.pick(content, self.model_input, self.exclusive)
        return self.array_layout.sample(array, row)


@dataclass(frozen=True, slots=True)
class Truth:
    """A label that was given in Python. An array, such as a mask, waits in a temporary file."""

    value: Any = None
    file: Path | None = None

    @property
    def text(self) -> str | None:
        """The label as a list would hold it, if it is a class or a text."""
        if isinstance(self.value, int):
            return str(int(self.value))  # True is class 1.
        return self.value if isinstance(self.value, str) else None

    def load(self) -> Any:
        return np.array(array_files.open_arrays(self.file)) if self.file else self.value


@dataclass(frozen=True, slots=True)
class Sample:
    """A reference to one sample, with a source for each input. Values are loaded on demand."""

    name: str  # for messages, such as `dataset.txt:3: cat.jpg`
    short_name: str  # for reports, which must not depend on the files' location
    parts: Sequence[InputSource]
    row: int = 0
    label: str | None = None
    position: int = 0  # the index in the list
    list_size: int = 1  # Like the position, it counts skipped samples.
    step: int = 0  # the time step in its sequence, for a streaming model
    augmentation: int = 0  # the variant's number; 0 is the original sample
    order_doubt: str = ""  # why the user may expect the sample at another position
    label_doubt: str = ""  # why the label may not be what the user meant, and what to do
    truth: Truth | None = None
    origin: str = ""  # the recording, video, animation or TIFF from which it is cut

    @property
    def file(self) -> Path:
        """The file from which it is cut, or else the first image, or else the first file."""
        return Path(self.origin) if self.origin else (self._image or self.parts[0]).file

    @property
    def _image(self) -> InputSource | None:
        return next((part for part in self.parts if part.is_image), None)

    def placement(self) -> Placement | None:
        with located(self.name):
            return place_image(self._image.file, self._image.model_input) if self._image else None

    def thumbnail(self) -> bytes | None:
        if not self._image:
            return None
        with located(self.name):
            return thumbnail(self._image.file, self._image.model_input.options.white_level)

    def digest(self) -> str:
        """Return a hash of the content, which does not depend on the name or the preprocessing."""
        hasher = hashlib.sha256()
        with located(self.name):
            for part in self.parts:
                if part.is_state:
                    continue
                if part.array_layout or part.clips:
                    hasher.update(digest({"": _as_float32(part.stored_values(self.row))}))
                else:
                    hasher.update(files_digest([part.file]).encode())
        return hasher.hexdigest()[:DIGEST_LENGTH]

    def load(self) -> Feed:
        read = cache(_read)  # Several inputs may come from one file.
        with located(self.name):
            return {part.model_input.name: self._load(part, read) for part in self.parts}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the feed's shapes. Nothing is decoded, unless the user's function must run."""
        if any(part.function for part in self.parts):
            return {name: array.shape for name, array in self.load().items()}
        with located(self.name):
            return {part.model_input.name: part.shape() for part in self.parts}

    def _load(self, part: InputSource, read: Callable[..., Array | Feed]) -> Array:
        if part.is_image:
            image = load_image(part.file, part.model_input)
            if self.augmentation:
                layout = part.model_input.layout or ""
                image = augment(image, layout, self.position, self.augmentation)
            return part.model_input.cast(image)
        if part.clips:
            clip = recordings.load_clip(part.file, self.row, part.model_input)
            return part.model_input.cast(clip)
        array = array_files.pick(read(part.file, part.function), part.model_input, part.exclusive)
        array_layout = part.array_layout or array_files.find_layout(array.shape, part.model_input)
        if part.function and array_layout.count > 1:
            raise QuantkitError(
                f"--preprocess returned {array_layout.count} samples of {part.model_input}. "
                "Return one."
            )
        values = array_layout.sample(array, self.row if array_layout.count > 1 else 0)
        if part.holds_pixels and values.dtype.kind in "biuf":
            values = part.model_input.normalize(_as_pixels(values, part.model_input))
        return part.model_input.cast(values)


def with_resolved_defaults(inputs: Sequence[Input], samples: Iterable[Sample]) -> list[Input]:
    """Return the inputs, with the default mean and std on those that receive images."""
    parts = chain.from_iterable(sample.parts for sample in samples)
    get_images = {part.model_input.name for part in parts if part.is_image}
    return [each.with_image_defaults() if each.name in get_images else each for each in inputs]


def check_preprocessing(samples: Sequence[Sample]) -> None:
    """Refuse options that cannot be what the user meant for these samples."""
    samples[0].load()  # If no sample can be read, the message names the first.
    for index, part in enumerate(samples[0].parts):
        options = part.model_input.options
        if part.is_image and options.resize_short and options.resize != "center-crop":
            raise QuantkitError(
                f"--resize-short does nothing with --resize {options.resize}. Give --resize "
                "center-crop, or remove it."
            )
        arrays = [each for each in samples if each.parts[index].array_layout][:EXAMINED_SAMPLES]
        spans = [_float_span(each.parts[index], each.row) for each in arrays]
        largest_option = np.abs([*(options.mean or [0]), *(options.std or [0])]).max()
        if 0 < max(spans, default=0) < PIXEL_THRESHOLD <= largest_option:
            raise QuantkitError(
                f"{arrays[0].name} looks normalized already, as its values span only "
                f"{spans[0]:.3g}, but --mean and --std are for 0-255 pixels. Leave them out to "
                "feed arrays unchanged."
            )


def check_only_pixels_are_normalized(sample: Sample, recipe: Recipe) -> None:
    """Beside an image, a float array may be a depth map or a mask, and not meant by --mean."""
    if not any(part.is_image for part in sample.parts):
        return
    for part in sample.parts:
        name = part.model_input.name
        is_stated = name in recipe.inputs and recipe.inputs[name].is_stated
        if not is_stated and np.isfinite(_float_span(part, sample.row)):
            raise QuantkitError(
                f"input {name!r} gets float arrays beside images, and it is unclear whether --mean "
                "and --std are meant for it too. Give them for each input that needs them, under "
                "[inputs.NAME] of a recipe."
            )


def _read(file: Path, function: Callable[[Path], Any] | None) -> Array | Feed:
    if function is None:
        return array_files.open_arrays(file)
    try:
        content: Array | Feed = function(file)
    except Exception as error:  # The user's function may raise anything.
        raise QuantkitError(
            f"--preprocess raised {type(error).__name__}: {error}. Fix the function or the file."
        ) from error
    return content


def _as_pixels(values: Array, model_input: Input) -> Array:
    """Scale an array to 0-255, which is all that the input's range and an export allow for."""
    white = model_input.options.white_level if values.dtype != np.uint8 else None
    brightest = values.max(initial=0)
    if NOISE_MARGIN * (white or 255) < brightest < np.inf:
        raise QuantkitError(
            f"its values reach {brightest:g}, but --mean and --std are for pixels of 0 to "
            f"{white or 255}. {WHITE_LEVEL_FIX} It is then scaled to 0-255 first."
        )
    return values / np.float32(white / 255) if white else values


def _as_float32(values: Array) -> Array:
    """Convert the values so that their type does not matter, except where that would lose some."""
    is_wide_integer = values.dtype.kind in "iu" and values.size and abs(values).max() > 2**24
    return values if is_wide_integer or values.dtype.kind not in "biuf" else values.astype("<f4")


def _float_span(part: InputSource, row: int) -> float:
    """Return the width of a float array's range, if it will be normalized; otherwise infinity."""
    if not (part.array_layout and part.holds_pixels):
        return np.inf
    values = part.stored_values(row)
    return float(np.ptp(values)) if values.dtype.kind == "f" and values.size else np.inf
