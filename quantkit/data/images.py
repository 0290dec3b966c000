"""Decode an image and fit it to an input."""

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

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Placement:
    """Where an image of `size` lies on the model's input."""

    size: Size
    canvas: Size
    resized: Size
    corner: Size

    def to_image(self, boxes: Array) -> Array:
        """From corners in the input's pixels to the image's own, and inside it."""
        shares = (boxes - self.corner * 2) / (self.resized * 2)
        return np.asarray(shares.clip(0, 1) * (self.size * 2))


def load_image(path: Path, target: Input) -> Array:
    sizes = dict(zip(target.layout or "", target.image_shape(), strict=True))
    image = fit(_decode(path, MODES[sizes["c"]]), (sizes["w"], sizes["h"]), target.options)
    pixels = np.atleast_3d(np.asarray(image))
    if target.options.color == "bgr" and sizes["c"] > 1:
        pixels = pixels[..., [2, 1, 0, 3][: sizes["c"]]]
    pixels = pixels.transpose(["hwc".index(letter) for letter in sizes if letter != "n"])
    # A fixed batch is filled with copies, which change no range and no ratio.
    return target.normalize(np.broadcast_to(pixels, target.image_shape()))


def _decode(path: Path, mode: str) -> Image.Image:
    with open_image(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode == "F":
        raise QuantkitError("its pixels are floats, of unknown range. Save it as .npy instead.")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255 instead of scaling them.
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() > 65535 or 0 < pixels.max() < 256:
            raise QuantkitError(
                f"its wide pixels run from {pixels.min()} to {pixels.max()}, so it is not plain "
                "what white is. Save it in 8 bits, over the whole of 16 bits, or as .npy."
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
            f"it cannot be read as an image: {cause}. Replace it, or take it off the list. "
            "Other data must be saved as .npy or .npz, or read by --preprocess."
        ) from error


def place_image(path: Path, target: Input) -> Placement:
    """Reads the image's header alone."""
    with open_image(path) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = (image.height, image.width) if is_turned else image.size
    return _place(size, (target.axis("w") or 1, target.axis("h") or 1), target.options)


def thumbnail(path: Path) -> bytes:
    image, content = _decode(path, "RGB"), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(content, "JPEG", quality=80)
    return content.getvalue()


def _place(size: Size, canvas: Size, options: Preprocessing) -> Placement:
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    match options.resize:
        case "center-crop":
            short = options.resize_short
            across = down = short / min(size) if short else max(across, down)
        case "pad-right":
            across = min(across, down)
        case "letterbox" | "letterbox-top-left":
            across = down = min(across, down)
    width, height = max(round(size[0] * across), 1), max(round(size[1] * down), 1)
    corner = (0, 0)
    if options.resize in ("center-crop", "letterbox"):
        corner = (int((canvas[0] - width) / 2), int((canvas[1] - height) / 2))
    return Placement(size, canvas, (width, height), corner)


def fit(image: Image.Image, canvas: Size, options: Preprocessing) -> Image.Image:
    at = _place(image.size, canvas, options)
    capacity.IMAGE_PIXELS.check(at.resized[0] * at.resized[1], "once resized, it")
    if options.interpolation == "opencv":
        resized = _bilinear_without_antialiasing(image, at.resized)
    else:
        resized = image.resize(at.resized, Image.Resampling[options.interpolation.upper()])
    fitted = Image.new(image.mode, canvas, (round(options.pad_value),) * len(image.mode))
    fitted.paste(resized, at.corner)
    return fitted


def _bilinear_without_antialiasing(image: Image.Image, size: Size) -> Image.Image:
    """OpenCV's INTER_LINEAR: each pixel mixes just the four nearest, however far it shrinks."""
    pixels = np.asarray(image)
    for axis, new in enumerate(size[::-1]):
        old = pixels.shape[axis]
        places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        before = places.astype(int)
        share = (places - before).reshape((-1,) + (1,) * (pixels.ndim - axis - 1))
        after = np.minimum(before + 1, old - 1)
        pixels = pixels.take(before, axis) * (1 - share) + pixels.take(after, axis) * share
    return Image.fromarray((pixels + 0.5).astype(np.uint8))
