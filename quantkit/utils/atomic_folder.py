"""Replace a folder atomically: either all of its new files appear, or none do."""

import ctypes
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.utils.paths import check_path
from quantkit.utils.scratch import clear_abandoned, scratch_folder

Pieces = Iterable[bytes | memoryview]
AT_FDCWD, RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a new folder to fill. It replaces `folder` if the block raises no exception."""
    destination = folder.resolve()
    with _writing(folder), scratch_folder(destination.parent, _prefix(destination)) as staging:
        (new := staging / "new").mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        try:
            _swap(new, destination)
        finally:
            _restorer(destination)(staging)


def prepare_destination(folder: Path) -> None:
    """Remove the leftovers of killed runs, and fail early if `folder` cannot be written."""
    check_path(folder)
    destination = folder.resolve()
    if os.path.ismount(destination):
        raise QuantkitError(f"--out {folder} is a mount point. Give a folder inside it.")
    ancestor = next(parent for parent in destination.parents if parent.exists())
    with _writing(folder, make_parent=False), scratch_folder(ancestor, _prefix(destination)):
        clear_abandoned(ancestor, _prefix(destination), _restorer(destination))


def clear_leftovers_in(folder: Path) -> None:
    """Remove the staging folders that killed processes left inside `folder`."""
    for lock in list(folder.glob(".*.quantkit-*.lock")):
        destination = folder / lock.name[1:].rpartition(".quantkit-")[0]
        clear_abandoned(folder, _prefix(destination), _restorer(destination))


def write_files(folder: Path, files: Mapping[str, Pieces]) -> None:
    for name, pieces in files.items():
        with (folder / name).open("wb") as file:
            file.writelines(pieces)


@contextmanager
def _writing(folder: Path, make_parent: bool = True) -> Iterator[None]:
    try:
        if make_parent:
            folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise QuantkitError(
            f"cannot write {folder}: {error.strerror}. Fix that, or give another --out."
        ) from error


def _prefix(destination: Path) -> str:
    return f".{destination.name}.quantkit-"


def _swap(new: Path, destination: Path) -> None:
    with suppress(OSError):  # The rename fails if a run is there, even a very recent one.
        new.rename(destination)
        return
    if not _exchange(new, destination):
        destination.rename(new.with_name("old"))
        new.rename(destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Return False if the system cannot do that."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    paths = (AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second))
    return renameat2 is not None and bool(renameat2(*paths, RENAME_EXCHANGE) == 0)


def _restorer(destination: Path) -> Callable[[Path], None]:
    """Return a function that restores the earlier run after an interrupted swap.

    Without an atomic exchange, `_swap` moves the earlier run into the staging folder for a moment.
    """

    def restore(staging: Path) -> None:
        if (staging / "old").exists() and not destination.exists():
            (staging / "old").rename(destination)

    return restore
