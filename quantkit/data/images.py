"""Decode an image and fit it to an input."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from quantkit.arrays import Array
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.recipe import Preprocessing

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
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
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise QuantkitError(
            f"it cannot be read as an image: {cause}. Replace it, or take it off the list. "
            "Other data must be saved as .npy or .npz, or read by --preprocess."
        ) from error
    if image.mode == "F":
        raise QuantkitError("its pixels are floats, of unknown range. Save it as .npy instead.")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255 instead of scaling them.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return image.convert(mode)


def place_image(path: Path, target: Input) -> Placement:
    """Reads the image's header alone."""
    with Image.open(path) as image:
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
