"""The files that describe an export: export.json for quantkit, and deploy.json for a firmware.

docs/reference/deploy.md explains each key.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import ConfigDict

from quantkit.arrays import Array, Feed
from quantkit.errors import QuantkitError
from quantkit.files.structured import Record
from quantkit.recipe.audio import Audio, Features
from quantkit.run.reading import read_record
from quantkit.run.records.common import Check, Decided, RunFile
from quantkit.tasks.postprocessing import Postprocessing

CONTRACT, HEADER, EXAMPLE, GOLDEN = "deploy.json", "deploy.h", "example.py", "golden"
SOURCE, SELF_TEST = "deploy.c", "self_test.c"
RAW_FOLDER = f"{GOLDEN}/raw"


class Export(RunFile, Decided):
    """The result of an export, stored as export.json. It is true if every check passed."""

    format: str
    model_sha256: str  # the digest of the run's model.quant.onnx
    files: list[str]
    checks: list[Check]
    notes: list[str]  # what was not checked, and what to do next
    overridden: list[str]  # the kinds of the reasons that --allow-unfit waived
    digests: dict[str, str]  # of `files`; empty if they are not known
    built_later: list[str]  # what the export's own script may add to its folder
    cpu_operators: list[str] | None = None  # what the toolchain left to the CPU, if it told

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)


class DevicePort(Record):
    """One input or output of an exported file. `ChipModel.port` makes it."""

    name: str  # in the exported file
    type: str
    shape: tuple[int, ...]
    layout: str | None  # such as "nhwc", where the meaning of the axes is known
    # value = (integer - zero_point) x scale. Both are None if the numbers are the values.
    scale: float | None
    zero_point: int | None
    # If set, the file applies this mean and std itself, so the port takes pixels from 0 to 255.
    built_in_mean: tuple[float, ...] | None
    built_in_std: tuple[float, ...] | None
    model_name: str
    model_shape: tuple[int, ...]
    permutation: tuple[int, ...]  # device = model.transpose(permutation).reshape(shape)
    # If one of these is set, `shape` includes padding, which follows the permutation.
    row_stride: int | None = None  # Each row of an NHWC tensor is padded to this many pixels.
    channel_block: int | None = None  # NC1HWC2: the channels lie in padded blocks of this size.

    def to_device(self, values: Array) -> Array:
        """Convert the model's tensor to the device's layout and type."""
        values = np.reshape(values, self.model_shape).transpose(self.permutation)
        values = values.reshape(self._permuted_shape if self._is_padded else self.shape)
        if self.built_in_mean and self.built_in_std:
            values = values * self._by_channel(self.built_in_std)
            values = values + self._by_channel(self.built_in_mean)
        if self.scale is not None:  # Like QuantizeLinear, this divides in float32.
            values = np.rint(values.astype(np.float32) / np.float32(self.scale))
            values = values + (self.zero_point or 0)
        if np.dtype(self.type).kind in "iu" and values.dtype.kind == "f":
            limits = np.iinfo(self.type)
            values = np.clip(np.rint(values), limits.min, limits.max)
        return np.asarray(self._with_padding(values), self.type, order="C")

    def to_model(self, values: Array) -> Array:
        """Convert the device's numbers to the model's layout and values."""
        values = np.reshape(values, self.shape)
        if self.scale is not None:
            values = self.dequantized(values)
        if self.built_in_mean and self.built_in_std:
            values = values - self._by_channel(self.built_in_mean)
            values = values / self._by_channel(self.built_in_std)
        if values.dtype == np.float16:
            values = values.astype(np.float32)
        return self.in_model_layout(values)

    def dequantized(self, values: Array) -> Array:
        """Return the values of the device's numbers, in float32 and in their own order."""
        return (values.astype(np.float32) - (self.zero_point or 0)) * np.float32(self.scale or 1)

    def in_model_layout(self, values: Array) -> Array:
        permuted = self.without_padding(values).reshape(self._permuted_shape)
        return np.asarray(permuted.transpose(np.argsort(self.permutation)), order="C")

    def without_padding(self, buffer: Array) -> Array:
        if self.channel_block:
            batch, height, width, _ = self._permuted_shape
            buffer = np.moveaxis(buffer, 1, 3).reshape(batch, height, width, -1)
        return buffer[tuple(map(slice, self._permuted_shape))] if self._is_padded else buffer

    def _with_padding(self, values: Array) -> Array:
        if self.row_stride:
            return np.pad(values, [(0, 0), (0, 0), (0, self.row_stride - values.shape[2]), (0, 0)])
        if self.channel_block:
            values = np.pad(values, [(0, 0)] * 3 + [(0, -values.shape[3] % self.channel_block)])
            return np.moveaxis(values.reshape(*values.shape[:3], -1, self.channel_block), 3, 1)
        return values

    @property
    def _is_padded(self) -> bool:
        return bool(self.row_stride or self.channel_block)

    @property
    def _permuted_shape(self) -> list[int]:
        return [self.model_shape[axis] for axis in self.permutation]

    def _by_channel(self, numbers: Sequence[float]) -> Array:
        assert self.layout
        shape = [-1 if letter == "c" else 1 for letter in self.layout]
        return np.array(numbers, np.float32).reshape(shape)


