"""Read the outputs that a board saved, and recognize the usual mistakes of a firmware."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np

from quantkit.arrays import Array
from quantkit.data.array_files import normalize_punctuation, open_arrays
from quantkit.errors import QuantkitError, located
from quantkit.files.text import read_lines
from quantkit.formatting import count_text, listed, shape_text
from quantkit.run.export_file import ContractInput, ContractPort
from quantkit.run.records.common import Finding

RAW, TEXT, NUMPY = (".bin", ".raw"), (".txt", ".csv"), ".npy"
NUMBERED = re.compile(r"output_\d+", re.IGNORECASE)
LONGEST_NUMBER = 200  # bytes of text, with its separators

# A mistake is recognized by reading a wrong output in other ways.
CLEAR_LEAD = 10  # Another reading must have this many times less error energy,
UNEXPLAINED = 0.25  # and at most this share of the energy with which the expected values vary.
MOST_AXES = 4  # whose orders are all tried
SCORE_STEP = 1 / 256  # A float output may hold scores that were quantized before.

OTHER_ANSWER = Finding(
    kind="other-answer",
    cause="The board ran another input or another model, or its arithmetic differs.",
    evidence="No other layout, type or order of the outputs fits the expected values.",
    mend="Copy each golden/input_N.bin into its buffer byte for byte, with no preprocessing, and "
    "check that the board has the model of this export.",
)


@dataclass(frozen=True)
class BoardOutput:
    """One output as a board gave it, in its port's shape."""

    port: ContractPort
    file: str
    values: Array
    expected: Array

    def real(self, values: Array) -> Array:
        """Dequantize integers. Floats are values already."""
        if values.dtype.kind == "f":
            return values.astype(np.float32)
        return (values - float(self.port.zero_point or 0)) * (self.port.scale or 1)

    def error(self, values: Array) -> float:
        squares = np.square(self.real(values) - self.real(self.expected), dtype=float)
        return float(np.nan_to_num(squares.sum(), nan=np.inf))


@dataclass(frozen=True)
class _Reading:
    """An output's values if the firmware made one mistake, and the words for that mistake."""

    values: Array
    kind: str
    cause: str
    fix: str


def dump_files(folder: Path) -> list[Path]:
    return [
        file for file in sorted(folder.iterdir()) if file.suffix.lower() in (*RAW, *TEXT, NUMPY)
    ]


def find_outputs(
    folder: Path, ports: Sequence[ContractPort], inputs: Collection[Path]
) -> list[Path]:
    """Return each output's file: `output_N`, one with the output's name, or the only file."""
    files, found = [file for file in dump_files(folder) if file not in inputs], list[Path]()
    numbered = [f"output_{index}" for index in range(len(ports))]
    named = [file for file in files if file.stem.lower() not in numbered]
    for stem, port in zip(numbered, ports, strict=True):
        names = {normalize_punctuation(name) for name in (port.name, port.model_name)}
        own = [file for file in files if file.stem.lower() == stem]
        own = own or [file for file in named if normalize_punctuation(file.stem) in names]
        if not own and len(ports) == len(files) == 1:
            own = named
        if len(own) > 1:
            raise QuantkitError(
                f"{folder}: {listed(file.name for file in own)} are for {port.name!r}. Keep one."
            )
        if not own or own[0] in found:
            held = f", only {listed(file.name for file in files)}" if files else ""
            raise QuantkitError(
                f"{folder}: has no file for the output {port.name!r}{held}. Save its "
                f"{port.size_bytes} bytes as {stem}.bin. The numbers follow deploy.json, from 0."
            )
        found += own
    return found


def read_output(file: Path, port: ContractPort) -> Array:
    """Return the output in the port's type, or as floats if the board has dequantized it."""
    if file.suffix.lower() in RAW:
        return _read_raw(file, port).reshape(port.shape)
    values = _read_text(file, port) if file.suffix.lower() in TEXT else _read_numpy(file, port)
    count = math.prod(port.shape)
    if values.size != count:
        raise QuantkitError(
            f"{file}: has {count_text(values.size, 'number')}, but {_describe(port)} has {count}. "
            "Save each value once, with a point for decimals, and nothing else."
        )
    is_whole = np.array_equal(values, np.rint(values))
    if np.dtype(port.type).kind not in "iu" or not is_whole:
        return values.astype(np.float32).reshape(port.shape)
    limits = np.iinfo(port.type)
    outside = values[(values < limits.min) | (values > limits.max)]
    if outside.size:
        raise QuantkitError(
            f"{file}: holds {outside[0]:g}, but {_describe(port)} goes from {limits.min} to "
            f"{limits.max}. Read the buffer as {port.type}."
        )
    return values.astype(port.type).reshape(port.shape)


@np.errstate(all="ignore")
def find_mistake(output: BoardOutput, others: Sequence[BoardOutput]) -> Finding | None:
    """Return the mistake that explains the output's error, if there is a known one."""
    error = output.error(output.values)
    if not error:
        return None
    readings = [*_other_layouts(output), *_other_types(output), *_other_files(output, others)]
    best = min(readings, key=lambda reading: output.error(reading.values), default=None)
    variation = output.real(output.expected).var() * output.expected.size
    largest_error = min(error / CLEAR_LEAD, UNEXPLAINED * variation)
    if not (best and output.error(best.values) <= largest_error):
        return _never_written(output)
    evidence = f"Read that way, it fits {output.port.golden_file}."
    return Finding(kind=best.kind, cause=best.cause, evidence=evidence, mend=best.fix)


