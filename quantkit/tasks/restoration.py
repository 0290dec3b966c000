"""Image restoration, measured by PSNR and SSIM."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy
from PIL import Image

from quantkit.arrays import Array, Feed
from quantkit.data.images import (
    MODES,
    SUFFIXES,
    ImageSize,
    Placement,
    check_white_level,
    decode,
    swap_red_and_blue,
    upright_size,
)
from quantkit.data.inputs import Input, image_layouts
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.tasks.labels import find_label_images
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in
from quantkit.tasks.task import (
    Example,
    Task,
    UnsupportedOutputsError,
    check_one_item,
    only_output,
    without_copies,
)

# Rounding to 8 bits alone adds this much, which is 58.9 dB. Equal images would score infinity.
LEAST_SQUARED_ERROR = 1 / 255**2 / 12
# SSIM's constants and window are those of Wang et al. (2004).
C1, C2, SIGMA, RADIUS = 0.01**2, 0.03**2, 1.5, 5

EXPECTED_OUTPUTS = "one output that is an image, with 1, 3 or 4 channels first or last"
USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
LEAST_CONTRAST = 1 / 32  # of its range, that an image uses
THUMBNAIL = (8, 8)  # At this size, noise and blur are gone.
# Limits for the RMS difference between the thumbnails of the input and of the output.
SIMILAR = 0.1  # of the full range
CLEAR_LEAD = 2  # how many times closer another reading must be than the input's own


log = logging.getLogger(__name__)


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
        return swap_red_and_blue(images) if self.color == "bgr" else np.asarray(images)


@dataclass(frozen=True)
class Reference:
    """A clean image that was given in Python, as `PixelFormat.images` returns it."""

    images: Array


class Restoration(Task):
    """A prediction is [batch, height, width, channels], with black at 0 and white at 1."""

    name = "restoration"
    decibel_metrics = ("PSNR",)

    def __init__(self, example: Example) -> None:
        self._output, output = only_output(example.outputs, EXPECTED_OUTPUTS)
        self._shape, found = output.shape, _find_format(example, output)
        self._knows_range = found is not None
        self._white_level = example.image_input.options.white_level if example.image_input else None
        self._format = found or _format_from_values(example, output)
        self._batch, height, width, _ = self._format.images(output).shape
        self._output_size, self._input_size = (width, height), example.image_size or (width, height)

    def _describe(self) -> Postprocessing:
        pixels, (width, height) = self._format, self._output_size
        positions = np.moveaxis(positions_in(self._shape), pixels.layout.index("c"), -1)
        image = positions.reshape(-1, positions.shape[-1])[: width * height]
        table = ValueTable.at(image, holds="pixels", output=self._output, columns=width)
        known = {"black": pixels.black, "white": pixels.white, "color": pixels.color}
        return Postprocessing.of_one(table, self._shape, **known if self._knows_range else {})

    def predict(self, outputs: Feed) -> Array:
        images = self._format.images(outputs[self._output])
        return images.clip(0, 1) if self._knows_range else images

    def for_sample(self, prediction: Array, sample: Sample) -> Array:
        """Cut off the padding, and the copies that fill an image's batch."""
        placement = sample.placement()
        if not placement:
            return prediction
        scales = np.divide(prediction.shape[2:0:-1], placement.canvas)
        left, top, right, bottom = np.tile(scales, 2) * _visible_box(placement)
        rows, columns = slice(int(top), math.ceil(bottom)), slice(int(left), math.ceil(right))
        return without_copies(prediction, sample)[:, rows, columns]

    def useless_prediction(self, prediction: Array) -> Array:
        """Return a grey image."""
        return np.full_like(prediction, 0.5)

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, Path] | None:
        if not self._knows_range:
            raise QuantkitError(
                "the first sample does not show the restored image's range. Give the output's "
                "values for black and white, as in --output-range 0,1."
            )
        log.info("The output is read as %s.", self._format)
        if not path:
            return None
        check_one_item(samples, self._batch)
        return _find_references(path, samples, self._scale(), self._white_level)

    def given_label(self, value: object) -> Reference:
        """Take the image that the model should give, in the range and the layout of its output."""
        values = np.asarray(value)
        shape = (1, *self._shape[1:]) if "n" in self._format.layout else self._shape
        if np.squeeze(values).shape != tuple(size for size in shape if size != 1):
            raise QuantkitError(f"its label does not have the output's shape {list(shape)}.")
        return Reference(self._format.images(values.reshape(shape)))

    def _scale(self) -> int:
        (width, height), (in_width, in_height) = self._output_size, self._input_size
        scale = int(width // in_width)
        if (width, height) != (scale * in_width, scale * in_height):
            raise QuantkitError(
                f"the output of {width} x {height} is no multiple of the input of {in_width} x "
                f"{in_height}, so its place in a reference is unclear. Remove --labels."
            )
        return scale

    def score_sample(
        self, prediction: Array, truth: Array | Path | Reference, placement: Placement | None
    ) -> dict[str, float]:
        # Against the float model, PSNR falls from infinity, so its drop cannot be a limit.
        order = ("SSIM", "PSNR") if isinstance(truth, np.ndarray) else ("PSNR", "SSIM")
        if isinstance(truth, Reference):
            truth = truth.images
        elif isinstance(truth, Path):
            truth = _read_reference(truth, prediction.shape[1:], placement, self._white_level)[None]
        pairs = list(zip(prediction, truth, strict=False))
        values = {
            "PSNR": np.mean([psnr(*pair) for pair in pairs]),
            "SSIM": 100 * np.mean([ssim(*pair) for pair in pairs]),
        }
        return {name: float(values[name]) for name in order}


def psnr(image: Array, reference: Array) -> float:
    """Return the peak signal-to-noise ratio in dB, of images whose values run from 0 to 1."""
    error = float(np.square(image - reference).mean(dtype=float))
    return -10 * math.log10(max(error, LEAST_SQUARED_ERROR))


def ssim(image: Array, reference: Array) -> float:
    """Return the mean structural similarity, from -1 to 1. The channels are last."""
    channels = range(image.shape[2])
    return float(np.mean([_ssim(image[..., i], reference[..., i]) for i in channels]))


def _ssim(x: Array, y: Array) -> float:
    x, y = x.astype(float), y.astype(float)
    # Only windows that lie inside the image count, unless it is smaller than one window.
    borders = (min(RADIUS, (size - 1) // 2) for size in x.shape)
    inside = tuple(slice(border, -border or None) for border in borders)
    mean_x, mean_y, squares, products = (
        scipy.ndimage.gaussian_filter(values, SIGMA, radius=RADIUS)[inside]
        for values in (x, y, x * x + y * y, x * y)
    )
    mean_product, mean_squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * mean_product + C1) / (mean_squares + C1)
    structure = (2 * (products - mean_product) + C2) / (squares - mean_squares + C2)
    return float((luminance * structure).mean())


def _find_format(example: Example, output: Array) -> PixelFormat | None:
    """Return the output's format, or None if it is not given and the example does not show it.

    A model's file does not say it. But a restored image looks like its input, which is evidence.
    """
    image = example.image_input
    stated = _stated_format(example, output)
    source = _input_format(image, example.inputs[image.name]) if image else None
    if not (image and source):
        return stated
    wanted = _thumbnail(source.images(example.inputs[image.name]))
    formats = [stated] if stated else list(_likely_formats(source, example, output))
    formats += [replace(each, color="rgb" if each.color == "bgr" else "bgr") for each in formats]
    errors = [_difference(_thumbnail(each.images(output)), wanted) for each in formats]
    best = next(i for i, error in enumerate(errors) if error <= CLEAR_LEAD * min(errors) + 1e-6)
    return formats[best] if errors[best] < SIMILAR else stated


def _format_from_values(example: Example, output: Array) -> PixelFormat:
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
        layouts = [layout for layout in ("chw", "hwc") if output.shape[layout.index("c")] == 1][:1]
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
        for black, white in USUAL_RANGES:
            is_inside = max(black - low, high - white) < SIMILAR * (white - black)
            if is_inside and high - low > LEAST_CONTRAST * (white - black):
                return PixelFormat(layout, (black,), (white,), image.options.color)
        return None
    blacks, whites = ((np.array([[0], [255]]) - mean) / std).tolist()
    return PixelFormat(layout, tuple(blacks), tuple(whites), image.options.color)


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


def _find_references(
    folder: Path, samples: Sequence[Sample], scale: int, white_level: int | None
) -> dict[str, Path]:
    """Return the clean image of each sample by its name. The model enlarges `scale` times."""
    files = find_label_images(folder, samples, SUFFIXES, "reference image")
    if not white_level:
        check_white_level(files.values())
    resized = []
    for sample in samples:
        path = files[sample.name]
        if placement := sample.placement():
            with located(path):
                size = _usable_size(upright_size(path), placement.size)
            if size != (placement.resized[0] * scale, placement.resized[1] * scale):
                resized.append(path)
    if resized:
        log.warning(
            "%d of the references, such as %s, must be resized to fit the output. The drop is "
            "valid, but PSNR and SSIM differ from those on whole images. To avoid that, crop the "
            "samples to the input's size, and the references to %d times that.",
            *(len(resized), resized[0], scale),
        )
    return files


def _read_reference(
    path: Path, shape: tuple[int, ...], placement: Placement | None, white_level: int | None
) -> Array:
    """Return the part of the reference that the model saw, in `shape`, with values from 0 to 1."""
    height, width, channels = shape
    with located(path):
        image = decode(path, MODES[channels], white_level)
        if placement:
            image = image.crop((0, 0, *_usable_size(image.size, placement.size)))
            seen = (_visible_box(placement) - placement.corner * 2) * (image.size * 2)
            left, top, right, bottom = (seen / (placement.resized * 2)).tolist()
            image = image.resize(
                (width, height), Image.Resampling.BICUBIC, (left, top, right, bottom)
            )
        elif image.size != (width, height):
            raise QuantkitError(
                f"it is {image.width} x {image.height}, but the output is {width} x {height}. "
                "Save the references in the output's size."
            )
    return np.atleast_3d(np.asarray(image, np.float32) / 255)


def _visible_box(placement: Placement) -> Array:
    """Return the left, top, right and bottom of the part of the input that is not padding."""
    start = np.array(placement.corner)
    end = np.minimum(start + placement.resized, placement.canvas)
    return np.concatenate([start.clip(0), end])


def _usable_size(reference: ImageSize, sample: ImageSize) -> ImageSize:
    """Leave out the last rows and columns that were cut off when the sample was shrunk from it."""
    factor = reference[0] // sample[0]
    if factor and (reference[0] // factor, reference[1] // factor) == sample:
        return sample[0] * factor, sample[1] * factor
    if abs(reference[0] * sample[1] - reference[1] * sample[0]) >= max(*reference, *sample):
        raise QuantkitError(
            f"it is {reference[0]} x {reference[1]}, and its sample is {sample[0]} x {sample[1]}, "
            "so they do not show the same picture. Give references with the samples' proportions."
        )
    return reference
