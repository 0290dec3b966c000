"""Warnings about preprocessing that is probably not what the user intended."""

from collections.abc import Iterator

from quantkit.data import array_files
from quantkit.data.sample import Sample

# The maximum of raw pixels is far above this, and that of normalized values is far below it.
PIXEL_THRESHOLD = 16


def preprocessing_warnings(sample: Sample) -> Iterator[str]:
    for part in sample.parts:
        model_input, options = part.model_input, part.model_input.options
        if part.is_image and options.resize_short and options.resize != "center-crop":
            yield f"--resize-short does nothing with --resize {options.resize}."
        if part.array_layout and part.holds_pixels:
            array = array_files.pick(
                array_files.open_arrays(part.file), model_input, part.exclusive
            )
            values = part.array_layout.sample(array, sample.row)
            if values.dtype.kind == "f" and (
                values.min() < 0 or 0 < values.max() < PIXEL_THRESHOLD
            ):
                yield (
                    f"{sample.name} looks normalized already ({values.min():.3g} to "
                    f"{values.max():.3g}), but --mean and --std treat it as 0-255 pixels. "
                    "Leave them out to feed arrays unchanged."
                )