def _read_raw(file: Path, port: ContractPort) -> Array:
    size, count = file.stat().st_size, math.prod(port.shape)
    may_be_widened = port.scale is not None or port.type == "float16"
    if size == port.size_bytes:
        return np.fromfile(file, port.type)
    if size == 4 * count and may_be_widened:
        return np.fromfile(file, np.float32)
    fix = "Save the buffer without a header, and without padding between rows or channels."
    if size < port.size_bytes:
        fix = "Save the whole buffer: its size is in bytes, not in values."
    if count and size / count in (1, 2, 4, 8):
        fix = f"That is {count_text(size // count, 'byte')} for each value, so it is another type, "
        fix += f"or a part of the buffer. Save all values as {port.type}."
    as_floats = f", or {4 * count} as float32" if may_be_widened else ""
    raise QuantkitError(
        f"{file}: has {size} bytes, but {_describe(port)} has {port.size_bytes}{as_floats}. {fix}"
    )


def _read_numpy(file: Path, port: ContractPort) -> Array:
    with located(file):
        values = open_arrays(file)
    if isinstance(values, dict) or values.dtype.kind not in "biuf":
        raise QuantkitError(f"{file}: is not one array of numbers. Save it with numpy.save.")
    if values.shape == port.model_shape != port.shape and not NUMBERED.fullmatch(file.stem):
        return values.transpose(port.permutation).ravel()  # It was saved as the model's tensor.
    sizes = np.squeeze(values).shape
    if len(sizes) > 1 and sizes != tuple(size for size in port.shape if size != 1):
        raise QuantkitError(
            f"{file}: has the shape {shape_text(values.shape)}, but {_describe(port)} differs. "
            "Save it as the device gives it."
        )
    return values.ravel()


def _read_text(file: Path, port: ContractPort) -> Array:
    if file.stat().st_size > LONGEST_NUMBER * (math.prod(port.shape) + 100):
        raise QuantkitError(f"{file}: is longer than {_describe(port)} can be. Save it alone.")
    numbers = []
    for number, line in read_lines(file):
        try:
            numbers += [float(word) for word in re.findall(r"""[^\s,;\[\]{}"']+""", line)]
        except ValueError:
            raise QuantkitError(
                f"{file}:{number}: {line[:40]!r} is not a list of decimal numbers. Start a title "
                "with #, or save the raw bytes as .bin."
            ) from None
    return np.array(numbers)


def _describe(port: ContractPort) -> str:
    side = "input" if isinstance(port, ContractInput) else "output"
    return f"the {side} {port.name!r}, {port.type} {shape_text(port.shape)},"


def _never_written(output: BoardOutput) -> Finding | None:
    spread = np.ptp(output.real(output.expected))
    if len(np.unique(output.values)) > 1 or spread <= 2 * (output.port.scale or SCORE_STEP):
        return None
    return Finding(
        kind="constant-output",
        cause=f"{output.file} was probably never written.",
        evidence=f"All its values are {output.values.flat[0]:g}.",
        mend="Check the runtime's status, wait until it has finished, and invalidate the data "
        "cache before the buffer is read.",
    )


def _other_layouts(output: BoardOutput) -> Iterator[_Reading]:
    port = output.port
    axes = [axis for axis, size in enumerate(port.shape) if size > 1]

    def name(order: Sequence[int]) -> str:
        letters = f"{''.join(port.layout[axis] for axis in order)} " if port.layout else ""
        return letters.upper() + shape_text([port.shape[axis] for axis in order])

    if len(axes) > MOST_AXES:
        return
    for moved in list(permutations(axes))[1:]:
        sources = dict(zip(axes, moved, strict=True))
        order = [sources.get(axis, axis) for axis in range(len(port.shape))]
        stored = output.values.reshape([port.shape[axis] for axis in order])
        yield _Reading(
            stored.transpose(np.argsort(order)),
            "layout",
            f"{output.file} has the layout {name(order)}, not {name(sorted(order))}.",
            "Ask the runtime for the layout of deploy.json, and save its buffer unchanged.",
        )


def _other_types(output: BoardOutput) -> Iterator[_Reading]:
    values, port, file = output.values, output.port, output.file
    if values.itemsize > 1:
        fix = "Save it little-endian."
        yield _Reading(values.byteswap(), "byte-order", f"{file} has its bytes swapped.", fix)
    if port.scale is None:
        return
    if values.dtype.kind == "f":
        cause = f"{file} holds the integers as floats, which were not dequantized."
        fix = "Save the integers themselves, or (integer - zero point) x scale."
        yield _Reading(np.rint(values).astype(np.int64), "not-dequantized", cause, fix)
    else:
        half = 2 ** (8 * values.itemsize - 1)
        other = port.type[1:] if port.type.startswith("u") else f"u{port.type}"
        yield _Reading(
            (values.astype(np.int64) + half).astype(values.dtype),
            "signedness",
            f"{file} was converted to {other}, so each value is off by {half}.",
            f"Ask the runtime for {port.type}, to which the zero point of deploy.json belongs.",
        )


def _other_files(output: BoardOutput, others: Sequence[BoardOutput]) -> Iterator[_Reading]:
    for other in others:
        if other is not output and other.values.size == output.values.size:
            yield _Reading(
                other.values.reshape(output.port.shape),
                "output-order",
                f"The output {output.port.name!r} is in {other.file}, not in {output.file}.",
                "Number the outputs in the order of deploy.json.",
            )
