"""Turn an image file into a model input: decode it to 8 bits, resize it and normalize it."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.data import tiff
from quantkit.data.inputs import Input
from quantkit.errors import IMAGE_PIXELS, PAGES, QuantkitError
from quantkit.formatting import count_text
from quantkit.recipe import Preprocessing

# The formats that are read, with their suffixes. Pillow's other formats are rare, and some of them
# start other programs.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".pbm", ".pgm", ".pnm", ".ppm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2",),
    "TGA": (".tga",),
}
SUFFIXES = set(chain(*FORMATS.values()))
ANIMATED_FORMATS = {"GIF", "PNG", "WEBP", "AVIF"}  # The further pictures of a JPEG are previews.

# The end of Pillow's name for a layout of 16-bit values, and that of the opposite byte order.
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
FULL_RANGE = 2**16 - 1
# Cameras put 10, 12 or 14 bits into files of 16 bits, and the files do not say so.
WHITE_OF_14_BITS = 2**14 - 1
MOST_PROBED = 32  # images that are decoded to learn whether a dataset uses all 16 bits
SUFFIXES_OF_8_BITS = {".jpg", ".jpeg", ".bmp", ".gif", ".webp"}
WHITE_LEVEL_FIX = (
    "Give the value of white, such as --white-level 4095 for 12 bits, or 65535 for all 16."
)
PAGES_FIX = "Give TIFFs with a grey page for each channel, or .npy arrays."

THUMBNAIL_SIDE = 320
MODES = {1: "L", 3: "RGB", 4: "RGBA"}

MAX_SHIFT = 1 / 6  # of an augmented copy, as a fraction of the image's side


ImageSize = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Placement:
    """The position and size of a resized image on the model's input (the canvas)."""

    size: ImageSize
    canvas: ImageSize
    resized: ImageSize
    corner: ImageSize

    @classmethod
    def whole(cls, size: ImageSize) -> Self:
        """Return the placement of an image that is the canvas itself."""
        return cls(size, size, size, (0, 0))

    def to_image(self, boxes: Array) -> Array:
        """Convert box corners from input pixels to image pixels, and clip them to the image."""
        fractions = (boxes - self.corner * 2) / (self.resized * 2)
        return np.asarray(fractions.clip(0, 1) * (self.size * 2))

    def points_to_image(self, points: Array) -> Array:
        """Convert points of (x, y) from input pixels to image pixels."""
        return np.asarray((points - self.corner) / self.resized * self.size)


@dataclass(frozen=True)
class Frame:
    """One picture of a video, an animation or a TIFF."""

    number: int
    image: Image.Image


def load_image(path: Path, model_input: Input) -> Array:
    """Decode, resize and normalize an image for this input."""
    sizes = dict(zip(model_input.layout or "", model_input.image_shape(), strict=True))
    _check_8_bits_suffice(path, model_input)
    options, canvas = model_input.options, (sizes["w"], sizes["h"])
    if is_read_by_page(path, model_input):
        pages = _decode_pages(path, sizes["c"], options.white_level)
        pixels = np.dstack([np.asarray(fit_image(page, canvas, options)) for page in pages])
    else:
        image = decode(path, MODES[sizes["c"]], options.white_level)
        pixels = np.atleast_3d(np.asarray(fit_image(image, canvas, options)))
        pixels = swap_red_and_blue(pixels) if options.color == "bgr" else pixels
    pixels = pixels.transpose(["hwc".index(letter) for letter in sizes if letter != "n"])
    # A fixed batch size is filled with copies, which change neither ranges nor error ratios.
    return model_input.normalize(np.broadcast_to(pixels, model_input.image_shape()))


def is_read_by_page(path: Path, model_input: Input) -> bool:
    """Return whether each page of the file is a channel, as in a multispectral TIFF.

    Three pages need --color pages, because they may as well be colours in an unknown order.
    """
    if model_input.axis("c") == 4 and model_input.color != "pages":
        with open_image(path) as file:
            return tiff.starts_with_grey_page(file)
    return model_input.color == "pages"


def picture_count(path: Path, model_input: Input) -> int:
    """Count the pages or frames of the file that are pictures of their own, and not channels."""
    if not model_input.layout or is_read_by_page(path, model_input):
        return 1
    with open_image(path) as file:
        count = len(_picture_numbers(file))
        may_be_colours = count == model_input.axis("c") and tiff.starts_with_grey_page(file)
    return 1 if may_be_colours else count  # Loading such a file asks for --color pages.


