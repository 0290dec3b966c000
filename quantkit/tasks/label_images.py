"""Find labels that are images: each is in one folder, and has the same stem as its sample."""

from collections.abc import Collection, Sequence
from pathlib import Path

from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.shared_labels import check_not_shared
from quantkit.utils.paths import check_path
from quantkit.utils.units import listed


def find_label_images(
    folder: Path, samples: Sequence[Sample], suffixes: Collection[str], noun: str
) -> dict[str, Path]:
    """Return the file of each sample, keyed by the sample's name. `noun` says what the file is."""
    check_path(folder)
    files: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("*")):
        if file.suffix.lower() in suffixes:
            files.setdefault(file.stem, []).append(file)
    for sample in samples:
        stem = sample.file.stem
        if sample.row:
            raise QuantkitError(
                f"{sample.file}: holds several samples, so one {noun} cannot be their label. "
                "Save each sample in a file of its own."
            )
        if stem not in files:
            name = stem + (next(iter(suffixes)) if len(suffixes) == 1 else ".*")
            raise QuantkitError(
                f"{folder}: holds no {noun} {name}, for {sample.name}. "
                f"Give the folder with a {noun} for each sample, named as the sample."
            )
        if len(files[stem]) > 1:
            raise QuantkitError(
                f"{folder}: each of {listed(file.name for file in files[stem])} may be the {noun} "
                f"for {sample.name}. Keep one."
            )
    check_not_shared(folder, (sample.file.stem for sample in samples), samples)
    return {sample.name: files[sample.file.stem][0] for sample in samples}
