"""Keep the memory of the process low: arrays in temporary files, and handing freed memory back.

An array on disk, such as a weight of a large model, is memory-mapped and read-only, so all code can
read it like any other. A page that was read would stay in memory. So a thread keeps handing the
pages back to the system's file cache, and a loop over all layers holds only the last few.
"""

import ctypes
import math
import mmap
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from quantkit.arrays import Array
from quantkit.files.folders import temporary_folder, writing_in

FILE_BYTES = 2**28  # Arrays share files, because each mapped file stays open.
ALIGNMENT = 64
RELEASE_SECONDS = 0.01

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -2, -3, -4  # from malloc.h
REUSING_HEAP = {M_TRIM_THRESHOLD: 2**31 - 1, M_TOP_PAD: 2**24, M_MMAP_MAX: 0}
# glibc cannot be asked for its settings. It reaches these by itself, with large arrays.
USUAL_HEAP = {M_TRIM_THRESHOLD: 2**26, M_TOP_PAD: 2**17, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}
LARGE_BLOCK_BYTES = 2**20


class _Folder:
    """A scratch folder that is removed with its last file. Its thread ends then too."""

    def __init__(self) -> None:
        stack = ExitStack()
        self.path = stack.enter_context(temporary_folder())
        weakref.finalize(self, stack.close)
        if hasattr(mmap, "MADV_DONTNEED"):
            threading.Thread(target=_release_pages, args=[weakref.ref(self)], daemon=True).start()


class _File(mmap.mmap):
    """A mapped file that is removed with its last array."""

    folder: _Folder
    path: Path
    used: int


_files: weakref.WeakValueDictionary[Path, _File] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_reusers: list[None] = []  # one for each command that reuses freed memory


def on_disk(array: Array) -> Array:
    """Return a copy in a temporary file. It keeps the order in memory, on which sums depend."""
    if is_on_disk(array) or not array.size or array.dtype.hasobject:
        return array
    axes = np.argsort(np.negative(array.strides), kind="stable")
    ordered = np.asarray(array.transpose(axes), order="C")
    with _lock:
        file = _file_with_room(array.nbytes)
        offset = file.used
        file.used += math.ceil(array.nbytes / ALIGNMENT) * ALIGNMENT
    # On a full disk, a write through the map would kill the process.
    with writing_in(file.folder.path), file.path.open("r+b") as handle:
        handle.seek(offset)
        handle.write(ordered.ravel().view(np.uint8).data)
    return np.ndarray(ordered.shape, array.dtype, file, offset).transpose(np.argsort(axes))


def is_on_disk(array: Array) -> bool:
    return isinstance(_owner(array), _File)


def place_of(array: Array) -> tuple[Path, int]:
    """Return the file of an array on disk, and its offset. All such files are in one folder."""
    file = _owner(array)
    assert isinstance(file, _File)
    return file.path, array.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data


def trim_heap() -> None:
    """glibc keeps freed memory, apart for each thread, so the peaks of the stages would add up."""
    if not reuses_freed_memory():
        _call_glibc("malloc_trim", 0)


def reuses_freed_memory() -> bool:
    return bool(_reusers)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Hand no memory back inside the block. Getting new pages can take a third of the time."""
    _reusers.append(None)
    _set_heap(REUSING_HEAP)
    try:
        yield
    finally:
        _reusers.pop()
        if not reuses_freed_memory():
            _set_heap(USUAL_HEAP)
            trim_heap()


def unmap_large_blocks() -> None:
    """From now on, free each large block at once. This is slower, but the heap cannot fragment."""
    _set_heap({M_MMAP_THRESHOLD: LARGE_BLOCK_BYTES})


def _owner(array: object) -> object:
    return _owner(array.base) if isinstance(array, np.ndarray) else array


def _file_with_room(size: int) -> _File:
    files = list(_files.values())
    if files and files[-1].used + size <= len(files[-1]):
        return files[-1]
    folder = files[-1].folder if files else _Folder()
    path = folder.path / secrets.token_hex(8)
    with writing_in(folder.path), path.open("w+b") as handle:
        handle.truncate(max(size, FILE_BYTES))
        file = _files[path] = _File(handle.fileno(), 0, access=mmap.ACCESS_READ)
    file.folder, file.path, file.used = folder, path, 0
    weakref.finalize(file, _remove, path)
    return file


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _release_pages(folder: weakref.ref[_Folder]) -> None:
    while folder():
        with _lock:
            for file in _files.values():
                file.madvise(mmap.MADV_DONTNEED)
                del file  # A reference would keep the file while the thread sleeps.
        time.sleep(RELEASE_SECONDS)


def _set_heap(settings: Mapping[int, int]) -> None:
    for setting, value in settings.items():
        _call_glibc("mallopt", setting, value)


def _call_glibc(name: str, *arguments: int) -> None:
    """With another C library, nothing happens."""
    if os.name == "posix" and hasattr(ctypes.CDLL(None), name):
        getattr(ctypes.CDLL(None), name)(*arguments)
