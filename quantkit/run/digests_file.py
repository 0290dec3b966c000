"""digests.json: the digest of each file of a run, by which a later edit is noticed."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from quantkit.utils.hashing import files_digest
from quantkit.utils.paths import file_errors
from quantkit.utils.records import Record
from quantkit.utils.text_files import read_toml

# Git may change the line ends of these files.
TEXT_SUFFIXES = {".json", ".toml", ".html", ".param", ".table", ".xml", ".encodings"}
TEXT_SUFFIXES |= {".py", ".h", ".c", ".cc", ".log", ".txt", ".csv"}


class DigestsFile(Record):
    """The contents of digests.json."""

    version: Literal[1] = 1
    files: dict[str, str]
    settings: str  # of recipe.toml, without what a user may edit in it


@file_errors()
def file_digest(path: Path) -> str:
    """Return the file's SHA-256. That of a text is the same with Windows' line ends."""
    if path.suffix in TEXT_SUFFIXES:
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return files_digest([path])


def file_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in sorted(names)}


def changed_files(folder: Path, digests: Mapping[str, str]) -> list[str]:
    """Return the listed files that are in the folder, and have other content."""
    present = (name for name in digests if (folder / name).is_file())
    return [name for name in present if file_digest(folder / name) != digests[name]]


def settings_digest(recipe: Path) -> str:
    """Return the digest of a recipe's settings. `promoted` is there to be edited for a next run."""
    settings = {key: value for key, value in read_toml(recipe).items() if key != "promoted"}
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