def all_pictures(path: Path, model_input: Input) -> Iterator[Frame]:
    """Yield each page of a TIFF, or each frame of an animation, in the input's colours."""
    _check_8_bits_suffice(path, model_input)
    mode, white_level = MODES[model_input.axis("c") or 1], model_input.options.white_level
    with open_image(path) as file:
        for number in _picture_numbers(file):
            file.seek(number)
            tiff.keep_fourth_band(file)
            IMAGE_PIXELS.check(file.width * file.height)
            yield Frame(number, _decode_page(file, path, mode, white_level))


def is_animation(path: Path) -> bool:
    with suppress(QuantkitError), open_image(path) as file:  # Damage is reported on loading.
        return file.format in ANIMATED_FORMATS and getattr(file, "is_animated", False)
    return False


def place_image(path: Path, model_input: Input) -> Placement:
    """Return the image's placement on the input."""
    size = upright_size(path)
    canvas = model_input.axis("w") or 1, model_input.axis("h") or 1
    return place_on_canvas(size, canvas, model_input.options)


def upright_size(path: Path) -> ImageSize:
    """Return the size after the rotation that EXIF asks for. Only the header is read."""
    with open_image(path) as image:
        is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_rotated else image.size


def thumbnail(path: Path, white_level: int | None = None) -> bytes:
    """Return a small copy of the image's pixels as JPEG bytes."""
    with open_image(path) as file:
        image, content = _decode_page(file, path, "RGB", white_level), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    # Pillow would pass on what the file holds besides pixels, such as a private comment.
    Image.fromarray(np.asarray(image)).save(content, "JPEG", quality=80)
    return content.getvalue()


def augment(image: Array, layout: str, position: int, variant: int) -> Array:
    """Return a randomly shifted copy of the image, as extra data for layer reconstruction.

    The sample's position and the variant's number are the seed. Odd variants are also mirrored.
    """
    rng = np.random.default_rng((position, variant))
    for letter in "hw":
        axis = layout.index(letter)
        size = image.shape[axis]
        max_shift = int(size * MAX_SHIFT)
        start = rng.integers(0, 2 * max_shift + 1)
        indices = np.pad(np.arange(size), max_shift, mode="reflect")[start : start + size]
        image = image.take(indices[::-1] if letter == "w" and variant % 2 else indices, axis)
    return image