class ImagePreprocessing(Record):
    """How an image becomes the values of an input. The keys are the options of `calibrate`."""

    width: int
    height: int
    channels: int
    color: str
    resize: str
    resize_short: int | None
    interpolation: str
    pad_value: float
    mean: tuple[float, ...]  # one for each channel
    std: tuple[float, ...]
    mean_and_std_built_in: bool


class AudioPreprocessing(Audio):
    """How a clip becomes the values of an input. The keys are those of --audio, and these."""

    model_config = ConfigDict(extra="ignore")

    kind: Features
    frame_count: int
    values_per_frame: int


class ContractPort(DevicePort):
    """A port as deploy.json has it."""

    size_bytes: int
    golden_file: str


class ContractInput(ContractPort):
    """An input, and where its values come from."""

    preprocessing: ImagePreprocessing | None  # None if the input is not an image
    audio: AudioPreprocessing | None = None
    preprocess_function: str | None  # the name of the user's function, which replaces it
    fed_back_from: str | None  # the output that gives this state its next value
    raw_file: str | None = None  # a picture or a clip, to test the firmware's own preprocessing
    raw_shape: tuple[int, ...] | None = None  # [height, width, channels] of uint8, or [samples]


class DevicePostprocessing(Postprocessing):
    # "device": the tables point into the device's buffers, and decode.onnx is not needed.
    # "model": they point into the float model's outputs, which decode.onnx gives if there is one.
    reads: Literal["device", "model"]


class Contract(Record):
    """The contents of deploy.json: all that a firmware must know to run an export."""

    version: Literal[1] = 1  # Firmware reads it, so it rises only if a key changes its meaning.
    format: str
    target: str
    model_sha256: str  # the digest of the run's model.quant.onnx
    files: list[str]
    inputs: list[ContractInput]
    outputs: list[ContractPort]
    decode_file: str | None
    postprocessing: DevicePostprocessing | None
    estimates: dict[str, int]
    estimated_by: str | None
    golden_count: int = 1
    golden_sample: str | None  # the first one's name; None if it is noise
    golden_runtime: str | None  # None if the expected outputs are our simulator's


def to_device(ports: Sequence[DevicePort], tensors: Feed) -> Feed:
    """Convert the model's tensors to the device's arrays, by the device's names, in its order."""
    return {port.name: port.to_device(tensors[port.model_name]) for port in ports}


def to_model(ports: Sequence[DevicePort], arrays: Sequence[Array]) -> Feed:
    """Convert the device's arrays, in its order, to the model's tensors."""
    pairs = zip(ports, arrays, strict=True)
    return {port.model_name: port.to_model(array) for port, array in pairs}


def read_contract(export: Path) -> Contract:
    if not (export / CONTRACT).is_file():
        raise QuantkitError(
            f"{export} has no {CONTRACT}, and so no golden input. Run `quantkit export`, or give "
            "its --out as --export."
        )
    return read_record(export / CONTRACT, Contract, fix="Export again.")


def sample_folder(folder: Path, sample: int) -> Path:
    """Return where golden/, or a board's dumps, have the files of a sample."""
    return folder / str(sample) if sample else folder


def raw_input_file(index: int) -> str:
    """Return the file with the buffer that an input's raw sample must give."""
    return f"{RAW_FOLDER}/input_{index}.bin"


def golden_path(export: Path, port: ContractPort, sample: int) -> Path:
    first = export / port.golden_file
    return sample_folder(first.parent, sample) / first.name


def read_golden(export: Path, port: ContractPort, sample: int = 0) -> Array:
    file = golden_path(export, port, sample)
    if not file.is_file() or file.stat().st_size != port.size_bytes:
        raise QuantkitError(f"{file} is missing or damaged. Export again.")
    return np.fromfile(file, port.type).reshape(port.shape)
