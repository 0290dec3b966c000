"""Read arrays from files: samples in .npy and .npz files, and the tensors that a device dumped."""

import math
import re
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed, Shape, fits
from quantkit.data.inputs import Input
from quantkit.errors import NPZ_ARRAYS, NPZ_BYTES, QuantkitError, located
from quantkit.files.text import read_text
from quantkit.formatting import shape_text

SUFFIXES = {".npy", ".npz"}
# numpy parses a header with `ast`, which Python 3.11 cannot do on two threads at once.
_READ_LOCK = threading.Lock()

# RKNN's accuracy analysis writes these next to `golden`, which holds the float model's tensors.
DUMP_FOLDERS = ("runtime", "simulator")


@dataclass(frozen=True)
class ArrayLayout:
    """The way in which a stored array divides into samples of one input."""

    stored: tuple[int, ...]  # the number of samples, then the shape of one sample
    order: tuple[int, ...]  # the transposition that puts a sample into the input's layout

    @property
    def count(self) -> int:
        return self.stored[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored[1 + axis] for axis in self.order)

    def sample(self, array: Array, row: int) -> Array:
        if array.size != math.prod(self.stored):
            raise QuantkitError("it has changed since the run began. Run again.")
        return np.array(array.reshape(self.stored)[row]).transpose(self.order)


_cached_layout = lru_cache(ArrayLayout)  # Most samples of a long list can share one layout.


def open_arrays(path: Path) -> Array | Feed:
    """Open an .npy or .npz file. An .npy is memory-mapped, so only the rows in use are read."""
    with _reading():
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            members = content.zip.infolist()
            NPZ_ARRAYS.check(len(members))
            NPZ_BYTES.check(sum(member.file_size for member in members))
            return dict(content)


def add_arrays(archive: zipfile.ZipFile, arrays: Feed) -> None:
    """Write the members of an .npz. Unlike `numpy.savez`, it takes any name, and stores no time."""
    for name, array in arrays.items():
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)


def pick(content: Array | Feed, model_input: Input, exclusive: bool) -> Array:
    """Select one input's array from a file's content.

    `exclusive` means that no other input takes its array from this content.
    """
    if not isinstance(content, dict):
        if not exclusive:
            raise QuantkitError(
                "it gives one array, but the model has several inputs. "
                "Give a file for each input, or one .npz keyed by input name."
            )
        return as_array(content)
    if model_input.name in content:
        return as_array(content[model_input.name])
    if exclusive and len(content) == 1:
        return as_array(next(iter(content.values())))
    raise QuantkitError(
        f"it has no array for {model_input}, only {list(content)}. Key the arrays by input name."
    )


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def as_array(value: Any) -> Array:
    """Convert any values, also a tensor that needs a gradient or is on another device."""
    try:
        if is_tensor(value):
            value = value.detach().cpu()
        if "bfloat16" in str(getattr(value, "dtype", "")):  # numpy itself has no such type.
            value = value.float() if is_tensor(value) else np.asarray(value, np.float32)
        return np.asarray(value)
    except Exception as error:  # The user's object may raise anything.
        raise QuantkitError(
            f"its {type(value).__name__} cannot become an array: {error}. Give arrays or tensors."
        ) from error


def find_layout(shape: tuple[int, ...], model_input: Input) -> ArrayLayout:
    """Return the layout in which an array of this shape fits the input, or raise an error."""
    wanted = model_input.shape if model_input.shape is not None else shape
    layout, orders = model_input.layout, _orders(model_input.layout, len(wanted))
    for order in orders:
        as_stored = tuple(wanted[order.index(axis)] for axis in range(len(order)))
        stored = _as_samples(shape, as_stored)
        if stored and 0 not in shape[:1]:
            return _cached_layout(stored, order)
    if layout and model_input.axis("c") == 1 and len(shape) == 2:
        sides = {"h": shape[0], "w": shape[1]}
        grey = tuple(sides.get(letter, 1) for letter in layout)
        if fits(grey, wanted):
            return _cached_layout((1, *grey), orders[0])
    raise QuantkitError(
        f"its shape {shape_text(shape)} does not fit {model_input}. "
        "Save it in that shape, or fix --input-shape."
    )


