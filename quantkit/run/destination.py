"""Replace an earlier run or export, and lose nothing that the user added to it or edited in it."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.files.folders import Pieces, clear_leftovers_in, replacing, write_files
from quantkit.files.paths import check_path, file_errors, real_path
from quantkit.files.structured import json_file
from quantkit.formatting import listed
from quantkit.run import folder as names
from quantkit.run.export_file import Export
from quantkit.run.folder import (
    DigestsFile,
    changed_files,
    file_digests,
    files_in,
    is_pipeline,
    is_run,
    settings_digest,
)
from quantkit.run.reading import read_record

# File managers, notebooks and Python create these without the user's knowledge.
IGNORED = {".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "__pycache__"}

Files = Mapping[str, Pieces]

log = logging.getLogger(__name__)


@dataclass
class _UsersFiles:
    """The files of a folder that are not known to be as quantkit wrote them."""

    added: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    to_save: list[str] = field(default_factory=list)  # They may go once there is a copy.

    def include(self, subfolder: str, inner: "_UsersFiles") -> None:
        self.added += (f"{subfolder}/{name}" for name in inner.added)
        self.edited += (f"{subfolder}/{name}" for name in inner.edited)
        self.to_save += (f"{subfolder}/{name}" for name in inner.to_save)

    def check(self, subject: str, fix: str) -> None:
        if self.added:
            raise QuantkitError(f"{subject} holds other files ({listed(self.added)}). {fix}")
        if self.edited:
            raise QuantkitError(
                f"{subject} holds files that were edited ({listed(self.edited)}), and would be "
                "replaced. Move them out of it or delete them, or give another --out."
            )


@file_errors()
def check_destination(folder: Path, sources: Iterable[Path] = ()) -> list[str]:
    """Raise an error unless a new run can replace `folder`. Return the files to save first.

    `sources` are the user's files, which must not be deleted together with an earlier run.
    """
    fix = "Give --out a new folder, an empty one, or an earlier run."
    check_path(folder)
    nearest_existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not nearest_existing.is_dir():
        raise QuantkitError(f"--out {folder}: {nearest_existing} is a file. {fix}")
    if not folder.exists():
        return []
    clear_leftovers_in(folder)
    found = _in_run(folder)
    found.check(f"--out {folder}", fix)
    for source in (*sources, Path.cwd()):
        if real_path(source).is_relative_to(folder.resolve()):
            raise QuantkitError(f"--out {folder} would be replaced, with {source} in it. {fix}")
    return found.to_save


@file_errors()
def check_export_destination(folder: Path) -> list[str]:
    """Raise an error unless a new export can replace `folder`. Return the files to save first."""
    fix = "Give --out a new or empty folder, or an earlier export."
    check_path(folder)
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise QuantkitError(f"{folder} is a file. {fix}")
    found = _in_export(folder) or _UsersFiles(added=_entries(folder))
    found.check(str(folder), fix)
    if Path.cwd().is_relative_to(folder.resolve()):
        raise QuantkitError(
            f"{folder} is the current folder, and would be replaced. Leave it first."
        )
    return found.to_save


def write_run(folder: Path, files: Files, models: Mapping[str, Files] | None = None) -> None:
    """Replace the run folder atomically with one that holds these files and their digests.

    A pipeline has `models`, each with the files of its own run.
    """
    with replacing(folder) as new:
        for name, own in (models or {}).items():
            (new / name).mkdir()
            write_files(new / name, own)
            write_digests(new / name, own)
        write_files(new, files)
        write_digests(new, [*files, *(f"{name}/{names.DIGESTS}" for name in models or ())])
        _save(folder, check_destination(folder))  # It may have changed during calibration.


def write_digests(run: Path, files: Iterable[str]) -> None:
    digests = DigestsFile(
        files=file_digests(run, files), settings=settings_digest(run / names.RECIPE)
    )
    (run / names.DIGESTS).write_bytes(json_file(digests))


@contextmanager
def replacing_export(folder: Path) -> Iterator[Path]:
    """Yield a new folder to fill, which then replaces the export in `folder`."""
    with replacing(folder) as new:
        yield new
        _save(folder, check_export_destination(folder))


def _entries(folder: Path) -> list[str]:
    return sorted({path.name for path in folder.iterdir()} - IGNORED)


def _in_run(run: Path) -> _UsersFiles:
    if not (is_run(run) or is_pipeline(run)):
        return _UsersFiles(added=_entries(run))
    try:
        digests = read_record(run / names.DIGESTS, DigestsFile).files
    except QuantkitError:  # Without digests, any file may have been edited.
        own = _usual_files(run)
        found = _UsersFiles(to_save=[name for name in _entries(run) if name in own])
    else:
        own, changed = {names.DIGESTS, *digests}, changed_files(run, digests)
        found = _UsersFiles(
            edited=[name for name in changed if name not in names.RECIPES and "/" not in name],
            to_save=[name for name in changed if name in names.RECIPES],
        )
    for name in _entries(run):
        if export := _in_export(run / name):
            found.include(name, export)
        elif f"{name}/{names.DIGESTS}" in own and (run / name).is_dir():  # A pipeline's model.
            found.include(name, _in_run(run / name))
        elif name not in own or (run / name).is_dir():
            found.added.append(name)
    return found


def _usual_files(run: Path) -> set[str]:
    """Return the files that this run may have. If it wrote no decode.onnx, that is the user's."""
    usual = names.RUN_FILES | {names.INPUTS, names.DIGESTS, names.FIX}
    usual |= {file.name for file in run.glob(f"{names.SOURCE_COPY}*")}
    with suppress(ValueError, AttributeError, RecursionError):
        if json.loads((run / names.ENCODINGS).read_bytes()).get("decode"):
            return usual | {names.DECODE, names.DECODE_WEIGHTS}
    return usual


def _in_export(folder: Path) -> _UsersFiles | None:
    """Return None if the folder is not an export."""
    try:
        export = read_record(folder / names.EXPORT, Export)
    except QuantkitError:
        return None
    files = [name for name in files_in(folder) if IGNORED.isdisjoint(name.split("/"))]
    own = {names.EXPORT, *export.files, *export.built_later}
    added = [name for name in files if name not in own]
    if not export.digests:
        return _UsersFiles(added, to_save=files)
    # Nothing shows how a model that was built after the export was made.
    built_later = [name for name in files if name in export.built_later]
    return _UsersFiles(added, changed_files(folder, export.digests), built_later)


def _save(folder: Path, files: list[str]) -> None:
    """Copy files to a new folder beside the one that is replaced, or beside its run."""
    if not files:
        return
    source = stem = outer = folder.resolve()
    while outer.parent.name and (is_run(outer.parent) or is_pipeline(outer.parent)):
        outer = outer.parent
        stem = outer.with_name("-".join(source.relative_to(outer.parent).parts))
    candidates = (Path(f"{stem}.old{number or ''}") for number in count())
    copy = next(path for path in candidates if not path.exists())
    for name in files:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source / name, copy / name, follow_symlinks=False)
    log.warning("%s may hold your own work, so a copy is in %s.", listed(files), copy)
