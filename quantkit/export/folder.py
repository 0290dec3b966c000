"""Write a run folder whole or not at all, and never over anything but an earlier run."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from quantkit.errors import QuantkitError

QUANTIZED_MODEL = "model.quant.onnx"
FLOAT_MODEL = "model.float.onnx"
ENCODINGS = "encodings.json"
REPORT = "report.json"
REPORT_PAGE = "report.html"
RECIPE = "recipe.toml"
RUN_FILES = {QUANTIZED_MODEL, FLOAT_MODEL, ENCODINGS, REPORT, REPORT_PAGE, RECIPE}
DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}


def check_destination(folder: Path, sources: Iterable[Path] = ()) -> None:
    """`sources` are the user's files, which must not go down with an earlier run."""
    mend = "Give --out a new folder, an empty one, or an earlier run."
    home = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not home.is_dir():
        raise QuantkitError(f"--out {folder}: {home} is a file. {mend}")
    if not folder.exists():
        return
    names = {path.name for path in folder.iterdir()} - DESKTOP_LITTER
    if others := sorted(names - RUN_FILES if is_run(folder) else names):
        listed = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
        raise QuantkitError(f"--out {folder} holds other files ({listed}). {mend}")
    for source in (*sources, Path.cwd()):
        if source.resolve().is_relative_to(folder.resolve()):
            raise QuantkitError(f"--out {folder} would be replaced, with {source} in it. {mend}")


def is_run(folder: Path) -> bool:
    marker = folder / ENCODINGS
    return marker.is_file() and b'"quantkit.encodings"' in marker.read_bytes()


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """The files are written beside the folder, which is then swapped for them."""
    place = folder.resolve()
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{place.name}.", dir=place.parent))
        new, old = staging / "new", staging / "old"
        try:
            new.mkdir()
            for name, content in files.items():
                with (new / name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            check_destination(folder)  # Calibration took a while.
            if place.exists():
                place.rename(old)
            new.rename(place)
        finally:
            if old.exists() and not place.exists():
                old.rename(place)
            shutil.rmtree(staging)
    except OSError as error:
        raise QuantkitError(
            f"cannot write {folder}: {error.strerror}. Mend that, or give another --out."
        ) from error
