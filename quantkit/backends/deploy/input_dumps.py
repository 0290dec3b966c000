"""Judge the input buffers that a firmware's own preprocessing made of an export's raw samples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.deploy.board import RAW, dump_files, read_output
from quantkit.backends.deploy.image_mistakes import image_mistakes, may_have_other_rows
from quantkit.backends.deploy.raw_inputs import tolerance
from quantkit.backends.deploy.sound_mistakes import sound_mistakes
from quantkit.data.array_files import normalize_punctuation
from quantkit.errors import QuantkitError
from quantkit.formatting import listed
from quantkit.run.export_file import Contract, ContractInput, raw_input_file, read_golden
from quantkit.run.records.common import Check, Finding


@dataclass(frozen=True)
class BoardInput:
    """One input as a firmware made it. Its numbers are flat, since its rows may be too long."""

    port: ContractInput
    file: Path
    numbers: Array  # in the port's type, or floats that are not quantized yet
    raw: Array
    expected: Array

    @property
    def values(self) -> Array:
        if self.numbers.dtype.kind == "f":
            return self.numbers.astype(np.float32)
        return self.port.dequantized(self.numbers)

    @property
    def is_whole(self) -> bool:
        return self.numbers.size == self.expected.size

    @np.errstate(all="ignore")
    def check(self) -> Check:
        name, limit = f"the input {self.port.name!r}", tolerance(self.port, self.expected)
        if not self.is_whole:
            found, size = f"{self.numbers.nbytes} bytes", str(self.port.size_bytes)
            return Check(name=name, passed=False, found=found, limit=size)
        errors = self.values.reshape(self.port.shape) - self.port.dequantized(self.expected)
        error = np.abs(self.port.without_padding(errors)).max()
        step, unit = (self.port.scale, " steps") if self.port.scale else (1, "")
        found = f"off by up to {error / step:.3g}{unit}"
        return Check(name=name, passed=error <= limit, found=found, limit=f"{limit / step:.2g}")

    @np.errstate(all="ignore")
    def mistakes(self) -> list[Finding]:
        find = sound_mistakes if self.port.audio else image_mistakes
        known = find(self.port, self.raw, np.nan_to_num(self.values), self.expected)
        if known:
            return known
        if np.ptp(self.values) == 0:
            kind, cause = "constant-input", f"{self.file.name} was probably never written."
            evidence = f"All its numbers are {self.numbers[0]:g}."
        else:
            kind, cause = (
                "other-input",
                f"{self.file.name} was made of another sample, or in another way.",
            )
            evidence = "None of the usual mistakes explains it."
        mend = (
            f"Give {self.port.raw_file} to the preprocessing, and save the buffer before "
            "the model runs. deploy.c has the right steps."
        )
        return [Finding(kind=kind, cause=cause, evidence=evidence, mend=mend)]


def input_files(contract: Contract, dumps: Path) -> dict[int, Path]:
    """Return each `input_N` in the folder, unless that is the name of another port."""
    found = {}
    for index, port in enumerate(contract.inputs):
        others = [each for each in (*contract.inputs, *contract.outputs) if each is not port]
        names = {normalize_punctuation(name) for p in others for name in (p.name, p.model_name)}
        files = [file for file in dump_files(dumps) if file.stem.lower() == f"input_{index}"]
        files = [file for file in files if normalize_punctuation(file.stem) not in names]
        if len(files) > 1:
            raise QuantkitError(
                f"{dumps}: {listed(file.name for file in files)} are for {port.name!r}. Keep one."
            )
        if files:
            found[index] = files[0]
    return found


def read_inputs(export: Path, contract: Contract, dumps: Path) -> Iterator[BoardInput]:
    """Yield the dumps of inputs that have a raw sample. A copy of a golden input tests nothing."""
    for index, file in input_files(contract, dumps).items():
        port = contract.inputs[index]
        if not (port.raw_file and port.raw_shape):
            continue
        raw = _read_exported(export / port.raw_file, "<i2" if port.audio else "u1", port.raw_shape)
        expected = _read_exported(export / raw_input_file(index), port.type, port.shape)
        dump = BoardInput(port, file, _read_numbers(file, port), raw, expected)
        is_copy = replace(dump, expected=read_golden(export, port)).check().passed
        if dump.check().passed or not is_copy:
            yield dump


def _read_numbers(file: Path, port: ContractInput) -> Array:
    count, rest = divmod(file.stat().st_size, np.dtype(port.type).itemsize)
    if file.suffix.lower() in RAW and not rest and may_have_other_rows(port, count):
        return np.fromfile(file, port.type)
    return read_output(file, port).ravel()


def _read_exported(file: Path, dtype: str, shape: tuple[int, ...]) -> Array:
    if not file.is_file() or file.stat().st_size != np.prod(shape) * np.dtype(dtype).itemsize:
        raise QuantkitError(f"{file} is missing or damaged. Export again.")
    return np.fromfile(file, dtype).reshape(shape)
