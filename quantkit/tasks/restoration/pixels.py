"""How a model's output holds its pixels: the layout, the range and the order of the colours.

A model's file says none of this. But a restored image looks like its input, which is evidence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from quantkit.data.inputs import Input, image_layouts
from quantkit.errors import QuantkitError
from quantkit.tasks.task import Example, UnsupportedOutputsError
from quantkit.utils.arrays import Array

EXPECTED_OUTPUTS = "one output that is an image, with 1, 3 or 4 channels first or last"
USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
LEAST_CONTRAST = 1 / 32  # of its range, that an image uses
THUMBNAIL = (8, 8)  # At this size, noise and blur are gone.
# Limits for the RMS difference between the thumbnails of the input and of the output.
SIMILAR = 0.1  # of the full range
CLEAR_LEAD = 2  # how many times closer another reading must be than the input's own


@dataclass(frozen=True)
class PixelFormat:
    """The layout of a tensor of images, its values for black and for white, and its colours."""

    layout: str
    black: tuple[float, ...]  # one value, or one for each channel
    white: tuple[float, ...]
    color: str = "rgb"

    def __str__(self) -> str:
        black, white = (",".join(f"{x:.3g}" for x in end) for end in (self.black, self.white))
        return f"{self.layout}, {self.color}, black at {black} and white at {white}"

    def images(self, values: Array) -> Array:
        """Return [batch, height, width, channels] in RGB order, with black at 0 and white at 1."""
        if "n" not in self.layout:
            values = values[None]
        values = values if self.layout.endswith("c") else np.moveaxis(values, 1, -1)
        black, white = np.array([self.black, self.white], np.float32)
        images = (values.astype(np.float32) - black) / (white - black)
        if self.color == "bgr" and images.shape[-1] > 1:
            return np.asarray(images[..., [2, 1, 0, 3][: images.shape[-1]]])
        return np.asarray(images)


def find_format(example: Example, output: Array) -> PixelFormat | None:
    """Return the output's format, or None if it is not given and the example does not show it."""
    image = example.image_input
    stated = _stated_format(example, output)
    if not (image and (source := _input_format(image, example.inputs[image.name]))):
        return stated
    wanted = _thumbnail(source.images(example.inputs[image.name]))
    formats = [stated] if stated else list(_likely_formats(source, example, output))
    formats += [replace(each, color="rgb" if each.color == "bgr" else "bgr") for each in formats]
    errors = [_difference(_thumbnail(each.images(output)), wanted) for each in formats]
    best = next(i for i, error in enumerate(errors) if error <= CLEAR_LEAD * min(errors) + 1e-6)
    return formats[best] if errors[best] < SIMILAR else stated


def format_from_values(example: Example, output: Array) -> PixelFormat:
    """Take the output's lowest value as black, and its highest as white."""
    finite = output[np.isfinite(output)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return _format(example, output, (low, high if high > low else low + 1))


def _stated_format(example: Example, output: Array) -> PixelFormat | None:
    ends = example.output_range
    if ends and (len(ends) != 2 or ends[0] >= ends[1]):
        raise QuantkitError(
            "--output-range needs the value of black and a higher one of white, as in 0,1."
        )
    return _format(example, output, ends) if ends else None


def _format(example: Example, output: Array, ends: Sequence[float]) -> PixelFormat:
    layouts = image_layouts(output.shape)
    if output.ndim == 3 and not layouts:  # A batch of grey images looks like one image too.
        layouts = ["chw"] * (len(output) == 1) or ["hwc"] * (output.shape[2] == 1)
    if len(layouts) > 1:
        layouts = [layout for layout in layouts if layout == example.layout]
    if not layouts or min(output.shape[layouts[0].index(axis)] for axis in "hw") < 2:
        raise UnsupportedOutputsError(EXPECTED_OUTPUTS)
    color = example.image_input.options.color if example.image_input else "rgb"
    return PixelFormat(layouts[0], (ends[0],), (ends[1],), color)


def _input_format(image: Input, values: Array) -> PixelFormat | None:
    """Return the format that the preprocessing makes, or else the usual range that fits values."""
    mean, std, layout = image.options.mean, image.options.std, image.layout or ""
    if mean is None or std is None:
        low, high = np.percentile(values, [5, 95])  # Added noise goes beyond the range.
        fitting = (
            PixelFormat(layout, (black,), (white,), image.options.color)
            for black, white in USUAL_RANGES
            if max(black - low, high - white) < SIMILAR * (white - black)
            and high - low > LEAST_CONTRAST * (white - black)
        )
        return next(fitting, None)
    black, white = (
        tuple(((pixel - np.array(mean)) / np.array(std)).tolist()) for pixel in (0, 255)
    )
    return PixelFormat(layout, black, white, image.options.color)


def _likely_formats(source: PixelFormat, example: Example, output: Array) -> Iterator[PixelFormat]:
    """Yield the input's own normalization first, and then the usual ranges."""
    usual = [_format(example, output, ends) for ends in USUAL_RANGES]
    layout = usual[0].layout
    if len(set(zip(source.black, source.white, strict=True))) == 1:
        yield replace(source, layout=layout, black=source.black[:1], white=source.white[:1])
    elif len(source.black) == output.shape[layout.index("c")]:
        yield replace(source, layout=layout)
    yield from usual


def _thumbnail(images: Array) -> Array:
    channels = np.moveaxis(np.nan_to_num(images[0, ..., :3]), -1, 0)
    return np.array([Image.fromarray(c).resize(THUMBNAIL, Image.Resampling.BOX) for c in channels])


def _difference(first: Array, second: Array) -> float:
    if len(first) != len(second):  # Only one has colours.
        first, second = first.mean(axis=0), second.mean(axis=0)
    return float(np.sqrt(np.square(first - second, dtype=float).mean()))
