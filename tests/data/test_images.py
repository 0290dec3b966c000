"""Images with four channels, with pages, with 16 bits, and in rare modes; and their crop."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from quantkit import QuantkitError
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.recipe import Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)


def sample(name, channels=3, side=8, **options):
    options = Preprocessing(mean=0, std=1, layout="nhwc", **options)
    model_input = Input("x", np.dtype("f"), (1, side, side, channels), options)
    return Indexer([model_input], Path()).index(Path(name))[0]


def fed(*arguments, **options):
    return sample(*arguments, **options).load()["x"][0]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "opencv"])
@pytest.mark.parametrize("side", [5, 12])
@pytest.mark.parametrize("stored", [[0, 1, 2, 3], [0, 3]], ids=["RGBA", "LA"])
def test_each_of_four_channels_is_resized_by_itself(stored, side, interpolation):
    pixels = PIXELS.copy()
    pixels[:4, :, 3] = 0
    Image.fromarray(pixels[..., stored]).save("a.png")
    actual = fed("a.png", 4, side, interpolation=interpolation)
    for channel, source in enumerate(stored if len(stored) == 4 else [0, 0, 0, 3]):
        Image.fromarray(pixels[..., source]).save("one.png")
        wanted = fed("one.png", 1, side, interpolation=interpolation)
        assert np.array_equal(actual[..., channel], wanted[..., 0])


def png(pixels):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    colour_type = {2: 4, 3: 2, 4: 6}[pixels.shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = b"IHDR" + struct.pack(">IIBB3x", 8, 8, 16, colour_type)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


def tiff(pixels, order="<", deflate=False, planar=False):
    channels = pixels.shape[2]
    planes = np.moveaxis(pixels, 2, 0) if planar else [pixels]
    strips = [plane.astype(f"{order}u2").tobytes() for plane in planes]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    sizes = [len(strip) for strip in strips]
    body = b"".join(strips)
    tags = {256: [8], 257: [8], 258: [16] * channels, 259: [8 if deflate else 1], 262: [2]}
    tags |= {273: np.cumsum([8, *sizes[:-1]]), 277: [channels], 278: [8], 279: sizes}
    tags |= {284: [1 + planar]} | ({338: [2]} if channels == 4 else {})
    table = struct.pack(f"{order}H", len(tags))
    for tag, values in tags.items():
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        table += struct.pack(f"{order}HHI", tag, 3, len(values)) + packed.ljust(4, b"\0")
    mark = b"II" if order == "<" else b"MM"
    return mark + struct.pack(f"{order}HI", 42, 8 + len(body)) + body + table + bytes(4)


def opaque(pixels):
    return np.dstack([pixels, np.full((8, 8), 65535)])


WRITERS = {
    "rgb.png": png,
    "rgba.png": lambda pixels: png(opaque(pixels)),
    "la.png": lambda pixels: png(opaque(pixels[..., :1])),
    "rgb.tif": tiff,
    "big-endian.tif": lambda pixels: tiff(pixels, ">"),
    "deflate.tif": lambda pixels: tiff(pixels, deflate=True),
    "rgba.tif": lambda pixels: tiff(opaque(pixels)),
    "binary.ppm": lambda pixels: b"P6 8 8 65535\n" + pixels.astype(">u2").tobytes(),
    "plain.ppm": lambda pixels: f"P3 8 8 65535 {' '.join(map(str, pixels.flat))}\n".encode(),
}


def grey(suffix):
    def write(pixels):
        Image.fromarray(np.uint16(pixels[..., 0])).save(name := f"grey.{suffix}")
        return Path(name).read_bytes()

    return write


WRITERS |= {f"grey.{suffix}": grey(suffix) for suffix in ("png", "tif", "pgm", "jp2")}


@pytest.mark.parametrize("name", WRITERS)
def test_16_bits_are_scaled_to_their_white_level(name):
    def written(pixels):
        Path(name).write_bytes(WRITERS[name](pixels))
        return name

    pixels = PIXELS[..., [0, 0, 0] if name.startswith(("la", "grey")) else [0, 1, 2]].astype(int)
    assert np.array_equal(fed(written(pixels * 257)), pixels)
    with pytest.raises(QuantkitError, match="white is 4095"):
        fed(name, white_level=4095)
    assert not fed(written(pixels * 0)).any()
    for white in (255, 1023, 4095, 16383):
        written(np.rint(pixels * white / 255).astype(int))
        assert np.array_equal(fed(name, white_level=white), pixels)
        with pytest.raises(QuantkitError, match=r"white level is unclear.*--white-level"):
            fed(name)


def test_most_images_decide_whether_all_16_bits_are_used():
    Path("set").mkdir()
    for index, value in enumerate([200, 51400, 51400]):
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(f"set/{index}.png")
    assert (fed("set") == 1).all()
    depth = np.where(PIXELS[..., 0] > 9, 4000, 65535).astype(np.uint16)
    Image.fromarray(depth).save("set/1.png")
    with pytest.raises(QuantkitError, match=r"1\.png: .* reaches only 4000"):
        fed("set")
    assert (fed("set", white_level=65535) == 1).all()


@pytest.mark.parametrize("white_level", [None, 1020])
@pytest.mark.parametrize(("kind", "channels"), [(b"P5", [0]), (b"P6", [0, 1, 2])])
def test_a_pnm_declares_its_white_level(kind, channels, white_level):
    dark = PIXELS[..., channels].astype(int) // 8
    Path("a.pnm").write_bytes(kind + b" 8 8 1020\n" + (dark * 4).astype(">u2").tobytes())
    assert np.array_equal(fed("a.pnm", len(channels), white_level=white_level), dark)


def test_a_tiff_of_12_bits_declares_its_white_level():
    tags = {256: 8, 257: 8, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 8, 279: 96}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    body = b"\xff\xf3\x33" * 32  # 4095 and 819 in turn
    Path("a.tif").write_bytes(b"II*\0h\0\0\0" + body + b"\x09\0" + table + bytes(4))
    assert fed("a.tif", 1)[0, :2, 0].tolist() == [255, 51]


def test_an_input_of_16_bits_does_not_get_8():
    Image.fromarray(np.full((8, 8), 40000, np.uint16)).save("a.png")
    depth = Input("x", np.dtype("u2"), (1, 1, 8, 8), Preprocessing())
    with pytest.raises(QuantkitError, match="reduced from 16 bits"):
        Indexer([depth], Path()).index(Path("a.png"))[0].load()


def test_an_array_of_12_bits_is_not_taken_for_pixels():
    np.save("a.npy", np.full((8, 8, 3), 819, np.uint16))
    with pytest.raises(QuantkitError, match=r"reach 819.*--white-level"):
        fed("a.npy")
    assert fed("a.npy", white_level=4095) == pytest.approx(51)


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "tif"])
def test_a_thumbnail_holds_only_pixels(suffix):
    exif = Image.Exif()
    exif[0x010E] = "private"
    hidden = dict.fromkeys(["comment", "xmp", "icc_profile"], b"private")
    Image.fromarray(PIXELS[..., :3]).save(f"a.{suffix}", exif=exif, **hidden)
    assert b"private" in Path(f"a.{suffix}").read_bytes()
    assert b"private" not in sample(f"a.{suffix}").thumbnail()


def test_16_bit_planes_are_read_rightly_or_refused():
    pixels = PIXELS[..., :3].astype(int)
    Path("a.tif").write_bytes(tiff(pixels * 257, planar=True, deflate=True))
    assert np.array_equal(fed("a.tif"), pixels)
    Path("a.tif").write_bytes(tiff(pixels * 257, planar=True))
    with pytest.raises(QuantkitError, match="separate planes"):
        fed("a.tif")


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("mode", ["LAB", "CMYK", "P", "PA", "LA", "YCbCr"])
def test_any_mode_fits_any_input(mode, channels):
    Image.new("RGB", (8, 8), (153, 153, 153)).convert(mode).save("a.tif", compression="tiff_lzw")
    wanted = np.broadcast_to([153, 153, 153, 255][:channels], (8, 8, channels))
    assert fed("a.tif", channels) == pytest.approx(wanted, abs=1)


def test_a_palette_keeps_its_colours_under_transparency():
    image = Image.new("P", (16, 16), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    image.save("a.png", transparency=1)
    assert fed("a.png", 4)[3, 3].tolist() == [200, 100, 50, 0]
    assert fed("a.png", 3)[3, 3].tolist() == [200, 100, 50]


def write_pages(name, pages, **options):
    first, *others = (
        each if isinstance(each, Image.Image) else Image.fromarray(each) for each in pages
    )
    first.save(name, save_all=True, append_images=others, **options)
    return name


def marked(pixels, kind):
    """Return a page with a NewSubfileType: 1 for a reduced copy, 4 for a mask."""
    page = Image.fromarray(pixels)
    page.encoderinfo = {"tiffinfo": {254: kind}}
    return page


@pytest.mark.parametrize("color", ["rgb", "bgr"])
@pytest.mark.parametrize("channels", [2, 4, 10])
@pytest.mark.parametrize("stored", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_each_page_is_a_channel(channels, color, stored):
    bands = np.random.default_rng(0).integers(0, 256, (channels, 4, 8), np.uint8)
    write_pages("a.tif", [*bands, bands[0, :2, :4]], **stored)
    actual = fed("a.tif", channels, color=color, resize="letterbox", pad_value=114)
    assert np.array_equal(actual[2:6], np.dstack(bands))
    assert (actual[:2] == 114).all()
    assert sample("a.tif", channels).thumbnail()


def test_all_pages_show_whether_16_bits_are_used():
    write_pages("a.tif", [np.full((8, 8), level * 257, np.uint16) for level in (9, 200)])
    assert fed("a.tif", 2)[0, 0].tolist() == [9, 200]


def test_three_pages_are_channels_only_on_request():
    write_pages("a.tif", np.moveaxis(PIXELS[..., :3], 2, 0))
    assert np.array_equal(fed("a.tif", color="pages"), PIXELS[..., :3])
    with pytest.raises(QuantkitError, match=r"has 3 pages.*--color pages"):
        fed("a.tif")


@pytest.mark.parametrize(
    ("pages", "channels", "cause"),
    [
        ([PIXELS[..., 0]] * 3, 4, "has 3 pages, but the input has 4 channels"),
        ([PIXELS[..., :3]], 10, "has 1 page, but the input has 10 channels"),
        ([PIXELS[..., :3]] * 2, 2, "pages have colours"),
        ([PIXELS[..., 0], PIXELS[1:, :, 0]], 2, "differ in size"),
    ],
)
def test_pages_that_do_not_fit_are_refused(pages, channels, cause):
    with pytest.raises(QuantkitError, match=cause):
        fed(write_pages("a.tif", pages), channels)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_file_that_ends_after_its_first_page_is_refused():
    with Image.open(write_pages("a.tif", PIXELS.T)) as file:
        end = file.tag_v2.next
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:end])
    with pytest.raises(QuantkitError, match="cut off after 1 page"):
        fed("a.tif", 4)


def test_thumbnails_and_masks_are_no_pages():
    picture, small = PIXELS[..., :3], PIXELS[:4, :4, :3]
    others = [small, marked(PIXELS[1:, 1:, :3], 1), marked(PIXELS[..., 3] > 99, 4)]
    for pages in [*([picture, other] for other in others), [small, picture]]:
        assert np.array_equal(fed(write_pages("a.tif", pages)), picture)


@pytest.mark.parametrize("suffix", ["mpo", "gif", "png", "webp"])
def test_an_animation_or_a_photo_with_a_preview_starts_with_its_first_frame(suffix):
    frames = [np.full((8, 8, 3), level, np.uint8) for level in (40, 200, 90, 120)]
    Path(write_pages(f"a.{suffix}", frames)).rename("a.jpg")
    assert fed("a.jpg", 4)[0, 0] == pytest.approx([40, 40, 40, 255], abs=2)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_fourth_band_that_is_not_alpha_is_kept(compression):
    Image.frombytes("RGBX", (8, 8), PIXELS.tobytes()).save("a.tif", compression=compression)
    assert np.array_equal(fed("a.tif", 4), PIXELS)
    assert np.array_equal(fed("a.tif", 3), PIXELS[..., :3])


def test_the_centre_crop_takes_the_pixels_that_torchvision_takes():
    rng = np.random.default_rng(0)
    for _ in range(200):
        width, height, side, short = map(int, rng.integers(4, 40, 4))
        given = short if rng.random() < 0.7 else None
        image = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
        image.save("a.bmp")
        size = [int((given or side) * each / min(image.size)) for each in image.size]
        left, top = (round((n - side) / 2) if n >= side else -((side - n) // 2) for n in size)
        wanted = image.resize(size, Image.BILINEAR).crop((left, top, left + side, top + side))
        assert np.array_equal(
            fed("a.bmp", 3, side, resize="center-crop", resize_short=given), wanted
        )
