"""Decode an image, and resize it to the size of a model input."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.recipe import Preprocessing
from quantkit.utils import capacity
from quantkit.utils.arrays import Array

# Pillow's other formats are rare, and some of them start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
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


def load_image(path: Path, model_input: Input) -> Array:
    """Decode, resize and normalize an image for this input."""
    sizes = dict(zip(model_input.layout or "", model_input.image_shape(), strict=True))
    image = fit(_decode(path, MODES[sizes["c"]]), (sizes["w"], sizes["h"]), model_input.options)
    pixels = np.atleast_3d(np.asarray(image))
    if model_input.options.color == "bgr" and sizes["c"] > 1:
        pixels = pixels[..., [2, 1, 0, 3][: sizes["c"]]]
    pixels = pixels.transpose(["hwc".index(letter) for letter in sizes if letter != "n"])
    # A fixed batch size is filled with copies, which change neither ranges nor error ratios.
    return model_input.normalize(np.broadcast_to(pixels, model_input.image_shape()))


def _decode(path: Path, mode: str) -> Image.Image:
    with open_image(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode == "F":
        raise QuantkitError("its pixels are floats, of unknown range. Save it as .npy instead.")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255 instead of scaling them.
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() > 65535 or 0 < pixels.max() < 256:
            raise QuantkitError(
                f"it has more than 8 bits per pixel, with values from {pixels.min()} to "
                f"{pixels.max()}, so its white level is unclear. "
                "Save it in 8 bits, with the full 16-bit range, or as .npy."
            )
        image = Image.fromarray(np.rint(pixels / np.float32(257)).astype(np.uint8))
    return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            capacity.IMAGE_PIXELS.check(image.width * image.height)
            yield image
    except QuantkitError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        if isinstance(error, Image.DecompressionBombError):
            capacity.IMAGE_PIXELS.check(2 * (Image.MAX_IMAGE_PIXELS or 0))
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise QuantkitError(
            f"it cannot be read as an image: {cause}. Replace it, or remove it from the list. "
            "Other data must be saved as .npy or .npz, or read by --preprocess."
        ) from error


def place_image(path: Path, model_input: Input) -> Placement:
    """Return the image's placement on the input. Only the image's header is read."""
    with open_image(path) as image:
        is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = (image.height, image.width) if is_rotated else image.size
    return _placement(
        size, (model_input.axis("w") or 1, model_input.axis("h") or 1), model_input.options
    )


def thumbnail(path: Path) -> bytes:
    """Return a small copy of the image as JPEG bytes."""
    image, content = _decode(path, "RGB"), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(content, "JPEG", quality=80)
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
    if options.interpolation == "opencv":
        resized = _bilinear_without_antialiasing(image, placement.resized)
    else:
        resized = image.resize(placement.resized, Image.Resampling[options.interpolation.upper()])
    fitted = Image.new(image.mode, canvas, (round(options.pad_value),) * len(image.mode))
    fitted.paste(resized, placement.corner)
    return fitted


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