def find_dumps(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Return the file of each tensor that a device or a vendor's simulator wrote to the folder.

    A file has the name of its tensor, but the punctuation in the name may differ.
    """
    folder = next((folder / name for name in DUMP_FOLDERS if (folder / name).is_dir()), folder)
    files = [*sorted(folder.rglob("*.txt")), *sorted(folder.rglob("*.npy"))]
    exact = {file.stem: file for file in files}
    loose = {normalize_punctuation(file.stem): file for file in files}
    keys = {name: normalize_punctuation(name) for name in names}
    counts = Counter(keys.values())
    dumps = {name: loose[key] for name, key in keys.items() if key in loose and counts[key] == 1}
    return dumps | {name: exact[name] for name in keys if name in exact}


def read_dump(path: Path, shape: tuple[int, ...]) -> Array:
    """Read a dump in the tensor's shape. Channels-last and flat dumps are converted."""
    values = _read_array(path) if path.suffix == ".npy" else _read_numbers(path)
    is_channels_last = len(shape) == 4 and values.shape == (shape[0], *shape[2:], shape[1])
    if is_channels_last and values.shape != shape:
        return values.transpose(0, 3, 1, 2)
    flat, squeezed = (math.prod(shape),), tuple(size for size in shape if size != 1)
    if np.squeeze(values).shape not in (flat, squeezed):
        raise QuantkitError(
            f"{path}: has the shape {list(values.shape)}, but its tensor has {list(shape)}. "
            "Dump the same model, for the first sample of --dataset."
        )
    return values.reshape(shape)


def normalize_punctuation(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with _READ_LOCK:
            yield
    except FileNotFoundError as error:
        raise QuantkitError(f"no such file: {error.filename}. Check the path.") from error
    except (PermissionError, IsADirectoryError) as error:
        raise QuantkitError(f"it cannot be read: {error.strerror}. Check the path.") from error
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        TokenError,
    ) as error:
        raise QuantkitError(
            "it is damaged, or not an array of numbers. Save it again with numpy.save."
        ) from error


def _orders(layout: str | None, rank: int) -> list[tuple[int, ...]]:
    """Return the transpositions to try: none, then those that move the channels."""
    same, last = tuple(range(rank)), rank - 1
    if layout:
        no_channels = layout.replace("c", "")
        other = no_channels.replace("h", "ch") if layout.endswith("c") else no_channels + "c"
        return [same, tuple(other.index(letter) for letter in layout)]
    if rank > 2:  # The channels may be stored last or first.
        return [same, (0, last, *range(1, last)), (0, *range(2, rank), 1)]
    return [same]


def _as_samples(shape: tuple[int, ...], wanted: Shape) -> tuple[int, ...] | None:
    """Return `shape` as (number of samples, *shape of one), or None if it does not fit."""
    batch = wanted[0] if wanted else None
    if fits(shape, wanted):
        return (1, *shape)
    if batch in (1, None) and fits((1, *shape), wanted):
        return (1, 1, *shape)
    if batch and shape and shape[0] % batch == 0 and fits((batch, *shape[1:]), wanted):
        return (shape[0] // batch, batch, *shape[1:])
    return shape if shape and fits(shape[1:], wanted) else None


def _read_array(path: Path) -> Array:
    with located(path):
        return np.asarray(open_arrays(path))


def _read_numbers(path: Path) -> Array:
    try:
        return np.array(read_text(path).text.replace(",", " ").split(), np.float32)
    except ValueError as error:
        raise QuantkitError(f"{path}: is not a list of numbers. Dump the tensor again.") from error
