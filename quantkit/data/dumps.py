"""Tensors of one sample that a device or a vendor's simulator wrote to a folder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from quantkit.data.array_files import open_arrays
from quantkit.errors import QuantkitError, located
from quantkit.utils.arrays import Array

# RKNN's accuracy analysis writes these beside `golden`, which holds the float model's.
SUBFOLDERS = ("runtime", "simulator")


def find_dumps(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """A file is named after its tensor, with any punctuation in place of the tensor's own."""
    folder = next((folder / name for name in SUBFOLDERS if (folder / name).is_dir()), folder)
    files = [file for suffix in (".txt", ".npy") for file in sorted(folder.rglob(f"*{suffix}"))]
    exact, loose = {file.stem: file for file in files}, {_plain(file.stem): file for file in files}
    alike = defaultdict(list)
    for name in names:
        alike[_plain(name)].append(name)
    found = {own[0]: loose[key] for key, own in alike.items() if len(own) == 1 and key in loose}
    return found | {name: exact[name] for own in alike.values() for name in own if name in exact}


def read_dump(path: Path, shape: tuple[int, ...]) -> Array:
    """In the tensor's shape. Channels-last and flat dumps are put right."""
    with located(path):
        values = np.asarray(open_arrays(path)) if path.suffix == ".npy" else _read_numbers(path)
    if (
        len(shape) == 4
        and values.shape != shape
        and values.shape == (shape[0], *shape[2:], shape[1])
    ):
        return values.transpose(0, 3, 1, 2)
    if np.squeeze(values).shape not in ((int(np.prod(shape)),), tuple(n for n in shape if n != 1)):
        raise QuantkitError(
            f"{path}: has the shape {list(values.shape)}, but its tensor has {list(shape)}. "
            "Dump the same model, for the first sample of --dataset."
        )
    return values.reshape(shape)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _read_numbers(path: Path) -> Array:
    try:
        return np.array(path.read_text().replace(",", " ").split(), np.float32)
    except (OSError, ValueError) as error:
        raise QuantkitError("it is not a list of numbers. Dump the tensor again.") from error
