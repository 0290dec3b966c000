"""Storage for the activations of many samples, while a graph runs one segment at a time."""

import threading
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from pathlib import Path

import numpy as np

from quantkit.utils.arrays import Array, Feed
from quantkit.utils.scratch import spill


class ActivationStore:
    """A store that keeps up to `budget` bytes in memory, and the rest in files in `scratch`."""

    def __init__(self, samples: int, budget: float, scratch: Path) -> None:
        self._tensors: list[dict[str, Array | Path]] = [{} for _ in range(samples)]
        self._free_bytes = budget
        self._files = (scratch / f"{id(self)}-{number}.npy" for number in count())
        self._lock = threading.Lock()

    def get(self, sample: int, names: Iterable[str]) -> Feed:
        entries = {name: self._tensors[sample][name] for name in names}
        with self._lock:  # Python 3.11 cannot parse two .npy headers at once.
            return {name: np.load(a) if isinstance(a, Path) else a for name, a in entries.items()}

    def put(self, sample: int, tensors: Mapping[str, Array]) -> None:
        for name, array in tensors.items():
            size = getattr(array, "nbytes", 0)  # A sequence of tensors is a list.
            with self._lock:
                file = next(self._files) if size > self._free_bytes else None
                self._free_bytes -= 0 if file else size
            if file:
                spill(file, array)
            # Copy it: a view would keep the whole memory arena of its onnxruntime session alive.
            self._tensors[sample][name] = file or array.copy()

    def keep_only(self, sample: int, names: Collection[str]) -> None:
        for name in [name for name in self._tensors[sample] if name not in names]:
            dropped = self._tensors[sample].pop(name)
            if isinstance(dropped, Path):
                dropped.unlink()
            else:
                with self._lock:
                    self._free_bytes += getattr(dropped, "nbytes", 0)
