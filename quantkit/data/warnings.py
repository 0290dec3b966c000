"""Signs that the samples are not fed as the user meant."""

from collections.abc import Iterator

from quantkit.data import array_files
from quantkit.data.sample import Sample

# Pixels reach well past this, and normalized values stay well under it.
PIXEL_LEVEL = 16


def preprocessing_warnings(sample: Sample) -> Iterator[str]:
    for part in sample.parts:
        target, options = part.target, part.target.options
        if part.is_image and options.mean is None and target.dtype.kind == "f":
            yield (
                f"--mean 0 --std 255 was assumed for input {target.name!r}. "
                "If the model was trained with other values, give them."
            )
        if part.is_image and options.resize_short and options.resize != "center-crop":
            yield f"--resize-short does nothing with --resize {options.resize}."
        if part.array_layout and part.holds_pixels:
            array = array_files.pick(array_files.open_arrays(part.file), target, part.alone)
            values = part.array_layout.sample(array, sample.row)
            if values.dtype.kind == "f" and (values.min() < 0 or 0 < values.max() < PIXEL_LEVEL):
                yield (
                    f"{sample.name} looks normalized already ({values.min():.3g} to "
                    f"{values.max():.3g}), yet --mean and --std are applied to it as to 0-255 "
                    "pixels. Leave them out to feed arrays unchanged."
                )
