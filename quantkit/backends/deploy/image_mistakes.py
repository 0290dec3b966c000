"""Name the mistakes by which a firmware made another input of the raw picture.

Whatever the normalization, a value depends only on its pixel and its channel. So the first search
is for the resizing, colours and layout under which that holds. The second is for the function.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import get_args

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.deploy.board import UNEXPLAINED
from quantkit.backends.deploy.level_mistakes import LevelFit, fit_levels
from quantkit.backends.deploy.raw_inputs import fitted_pixels, image_of, placement_of, tolerance
from quantkit.data.images import swap_red_and_blue
from quantkit.recipe import Interpolation, Resize
from quantkit.run.export_file import ContractInput, ImagePreprocessing
from quantkit.run.records.common import Finding

POINTS = 20_000  # of the input, on which each guess is tried
PADDING = 256  # stands for the level of a padded pixel
GAIN_OF_A_MISTAKE = 1.5  # A guess with one more mistake must have this many times less error.
STRAYS = 0.005  # the share of points that may miss a guess that is exact
ALIGNMENTS = (4, 8, 16, 32, 64, 128)  # of a row, in pixels or in values
FILTER_NAMES = {
    "bilinear": "Pillow's bilinear filter",
    "bicubic": "Pillow's bicubic filter",
    "nearest": "the nearest pixel",
    "opencv": "OpenCV's INTER_LINEAR",
}


@dataclass(frozen=True)
class _Rows:
    """How a buffer holds an image. Sizes are in values."""

    is_planar: bool
    pixel_size: int
    row_size: int


@dataclass(frozen=True)
class _Guess:
    """What a firmware may have done, apart from the normalization."""

    image: ImagePreprocessing
    rows: _Rows
    swaps_colours: bool = False


def may_have_other_rows(port: ContractInput, count: int) -> bool:
    """Return whether so many values may be the image, with less or more padding."""
    return bool(port.preprocessing and _possible_rows(port, count))


def image_mistakes(
    port: ContractInput, picture: Array, values: Array, expected: Array
) -> list[Finding]:
    """`values` are the dump's, flat and dequantized."""
    image, limit = image_of(port), tolerance(port, expected)
    right = _Guess(image, _right_rows(port))
    search = _Search(picture, values, image)

    def cost(guess: _Guess) -> float:
        mistakes = len(list(_differences(guess, right, port)))
        return (search.scatter(guess) + limit**2 / 10) * GAIN_OF_A_MISTAKE**mistakes

    swaps = (False, True) if image.channels > 1 else (False,)
    guesses = product(_placings(image), _possible_rows(port, values.size), swaps)
    best = min((_Guess(*each) for each in guesses), key=cost)
    filters = (best.image.model_copy(update={"interpolation": f}) for f in get_args(Interpolation))
    best = min((replace(best, image=each) for each in filters), key=cost)

    channels, levels, found = search.points(best)
    inside = levels != PADDING
    fit = fit_levels(port, channels[inside], levels[inside], found[inside], limit)
    if fit.error**2 > UNEXPLAINED * port.dequantized(expected).var():
        return []
    is_exact = (
        np.mean(np.abs(found - fit.table[channels, levels % PADDING])[inside] > limit) < STRAYS
    )
    if not is_exact:  # Then the nearest filter is not the firmware's either.
        best = replace(
            best, image=best.image.model_copy(update={"interpolation": image.interpolation})
        )
    findings = [*_differences(best, right, port), *fit.findings]
    if not inside.all():
        findings += _other_padding(port, fit, channels[~inside], found[~inside], limit)
    if not is_exact:
        wanted = FILTER_NAMES[image.interpolation]
        cause = (
            f"{port.name!r} was resized with an unknown filter, or shifted by a part of a pixel."
        )
        findings.append(
            _finding("interpolation", cause, f"Resize with {wanted}, as deploy.c does.")
        )
    return findings


class _Search:
    """Tries guesses on some points of one dump."""

    def __init__(self, picture: Array, values: Array, image: ImagePreprocessing) -> None:
        shape = image.height, image.width, image.channels
        count = min(POINTS, math.prod(shape))
        chosen = np.random.default_rng(0).choice(math.prod(shape), count, replace=False)
        self._y, self._x, self._channel = np.unravel_index(chosen, shape)
        self._picture, self._values = picture, values
        self._pixels = cache(self._fitted)

    def _fitted(self, image: ImagePreprocessing) -> Array:
        """Return the points' pixels, in the input's order of colours."""
        placement = placement_of(self._picture, image)
        pixels = fitted_pixels(self._picture, image)[self._y, self._x].astype(int)
        offsets = np.column_stack([self._x, self._y]) - placement.corner
        pixels[((offsets < 0) | (offsets >= placement.resized)).any(axis=1)] = PADDING
        return swap_red_and_blue(pixels) if image.color == "bgr" else pixels

    def points(self, guess: _Guess) -> tuple[Array, Array, Array]:
        """Return each point's channel, its level by the guess, and its value in the dump."""
        pixels, rows = self._pixels(guess.image), guess.rows
        pixels = swap_red_and_blue(pixels) if guess.swaps_colours else pixels
        levels = pixels[np.arange(len(pixels)), self._channel]
        channel_size = rows.row_size * guess.image.height if rows.is_planar else 1
        at = self._y * rows.row_size + self._x * rows.pixel_size + self._channel * channel_size
        is_there = at < self._values.size
        return self._channel[is_there], levels[is_there], self._values[at[is_there]].astype(float)

    def scatter(self, guess: _Guess) -> float:
        """Return the variance among values that have the same level and channel."""
        channels, levels, found = self.points(guess)
        groups = channels * (PADDING + 1) + levels
        counts = np.bincount(groups)
        means = np.bincount(groups, found) / counts.clip(1)
        freedom = len(found) - np.count_nonzero(counts)
        return float(np.square(found - means[groups]).sum() / freedom) if freedom else math.inf


