"""Open an image file, and convert its pixels to 8 bits in the mode that a model input needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from quantkit.errors import QuantkitError
from quantkit.utils import capacity

# Pillow's other formats are rare, and some of them start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
# The end of Pillow's name for a layout of 16-bit values, and that of the opposite byte order.
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
WHITE_LEVEL_FIX = "Save it in 8 bits, with the full 16-bit range, or as .npy."


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image. Any failure inside the block counts as damage to the file."""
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


def decode(path: Path, mode: str) -> Image.Image:
    """Return the upright image in this mode: L, RGB or RGBA."""
    with open_image(path) as file:
        is_16_bit_colour = _is_16_bit_colour(file)
        image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise QuantkitError("its pixels are floats, of unknown range. Save it as .npy instead.")
        if image.mode.startswith("I"):
            image = _grey_in_8_bits(image)
        elif is_16_bit_colour:
            _check_16_bit_colour(path, file)
        if image.mode == "LAB":  # Pillow converts it only to RGB.
            image = image.convert("RGB")
        return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


def is_16_bit(path: Path) -> bool:
    with open_image(path) as file:
        return file.mode.startswith("I") or _is_16_bit_colour(file)


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow would clip to 255."""
    pixels = np.asarray(image)
    if pixels.min() < 0 or pixels.max() > 65535 or 0 < pixels.max() < 256:
        raise QuantkitError(
            f"it has more than 8 bits per pixel, with values from {pixels.min()} to "
            f"{pixels.max()}, so its white level is unclear. {WHITE_LEVEL_FIX}"
        )
    return Image.fromarray(np.rint(pixels / np.float32(257)).astype(np.uint8))


def _is_16_bit_colour(file: ImageFile.ImageFile) -> bool:
    """Return whether a file that is not yet loaded has several channels of 16 bits."""
    if file.mode not in ("RGB", "RGBA", "CMYK") or not file.tile:
        return False
    if file.format == "TIFF":
        return 16 in file.getexif().get(ExifTags.Base.BitsPerSample, ())
    arguments = _arguments(file.tile[0])
    if file.format == "PPM":
        return 65535 in arguments  # A lower maximum is the white level, which Pillow applies.
    return file.format == "PNG" and arguments[0].endswith(";16B")


def _check_16_bit_colour(path: Path, loaded: Image.Image) -> None:
    """Refuse an image whose values are lost, since Pillow keeps only the high byte of each."""
    is_planar = loaded.getexif().get(ExifTags.Base.PlanarConfiguration) == 2
    if is_planar and loaded.info.get("compression") == "raw":  # Pillow mixes up its bytes.
        raise QuantkitError(
            "it has 16-bit channels in separate planes, which cannot be read. Save it as a PNG."
        )
    # In a PPM, Pillow rounds instead, so 255 becomes 1.
    if np.asarray(loaded)[..., :3].max() <= (loaded.format == "PPM") and not _is_black(path):
        raise QuantkitError(
            "it has 16 bits per channel, but all its values are tiny, so its white level is "
            f"unclear. {WHITE_LEVEL_FIX}"
        )


def _is_black(path: Path) -> bool:
    """Decode the low bytes of a 16-bit colour image, and return whether all of them are 0."""
    with open_image(path) as file:
        layout, *others = _arguments(file.tile[0])
        colours = 3
        arguments: Any
        if file.format == "PPM":
            arguments = (layout, 256)  # With this white level, no value is rounded to 0.
        elif layout == "LA;16B":
            arguments, colours = "RGBA", 2  # The two bytes of grey become red and green.
        else:
            layout = layout[:-4] + OTHER_BYTE_ORDER[layout[-4:]]
            arguments = (layout, *others) if others else layout
        file.tile = [tile._replace(args=arguments) for tile in file.tile]
        return not np.asarray(file)[..., :colours].any()


def _arguments(tile: ImageFile._Tile) -> tuple[Any, ...]:
    """Return the arguments of Pillow's decoder. The first names the layout of the file's bytes."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)
