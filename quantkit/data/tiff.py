"""What a TIFF holds besides one picture: more pages, small copies of it, or a fourth band."""

from collections.abc import Iterator
from itertools import count

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from quantkit.errors import PAGES
from quantkit.formatting import count_text

Tag = ExifTags.Base

COPY_OR_MASK = 0b101  # the bits of NewSubfileType for a reduced copy, and for a transparency mask
BIG_TIFF = b"+"  # the version in the header of a file with 64-bit offsets
UNSPECIFIED, ALPHA = (0,), (2,)  # values of ExtraSamples


def page_numbers(file: Image.Image) -> list[int]:
    """Return the frames that are pictures of their own, and not thumbnails or masks.

    In other formats that is the first frame: the rest are previews, or an animation.
    """
    if not (isinstance(file, TiffImageFile) and file.is_animated):
        return [0]
    areas = dict(_areas(file))
    # Not every writer marks a thumbnail, but it has half of each side at most.
    smallest = max(areas.values(), default=0) / 3
    return [number for number, area in areas.items() if area > smallest] or [0]


def starts_with_grey_page(file: Image.Image) -> bool:
    """Return whether more follows a grey first page."""
    is_grey = Image.getmodebase(file.mode) == "L"
    return isinstance(file, TiffImageFile) and file.is_animated and is_grey


def keep_fourth_band(file: Image.Image) -> None:
    """Make Pillow read a band such as near infrared. It drops any fourth band but alpha."""
    if not (isinstance(file, TiffImageFile) and file.mode == "RGB"):
        return
    if file.tag_v2.get(Tag.ExtraSamples) == UNSPECIFIED:
        file.tag_v2[Tag.ExtraSamples] = ALPHA
        file._setup()  # It chooses the mode again.


def _areas(file: TiffImageFile) -> Iterator[tuple[int, int]]:
    """Yield each unmarked frame's number and area. Pillow cannot seek to a mask to find that."""
    assert file.fp
    file.fp.seek(0)
    header = file.fp.read(16)
    tags, seen = ImageFileDirectory_v2(header if BIG_TIFF in header[2:4] else header[:8]), {0}
    for number in count():
        if tags.next in seen:
            return
        PAGES.check(len(seen))
        seen.add(start := tags.next)
        file.fp.seek(start)
        tags.load(file.fp)
        if tags.next == start:  # Pillow only warns, and keeps the old value.
            raise OSError(f"it is cut off after {count_text(number, 'page')}")
        if not tags.get(Tag.NewSubfileType, 0) & COPY_OR_MASK:
            yield number, tags.get(Tag.ImageWidth, 0) * tags.get(Tag.ImageLength, 0)
