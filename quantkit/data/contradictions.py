"""Refuse preprocessing options that cannot be what the user meant for these samples."""

from collections.abc import Sequence

import numpy as np

from quantkit.data.sample import InputSource, Sample
from quantkit.errors import QuantkitError
from quantkit.recipe import Recipe

EXAMINED_SAMPLES = 8
# Raw pixels span far more than this, and normalized values far less.
PIXEL_THRESHOLD = 16


def check_preprocessing(samples: Sequence[Sample]) -> None:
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


def _float_span(part: InputSource, row: int) -> float:
    """Return the width of a float array's range, if it will be normalized; otherwise infinity."""
    if not (part.array_layout and part.holds_pixels):
        return np.inf
    values = part.stored_values(row)
    return float(np.ptp(values)) if values.dtype.kind == "f" and values.size else np.inf
