"""Find the folders and list files that a data.yaml names."""

import logging
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from quantkit.data.data_yaml import DataYaml
from quantkit.data.paths import FileFinder
from quantkit.errors import QuantkitError
from quantkit.utils.paths import real_path

log = logging.getLogger(__name__)


def find_root(data: DataYaml) -> Path | None:
    """Return the folder that `path` means: the first in which most of the images are found."""
    here = data.file.parent
    bases = [here, Path()]
    if data.path:  # Ultralytics keeps its data in `datasets`, in or beside the project's folder.
        bases += [base / folder for folder in ("datasets", "../datasets") for base in bases]
    roots = [root for base in bases if (root := _find(base, data.path or "."))]
    if not data.path and any(_in_root(here, name) for name in (*data.train, *data.val)):
        return here
    counts = [sum(bool(_in_root(r, name)) for name in (*data.train, *data.val)) for r in roots]
    best = [root for root, count in zip(roots, counts, strict=True) if count == max(counts) > 0]
    if not best:
        return None
    is_relative = not all(PureWindowsPath(name).root for name in (*data.train, *data.val))
    if is_relative:
        _check_only_one(data, data.path, best)
    return best[0]


def find_places(data: DataYaml, root: Path | None, key: str, names: Sequence[str]) -> list[Path]:
    """Return the folder or the list file of each of the `names` under `key`."""
    places = []
    for name in names:
        if found := _in_root(root, name) if root else []:
            _check_only_one(data, name, found)
        places.append(found[0] if found else _moved(data, key, name))
    return places


def _in_root(root: Path, name: str) -> list[Path]:
    """Roboflow writes `../train/images` for a folder that lies beside the data.yaml."""
    spellings = dict.fromkeys([name, name.replace("\\", "/").removeprefix("../")])
    return [place for spelling in spellings if (place := _find(root, spelling))]


def _moved(data: DataYaml, key: str, name: str) -> Path:
    """Find a path that was written on another machine, by its end, beside the data.yaml."""
    written, here = PureWindowsPath(data.path, name), data.file.parent
    shortest = min(len(PureWindowsPath(name).parts), 2)  # `images` alone may be another subset.
    for start in range(bool(written.anchor), len(written.parts) - shortest + 1):
        if place := _find(here, "/".join(written.parts[start:])):
            log.warning(
                "%s: %s does not exist, so %s is used.", data.file, written.as_posix(), place
            )
            return place
    raise QuantkitError(
        f"{data.file}: {written.as_posix()[:300]}, of `{key}`, does not exist. Paths are relative "
        "to this file, to the current folder, or to `datasets` in or beside either. Nothing is "
        f"downloaded. Set `path` to the dataset's folder, or remove `{key}` if you lack its images."
    )


def _find(folder: Path, name: str) -> Path | None:
    finder = FileFinder([folder], ())
    return finder.folder(name) or finder.file(name)


def _check_only_one(data: DataYaml, name: str, places: Sequence[Path]) -> None:
    if other := next((p for p in places if real_path(p) != real_path(places[0])), None):
        raise QuantkitError(
            f"{data.file}: {name!r} fits both {real_path(places[0])} and {real_path(other)}. "
            "Write the full path of the one that you mean."
        )