def swap_red_and_blue(pixels: Array) -> Array:
    """Convert between RGB and BGR. The channels are last."""
    channels = pixels.shape[-1]
    return pixels[..., [2, 1, 0, 3][:channels]] if channels > 1 else pixels


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image at its first page. Any failure inside the block counts as damage to it."""
    try:
        with Image.open(path, formats=tuple(FORMATS)) as image:
            if first := tiff.page_numbers(image)[0]:
                image.seek(first)
            tiff.keep_fourth_band(image)
            IMAGE_PIXELS.check(image.width * image.height)
            yield image
    except QuantkitError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        if isinstance(error, Image.DecompressionBombError):
            IMAGE_PIXELS.check(2 * (Image.MAX_IMAGE_PIXELS or 0))
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise QuantkitError(
            f"it cannot be read as an image: {cause}. Replace it, or remove it from the list. "
            "Other data must be saved as .npy or .npz, or read by --preprocess."
        ) from error


def decode(path: Path, mode: str, white_level: int | None = None) -> Image.Image:
    """Return the upright image in this mode: L, RGB or RGBA.

    `white_level` is for an image of 16 bits whose file does not declare one.
    """
    with open_image(path) as file:
        if (pages := len(tiff.page_numbers(file))) > 1:
            raise QuantkitError(
                f"it has {pages} pages, but one image is needed. Give --color pages if each is a "
                "channel. If each is a sample, save them as files, or give no single images."
            )
        return _decode_page(file, path, mode, white_level)


def check_white_level(paths: Iterable[Path]) -> None:
    """Refuse a dataset in which most images of 16 bits leave the top two bits unused.

    One image cannot show that, because it may be dark.
    """
    probed, count = {}, 0
    for path in paths:
        if brightest := _brightest(path):
            probed[path], count = brightest, count + 1
        if count == MOST_PROBED:
            break
    dark = [path for path, value in probed.items() if value <= WHITE_OF_14_BITS]
    if 2 * len(dark) > len(probed):
        example = max(dark, key=probed.__getitem__)
        raise QuantkitError(
            f"{example}: has 16 bits per value, but reaches only {probed[example]}, and most "
            f"others stay as low, so the white level is unclear. {WHITE_LEVEL_FIX}"
        )


def _picture_numbers(file: Image.Image) -> Sequence[int]:
    is_animated = file.format in ANIMATED_FORMATS
    numbers = range(getattr(file, "n_frames", 1)) if is_animated else tiff.page_numbers(file)
    PAGES.check(len(numbers))
    return numbers


def _check_8_bits_suffice(path: Path, model_input: Input) -> None:
    takes_raw_values = model_input.dtype.kind != "f" and model_input.options.mean is None
    if takes_raw_values and model_input.dtype.itemsize > 1 and _has_16_bits(path):
        raise QuantkitError(
            f"it would be reduced from 16 bits to 8, but {model_input} is {model_input.dtype} and "
            "may need them all. Save it as .npy, or read it with --preprocess."
        )


def _decode_pages(path: Path, channels: int, white_level: int | None) -> Iterator[Image.Image]:
    """Yield each channel as a grey image."""
    with open_image(path) as file:
        numbers, sizes = tiff.page_numbers(file), set()
        if len(numbers) != channels:
            raise QuantkitError(
                f"it has {count_text(len(numbers), 'page')}, but the input has "
                f"{count_text(channels, 'channel')}. {PAGES_FIX}"
            )
        for number in numbers:
            file.seek(number)
            sizes.add(file.size)
            if len(sizes) > 1 or Image.getmodebase(file.mode) != "L":
                raise QuantkitError(f"its pages have colours, or differ in size. {PAGES_FIX}")
            yield _decode_page(file, path, "L", white_level)


def _decode_page(
    file: ImageFile.ImageFile, path: Path, mode: str, white_level: int | None
) -> Image.Image:
    if file.mode == "F":
        raise QuantkitError("its pixels are floats, of unknown range. Save it as .npy instead.")
    white = _declared_white(file) or white_level or FULL_RANGE
    if _is_16_bit_colour(file) and white != FULL_RANGE:
        if _is_planar(file):
            raise _separate_planes()
        image = _in_8_bits(_colour_values(path, file.tell()), white, file.mode)
    elif file.mode.startswith("I"):  # Pillow would clip it to 255.
        image = _in_8_bits(np.asarray(ImageOps.exif_transpose(file)), white, "L")
    else:
        image = ImageOps.exif_transpose(file)
    if image.mode == "LAB":  # Pillow converts it only to RGB.
        image = image.convert("RGB")
    return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


def fit_image(image: Image.Image, canvas: ImageSize, options: Preprocessing) -> Image.Image:
    """Resize the image, and crop or pad it to the size of the canvas."""
    placement = place_on_canvas(image.size, canvas, options)
    IMAGE_PIXELS.check(placement.resized[0] * placement.resized[1], "once resized, it")
    resized = _resize(image, placement.resized, options.interpolation)
    fitted = Image.new(image.mode, canvas, (round(options.pad_value),) * len(image.mode))
    fitted.paste(resized, placement.corner)
    return fitted


def place_on_canvas(size: ImageSize, canvas: ImageSize, options: Preprocessing) -> Placement:
    scale_x, scale_y = canvas[0] / size[0], canvas[1] / size[1]
    match options.resize:
        case "center-crop":
            return _centre_crop(size, canvas, options.resize_short)
        case "pad-right":
            scale_x = min(scale_x, scale_y)
        case "letterbox" | "letterbox-top-left":
            scale_x = scale_y = min(scale_x, scale_y)
    width, height = max(round(size[0] * scale_x), 1), max(round(size[1] * scale_y), 1)
    corner = (0, 0)
    if options.resize == "letterbox":
        corner = ((canvas[0] - width) // 2, (canvas[1] - height) // 2)
    return Placement(size, canvas, (width, height), corner)


def _centre_crop(size: ImageSize, canvas: ImageSize, short_side: int | None) -> Placement:
    """Round as torchvision's Resize and CenterCrop do: sizes down, and the crop's start to even."""

    def start(spare: int) -> int:
        return spare // 2 if spare > 0 else round(spare / 2)

    covering = max(map(Fraction, canvas, size))
    scale = Fraction(short_side, min(size)) if short_side else covering
    width, height = int(size[0] * scale), int(size[1] * scale)
    corner = start(canvas[0] - width), start(canvas[1] - height)
    return Placement(size, canvas, (width, height), corner)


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


def _has_16_bits(path: Path) -> bool:
    with open_image(path) as file:
        return file.mode.startswith("I") or _is_16_bit_colour(file)


def _brightest(path: Path) -> int:
    """Return the largest value of a 16-bit image that declares no white level, or else 0."""
    if path.suffix.lower() in SUFFIXES_OF_8_BITS:
        return 0
    with suppress(QuantkitError), open_image(path) as file:  # Damage is reported on loading.
        is_grey = file.mode.startswith("I")
        if (is_grey or _is_16_bit_colour(file)) and not _declared_white(file):
            pages = _page_values(file) if is_grey else [_colour_values(path, file.tell())[..., :3]]
            # A depth camera marks a pixel without a value by the largest number.
            return max(int(each.max(where=each != FULL_RANGE, initial=0)) for each in pages)
    return 0


def _page_values(file: ImageFile.ImageFile) -> Iterator[Array]:
    for number in tiff.page_numbers(file):
        file.seek(number)
        yield np.asarray(file)


def _declared_white(file: ImageFile.ImageFile) -> int | None:
    """Return white among the values that Pillow gives, if the file says it. Call before loading."""
    if file.format == "PPM" and file.tile and file.tile[0].codec_name != "raw":
        return None if FULL_RANGE in _arguments(file.tile[0]) else FULL_RANGE  # Pillow scales it.
    if file.format == "TIFF" and file.getexif().get(ExifTags.Base.BitsPerSample) in (12, (12,)):
        return 2**12 - 1
    return None


def _in_8_bits(values: Array, white: int, mode: str) -> Image.Image:
    colours = np.atleast_3d(values)[..., :3]
    if colours.min() < 0 or colours.max() > white:
        raise QuantkitError(
            f"its values go from {colours.min()} to {colours.max()}, but black is 0 and white is "
            f"{white}. Fix --white-level, or read it with --preprocess."
        )
    pixels = np.rint(values / np.float32(white / 255)).clip(0, 255).astype(np.uint8)
    return Image.frombytes(mode, (values.shape[1], values.shape[0]), pixels.tobytes())


def _is_16_bit_colour(file: ImageFile.ImageFile) -> bool:
    """Return whether a file that is not yet loaded has several channels of 16 bits."""
    if file.mode not in ("RGB", "RGBA", "CMYK") or not file.tile:
        return False
    if file.format == "TIFF":
        is_16_bit = 16 in file.getexif().get(ExifTags.Base.BitsPerSample, ())
        if is_16_bit and _is_planar(file) and file.info.get("compression") == "raw":
            raise _separate_planes()  # Pillow mixes up its bytes.
        return is_16_bit
    arguments = _arguments(file.tile[0])
    if file.format == "PPM":
        return FULL_RANGE in arguments  # A lower maximum is the white level, which Pillow applies.
    return file.format == "PNG" and arguments[0].endswith(";16B")


def _is_planar(file: Image.Image) -> bool:
    return file.format == "TIFF" and file.getexif().get(ExifTags.Base.PlanarConfiguration) == 2


def _separate_planes() -> QuantkitError:
    return QuantkitError(
        "it has 16-bit channels in separate planes, which cannot be read. Save it as a PNG."
    )


def _colour_values(path: Path, page: int) -> Array:
    """Return all 16 bits of an upright colour image. Pillow keeps only the high bytes."""
    with open_image(path) as file, open_image(path) as again:
        if file.format == "PPM":
            return _ppm_values(path, file)
        file.seek(page)
        again.seek(page)
        layout, *others = _arguments(file.tile[0])
        if layout == "LA;16B":  # Read as RGBA, its four bytes stay as they are.
            layout, low_bytes = "RGBA", [1, 1, 1, 3]
        else:
            layout, low_bytes = layout[:-4] + OTHER_BYTE_ORDER[layout[-4:]], [0, 1, 2, 3]
        arguments = (layout, *others) if others else layout
        again.tile = [tile._replace(args=arguments) for tile in again.tile]
        high, low = (np.asarray(ImageOps.exif_transpose(each), np.uint16) for each in (file, again))
        return np.asarray(256 * high + low[..., low_bytes[: high.shape[2]]])


def _ppm_values(path: Path, file: ImageFile.ImageFile) -> Array:
    tile, shape = file.tile[0], (file.height, file.width, 3)
    body, count = path.read_bytes()[tile.offset :], math.prod(shape)
    if tile.codec_name == "ppm_plain":
        return np.array(body.split()[:count], np.uint16).reshape(shape)
    return np.frombuffer(body, ">u2", count).reshape(shape)


def _arguments(tile: ImageFile._Tile) -> tuple[Any, ...]:
    """Return the arguments of Pillow's decoder. The first names the layout of the file's bytes."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)
