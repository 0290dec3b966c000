"""Put a folder in place whole, or not at all."""

import ctypes
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.utils.scratch import clear_abandoned, scratch_folder

Pieces = Iterable[bytes | memoryview]
AT_FDCWD, RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A new folder to fill, which takes the place of `folder` if nothing is raised."""
    place = folder.resolve()
    with _writing(folder), scratch_folder(place.parent, _prefix(place)) as staging:
        (new := staging / "new").mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        try:
            _swap(new, place)
        finally:
            _restorer(place)(staging)


def prepare_place(folder: Path) -> None:
    """Clear what killed runs left, and fail now if the folder could not be written later."""
    place = folder.resolve()
    if os.path.ismount(place):
        raise QuantkitError(f"--out {folder} is a mount point. Give a folder inside it.")
    home = next(parent for parent in place.parents if parent.exists())
    with _writing(folder, make_home=False), scratch_folder(home, _prefix(place)):
        clear_abandoned(home, _prefix(place), _restorer(place))


def clear_leftovers_in(folder: Path) -> None:
    """Of killed writers of its subfolders."""
    for lock in list(folder.glob(".*.quantkit-*.lock")):
        place = folder / lock.name[1:].rpartition(".quantkit-")[0]
        clear_abandoned(folder, _prefix(place), _restorer(place))


def write_files(folder: Path, files: Mapping[str, Pieces]) -> None:
    for name, pieces in files.items():
        with (folder / name).open("wb") as file:
            file.writelines(pieces)


@contextmanager
def _writing(folder: Path, make_home: bool = True) -> Iterator[None]:
    try:
        if make_home:
            folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise QuantkitError(
            f"cannot write {folder}: {error.strerror}. Fix that, or give another --out."
        ) from error


def _prefix(place: Path) -> str:
    return f".{place.name}.quantkit-"


def _swap(new: Path, place: Path) -> None:
    with suppress(OSError):  # It fails if a run is there, even one that came just now.
        new.rename(place)
        return
    if not _exchange(new, place):
        place.rename(new.with_name("old"))
        new.rename(place)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    call = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    paths = (AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second))
    return call is not None and bool(call(*paths, RENAME_EXCHANGE) == 0)


def _restorer(place: Path) -> Callable[[Path], None]:
    """Without an exchange, the earlier run is aside for a moment. This puts it back."""

    def restore(staging: Path) -> None:
        if (staging / "old").exists() and not place.exists():
            (staging / "old").rename(place)

    return restore
