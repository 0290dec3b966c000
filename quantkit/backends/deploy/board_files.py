"""Find and read the files in which a board saved its outputs."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantkit.backends.deploy.contract import ContractPort
from quantkit.data.array_files import open_arrays
from quantkit.data.dumps import normalize_punctuation
from quantkit.errors import QuantkitError, located
from quantkit.utils.arrays import Array
from quantkit.utils.text_files import read_lines
from quantkit.utils.units import count_text, listed, shape_text

RAW, TEXT, NUMPY = (".bin", ".raw"), (".txt", ".csv"), ".npy"
NUMBERED = re.compile(r"output_\d+", re.IGNORECASE)
LONGEST_NUMBER = 200  # bytes of text, with its separators


def dump_files(folder: Path) -> list[Path]:
    return [
        file for file in sorted(folder.iterdir()) if file.suffix.lower() in (*RAW, *TEXT, NUMPY)
    ]


def find_outputs(folder: Path, ports: Sequence[ContractPort]) -> list[Path]:
    """Return each output's file: `output_N`, one with the output's name, or the only file."""
    files, found = dump_files(folder), list[Path]()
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
    if values.size != (count := math.prod(port.shape)):
        raise QuantkitError(
            f"{file}: has {count_text(values.size, 'number')}, but {_describe(port)} has {count}. "
            "Save each value once, with a point for decimals, and nothing else."
        )
    is_whole = np.array_equal(values, np.rint(values))
    if np.dtype(port.type).kind not in "iu" or not is_whole:
        return values.astype(np.float32).reshape(port.shape)
    limits = np.iinfo(port.type)
    if (outside := values[(values < limits.min) | (values > limits.max)]).size:
        raise QuantkitError(
            f"{file}: holds {outside[0]:g}, but {_describe(port)} goes from {limits.min} to "
            f"{limits.max}. Read the buffer as {port.type}."
        )
    return values.astype(port.type).reshape(port.shape)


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
    as_floats = f", or {4 * count} as float32" * may_be_widened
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
    return f"the output {port.name!r}, {port.type} {shape_text(port.shape)},"