def _placings(image: ImagePreprocessing) -> list[ImagePreprocessing]:
    others = [{"resize": name, "resize_short": None} for name in get_args(Resize)]
    # A crop often keeps seven eighths, as in 224 of 256.
    others.append(
        {"resize": "center-crop", "resize_short": min(image.width, image.height) * 8 // 7}
    )
    return list(dict.fromkeys([image, *(image.model_copy(update=each) for each in others)]))


def _right_rows(port: ContractInput) -> _Rows:
    image = image_of(port)
    is_planar = image.channels > 1 and not (port.layout or "").endswith("c")
    pixel_size = 1 if is_planar else image.channels
    return _Rows(is_planar, pixel_size, (port.row_stride or image.width) * pixel_size)


def _possible_rows(port: ContractInput, count: int) -> list[_Rows]:
    """A buffer of the right size may have lost its end to rows that are too long."""
    image, is_whole = image_of(port), count == math.prod(port.shape)
    forms = [(False, image.channels)]
    forms += [(True, 1)] if image.channels > 1 else []
    forms += [(False, 4)] if image.channels == 3 else []
    possible = [_right_rows(port)] if is_whole else []
    for is_planar, pixel_size in forms:
        packed = image.width * pixel_size
        row_size, rest = divmod(count, image.height * (image.channels if is_planar else 1))
        if is_whole:
            sizes = [-(-packed // step) * step for n in ALIGNMENTS for step in (n, n * pixel_size)]
            possible += [_Rows(is_planar, pixel_size, size) for size in (packed, *sizes)]
        elif not rest and packed <= row_size < packed + ALIGNMENTS[-1] * pixel_size:
            # A whole multiple of the size is rather another type.
            possible += (
                [_Rows(is_planar, pixel_size, row_size)] if count % math.prod(port.shape) else []
            )
    return list(dict.fromkeys(possible))


def _differences(guess: _Guess, right: _Guess, port: ContractInput) -> Iterator[Finding]:
    name, rows, image = repr(port.name), guess.rows, right.image
    if guess.swaps_colours:
        cause = f"Red and blue are swapped in {name}."
        mend = f"The model takes {image.color.upper()}, and the raw sample is RGB."
        yield _finding("swapped-colours", cause, mend)
    if _placing_text(guess.image) != _placing_text(image):
        cause = f"{name} was made by {_placing_text(guess.image)}, not by {_placing_text(image)}."
        yield _finding("resize", cause, "quantkit_place in deploy.c gives the right placement.")
    if guess.image.interpolation != image.interpolation:
        used, wanted = guess.image.interpolation, image.interpolation
        cause = f"{name} was resized with {FILTER_NAMES[used]}, not with {FILTER_NAMES[wanted]}."
        mend = f"Use deploy.c, or calibrate with --interpolation {used}."
        yield _finding("interpolation", cause, mend)
    if (rows.is_planar, rows.pixel_size) != (right.rows.is_planar, right.rows.pixel_size):
        found = (
            "a plane for each channel" if rows.is_planar else f"pixels of {rows.pixel_size} values"
        )
        mend = f"Write it as {(port.layout or '').upper()}, with {image.channels} channels."
        yield _finding("layout", f"{name} has {found}.", mend)
    wanted_size = (port.row_stride or image.width) * rows.pixel_size
    if rows.row_size != wanted_size:
        cause = f"The rows of {name} are {rows.row_size} values apart, not {wanted_size}."
        mend = f"Pad each row to {port.row_stride} pixels."
        yield _finding(
            "padded-row", cause, mend if port.row_stride else "Copy each row without its padding."
        )


def _other_padding(
    port: ContractInput, fit: LevelFit, channels: Array, found: Array, limit: float
) -> Sequence[Finding]:
    errors = [np.abs(found - fit.table[channels, level]).mean() for level in range(PADDING)]
    wanted, nearest = round(image_of(port).pad_value), int(np.argmin(errors))
    if errors[wanted] <= limit:
        return []
    used = f"the level {nearest}" if errors[nearest] <= limit else "other values"
    used = (
        "zeros after the normalization"
        if np.abs(found).max() <= limit / 2 < errors[nearest]
        else used
    )
    cause = f"{port.name!r} is padded with {used}, not with the level {wanted}."
    return [_finding("padding", cause, "Fill the padding first, and normalize it like any pixel.")]


def _placing_text(image: ImagePreprocessing) -> str:
    short_side = f" from a short side of {image.resize_short}" if image.resize_short else ""
    return image.resize + short_side


def _finding(kind: str, cause: str, mend: str) -> Finding:
    return Finding(kind=kind, cause=cause, evidence="That fits the dump best.", mend=mend)
