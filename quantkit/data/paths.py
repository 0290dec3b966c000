"""Find the files that a name in a list stands for."""

import glob
import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from quantkit.utils import capacity


class FileFinder:
    """`suffixes` are those that count in a folder or a glob; if there are none, all do."""

    def __init__(self, homes: Sequence[Path], suffixes: Collection[str]) -> None:
        self._homes, self._suffixes = homes, suffixes
        self._names = cache(_names_by_plain_spelling)

    def file(self, name: str) -> Path | None:
        # Unlike Path.is_file, os.path.isfile is simply false for a name that is too long.
        return next(filter(os.path.isfile, self._paths(name)), None)

    def files(self, name: str) -> list[Path] | None:
        """Those of a file's name, a folder or a glob; None if it is none of those."""
        if file := self.file(name):
            return [file]
        if folder := next(filter(os.path.isdir, self._paths(name)), None):
            return self._wanted(_walk(folder))
        for home, pattern in self._spellings(name) if glob.has_magic(name) else ():
            with suppress(ValueError, OSError):  # It was no pattern after all.
                if files := self._wanted(_matches(home / pattern.anchor, pattern)):
                    return files
        return None

    def _wanted(self, paths: Iterator[Path]) -> list[Path]:
        files = []
        for path in paths:
            if not self._suffixes or path.suffix.lower() in self._suffixes:
                files.append(path)
                capacity.SAMPLES.check(len(files))
        return sorted(filter(Path.is_file, files))

    def _spellings(self, name: str) -> list[tuple[Path, Path]]:
        names = dict.fromkeys((name, name.replace("\\", "/"))) if name and "\0" not in name else ()
        # Path.expanduser would raise for a name such as ~notes.
        return [(home, Path(os.path.expanduser(n))) for home in self._homes for n in names]  # noqa: PTH111

    def _paths(self, name: str) -> Iterator[Path]:
        spellings = self._spellings(name)
        yield from (home / path for home, path in spellings)
        yield from (self._respelt(home, path) for home, path in spellings)

    def _respelt(self, home: Path, path: Path) -> Path:
        """Windows and macOS ignore letter case, so a list made there may not match the files."""
        for part in path.parts:
            alike = self._names(home).get(plain(part), ()) if os.path.isdir(home) else ()  # noqa: PTH112
            home /= alike[0] if len(alike) == 1 else part
        return home


def plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _names_by_plain_spelling(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    with suppress(OSError):
        for path in folder.iterdir():
            names.setdefault(plain(path.name), []).append(path.name)
    return names


def _walk(folder: Path) -> Iterator[Path]:
    """Through links too, but into no folder twice."""
    seen = set()
    for home, folders, files in os.walk(folder, followlinks=True):
        is_new = (real := Path(home).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield from (Path(home, name) for name in files if is_new and not name.startswith("."))


def _matches(home: Path, pattern: Path) -> Iterator[Path]:
    parts = pattern.parts[bool(pattern.anchor) :]
    for path in home.glob(str(Path(*parts, *["*"] * (parts[-1] == "**")))):
        if all(part in parts or part[0] != "." for part in path.relative_to(home).parts):
            yield path
