"""Temporary folders that the next run clears if their owner was killed."""

import glob
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from quantkit.errors import QuantkitError
from quantkit.utils.arrays import Array

TOKEN_BYTES = 8


@contextmanager
def scratch_folder(home: Path, prefix: str) -> Iterator[Path]:
    """Its owner holds a lock beside it, which the system releases however the owner ends."""
    folder = home / f"{prefix}{secrets.token_hex(TOKEN_BYTES)}"
    lock = folder.with_name(f"{folder.name}.lock")
    try:
        with FileLock(lock):
            try:
                folder.mkdir(mode=0o700)
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        lock.unlink(missing_ok=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    home, prefix = Path(tempfile.gettempdir()), "quantkit-"
    clear_abandoned(home, prefix)
    with scratch_folder(home, prefix) as folder:
        yield folder


def clear_abandoned(home: Path, prefix: str, rescue: Callable[[Path], None] | None = None) -> None:
    for lock in home.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 2 * TOKEN_BYTES}.lock"):
        with suppress(OSError):  # Its owner is alive, or is another user.
            with FileLock(lock, timeout=0):
                if rescue:
                    rescue(lock.with_suffix(""))
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink(missing_ok=True)


def spill(file: Path, array: Array) -> None:
    try:
        np.save(file, array)
    except OSError as error:
        raise QuantkitError(
            f"cannot write a temporary file in {file.parent.parent}: "
            f"{error.strerror or 'no space'}. Free some space there, or set TMPDIR."
        ) from error
