"""Recognize the function by which a firmware turned the levels of pixels into an input's values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.deploy.board import UNEXPLAINED
from quantkit.backends.deploy.raw_inputs import image_of
from quantkit.run.export_file import ContractInput
from quantkit.run.records.common import Finding

LEVELS = np.arange(256.0)
NEAR_THE_BEST = 1.5  # The first function with at most this many times the least error is named.


@dataclass(frozen=True)
class LevelFit:
    """The function that fits, and its mistake if it is not the right one."""

    table: Array  # the value of each [channel, level]
    error: float  # the root mean square that remains
    findings: Sequence[Finding]


@dataclass(frozen=True)
class _Function:
    table: Array
    kind: str = ""
    cause: str = ""


def fit_levels(
    port: ContractInput, channels: Array, levels: Array, found: Array, limit: float
) -> LevelFit:
    """The arrays have an entry for each point. `limit` is the error of a right value."""
    functions = [*_known_functions(port), *_fitted_line(port, channels, levels, found)]
    if np.ptp(found) == 0 and not _buffer_numbers(port, found).any():  # An empty buffer fits much.
        functions = functions[:1]
    errors = [np.sqrt(np.square(each.table[channels, levels] - found).mean()) for each in functions]
    first = int(np.argmax(errors <= NEAR_THE_BEST * min(errors) + limit / 4))
    function, image = functions[first], image_of(port)
    mend = f"Write (pixel - {_text(image.mean)}) / {_text(image.std)}"
    mend += ", quantized by the scale and zero point of deploy.json." if port.scale else "."
    if image.mean_and_std_built_in:
        mend = "The mean and std are built into the model. Write pixels from 0 to 255."
    cause = f"{port.name!r} {function.cause}."
    finding = Finding(
        kind=function.kind, cause=cause, evidence="That fits the dump best.", mend=mend
    )
    return LevelFit(function.table, float(errors[first]), [finding] if function.kind else [])


def _known_functions(port: ContractInput) -> Iterator[_Function]:
    """The right one comes first."""
    image = image_of(port)
    mean, std = np.array([image.mean, image.std])[..., None]
    pixels = np.tile(LEVELS, (image.channels, 1))
    normalized, dtype = (pixels - mean) / std, np.dtype(port.type)
    right = pixels if image.mean_and_std_built_in else normalized
    yield _Function(_stored(port, right))

    missing, twice = "normalization-missing", "normalized-twice"
    if image.mean_and_std_built_in:
        cause = "is normalized by the firmware, and again by the model"
        cast, mistakes = (twice, cause), [(normalized, twice, cause)]
    else:
        cast = "not-quantized", "is normalized, but then cast and not quantized"
        mistakes = [
            (pixels, missing, "is not normalized"),
            ((normalized - mean) / std, twice, "is normalized twice"),
            ((pixels / 255 - mean) / std, twice, "is divided by 255, and then normalized again"),
            (pixels / 255, missing, "is only divided by 255"),
            (pixels / std, missing, "lacks the subtraction of the mean"),
            (pixels - mean, missing, "lacks the division by the std"),
        ]
    yield from (_Function(_stored(port, table), *words) for table, *words in mistakes)
    if dtype.kind == "f":
        return
    half = 2 ** (8 * min(dtype.itemsize, 4) - 1)
    numbers = [
        (pixels, missing, "holds the pixels themselves, neither normalized nor quantized"),
        (
            _buffer_numbers(port, right) + half,
            "signedness",
            f"has the other sign: it is off by {half}",
        ),
        (np.trunc(normalized), *cast),
    ]
    for table, kind, cause in numbers:  # A cast wraps around.
        yield _Function(port.dequantized(table.astype(np.int64).astype(dtype)), kind, cause)


def _fitted_line(
    port: ContractInput, channels: Array, levels: Array, found: Array
) -> Iterator[_Function]:
    """Yield the mean and std that fit, if there are any. The extreme values may be clipped."""
    lines = []
    for channel in range(image_of(port).channels):
        own = (channels == channel) & (found > found.min()) & (found < found.max())
        if len(np.unique(levels[own])) < 2:
            return
        lines.append(np.polyfit(levels[own], found[own], 1))
    slopes, offsets = np.array(lines).T
    table = _stored(port, slopes[:, None] * LEVELS + offsets[:, None])
    error = np.square(table[channels, levels] - found).mean()
    if error < UNEXPLAINED * found.var():  # A flat line would fit any noise.
        cause = f"is normalized as about (pixel - {_text(-offsets / slopes)}) / {_text(1 / slopes)}"
        yield _Function(table, "other-normalization", cause)


def _buffer_numbers(port: ContractInput, values: Array) -> Array:
    if np.dtype(port.type).kind == "f":
        return values
    limits = np.iinfo(port.type)
    numbers = np.rint(values / (port.scale or 1)) + (port.zero_point or 0)
    return np.asarray(numbers.clip(limits.min, limits.max))


def _stored(port: ContractInput, values: Array) -> Array:
    """Return the values as the buffer can hold them."""
    return port.dequantized(_buffer_numbers(port, values))


def _text(numbers: Sequence[float] | Array) -> str:
    words = [f"{round(number, 3) + 0:.4g}" for number in numbers]
    return words[0] if len(set(words)) == 1 else ",".join(words)
