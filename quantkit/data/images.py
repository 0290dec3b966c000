"""Resize an image to the size of a model input."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from quantkit.data.decoding import decode, has_16_bits, open_image
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.recipe import Preprocessing
from quantkit.utils import capacity
from quantkit.utils.arrays import Array

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".pbm",
    ".pgm",
    ".pnm",
    ".ppm",
}
SUFFIXES |= {".tif", ".tiff", ".webp", ".avif", ".jp2", ".tga"}
THUMBNAIL_SIDE = 320
MODES = {1: "L", 3: "RGB", 4: "RGBA"}

ImageSize = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Placement:
    """The position and size of a resized image on the model's input (the canvas)."""

    size: ImageSize
    canvas: ImageSize
    resized: ImageSize
    corner: ImageSize

    def to_image(self, boxes: Array) -> Array:
        """Convert box corners from input pixels to image pixels, and clip them to the image."""
        fractions = (boxes - self.corner * 2) / (self.resized * 2)
        return np.asarray(fractions.clip(0, 1) * (self.size * 2))

    def points_to_image(self, points: Array) -> Array:
        """Convert points of (x, y) from input pixels to image pixels."""
        return np.asarray((points - self.corner) / self.resized * self.size)


def load_image(path: Path, model_input: Input) -> Array:
    """Decode, resize and normalize an image for this input."""
    sizes = dict(zip(model_input.layout or "", model_input.image_shape(), strict=True))
    takes_raw_values = model_input.dtype.kind != "f" and model_input.options.mean is None
    if takes_raw_values and model_input.dtype.itemsize > 1 and has_16_bits(path):
        raise QuantkitError(
            f"it would be reduced from 16 bits to 8, but {model_input} is {model_input.dtype} and "
            "may need them all. Save it as .npy, or read it with --preprocess."
        )
    image = decode(path, MODES[sizes["c"]], model_input.options.white_level)
    image = fit(image, (sizes["w"], sizes["h"]), model_input.options)
    pixels = np.atleast_3d(np.asarray(image))
    if model_input.options.color == "bgr" and sizes["c"] > 1:
        pixels = pixels[..., [2, 1, 0, 3][: sizes["c"]]]
    pixels = pixels.transpose(["hwc".index(letter) for letter in sizes if letter != "n"])
    # A fixed batch size is filled with copies, which change neither ranges nor error ratios.
    return model_input.normalize(np.broadcast_to(pixels, model_input.image_shape()))


def place_image(path: Path, model_input: Input) -> Placement:
    """Return the image's placement on the input. Only the image's header is read."""
    with open_image(path) as image:
        is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = (image.height, image.width) if is_rotated else image.size
    return _placement(
        size, (model_input.axis("w") or 1, model_input.axis("h") or 1), model_input.options
    )


def thumbnail(path: Path, white_level: int | None = None) -> bytes:
    """Return a small copy of the image's pixels as JPEG bytes."""
    image, content = decode(path, "RGB", white_level), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    # Pillow would pass on what the file holds besides pixels, such as a private comment.
    Image.fromarray(np.asarray(image)).save(content, "JPEG", quality=80)
    return content.getvalue()


def _placement(size: ImageSize, canvas: ImageSize, options: Preprocessing) -> Placement:
    scale_x, scale_y = canvas[0] / size[0], canvas[1] / size[1]
    match options.resize:
        case "center-crop":
            short = options.resize_short
            scale_x = scale_y = short / min(size) if short else max(scale_x, scale_y)
        case "pad-right":
            scale_x = min(scale_x, scale_y)
        case "letterbox" | "letterbox-top-left":
            scale_x = scale_y = min(scale_x, scale_y)
    width, height = max(round(size[0] * scale_x), 1), max(round(size[1] * scale_y), 1)
    corner = (0, 0)
    if options.resize in ("center-crop", "letterbox"):
        corner = (int((canvas[0] - width) / 2), int((canvas[1] - height) / 2))
    return Placement(size, canvas, (width, height), corner)


def fit(image: Image.Image, canvas: ImageSize, options: Preprocessing) -> Image.Image:
    """Resize the image, and crop or pad it to the size of the canvas."""
    placement = _placement(image.size, canvas, options)
    capacity.IMAGE_PIXELS.check(placement.resized[0] * placement.resized[1], "once resized, it")
    resized = _resize(image, placement.resized, options.interpolation)
    fitted = Image.new(image.mode, canvas, (round(options.pad_value),) * len(image.mode))
    fitted.paste(resized, placement.corner)
    return fitted


def _resize(image: Image.Image, size: ImageSize, interpolation: str) -> Image.Image:
    if interpolation == "opencv":
        return _bilinear_without_antialiasing(image, size)
    if image.mode == "RGBA":  # Pillow would weight the colours by the fourth channel.
        return Image.merge("RGBA", [_resize(band, size, interpolation) for band in image.split()])
    return image.resize(size, Image.Resampling[interpolation.upper()])


def _bilinear_without_antialiasing(image: Image.Image, size: ImageSize) -> Image.Image:
    """Resize like OpenCV's INTER_LINEAR, which mixes only the four nearest pixels at any scale."""
    pixels = np.asarray(image)
    for axis, new_size in enumerate(size[::-1]):
        old_size = pixels.shape[axis]
        positions = ((np.arange(new_size) + 0.5) * old_size / new_size - 0.5).clip(0, old_size - 1)
        before = positions.astype(int)
        fraction = (positions - before).reshape((-1,) + (1,) * (pixels.ndim - axis - 1))
        after = np.minimum(before + 1, old_size - 1)
        pixels = pixels.take(before, axis) * (1 - fraction) + pixels.take(after, axis) * fraction
    return Image.fromarray((pixels + 0.5).astype(np.uint8))
