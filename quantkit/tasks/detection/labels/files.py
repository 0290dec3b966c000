"""Find the label file of each image, for formats that have one file for each."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from quantkit.data.paths import FileFinder, plain
from quantkit.data.sample import Sample
from quantkit.tasks.shared_labels import check_not_shared

Rule = Callable[[Path], Path]  # from an image's folder to that of its label file


def labels_beside(images: Path) -> Path:
    """Apply YOLO's rule: the last `images` in the path becomes `labels`, if there is one."""
    for folder in (images, *images.parents):
        if plain(folder.name) == "images":
            return folder.with_name("labels") / images.relative_to(folder)
    return images


def find_by_rule(rule: Rule, samples: Sequence[Sample], suffix: str) -> list[Path | None]:
    """Return each sample's label file, whose name may differ from the image's in letter case."""
    finder = FileFinder([Path()], ())
    wanted = [rule(_folder(sample)) / (sample.file.stem + suffix) for sample in samples]
    found = [finder.file(str(path)) for path in wanted]
    owned = set(wanted)  # If there are both a.png and A.png, a.txt belongs to the first only.
    return [f if f == w or f not in owned else None for f, w in zip(found, wanted, strict=True)]


def find_in_folder(folder: Path, samples: Sequence[Sample], suffix: str) -> list[Path | None]:
    """Return each sample's label file, by the one rule that finds the most files in the folder."""
    found = max(
        (find_by_rule(rule, samples, suffix) for rule in _rules(_absolute(folder), samples)),
        key=lambda files: len(set(files) - {None}),
    )
    labelled = [(sample, file) for sample, file in zip(samples, found, strict=True) if file]
    check_not_shared(folder, (str(file) for _, file in labelled), [s for s, _ in labelled])
    # Messages show a file's path as the user gave it.
    return [file and folder / os.path.relpath(file, folder) for file in found]


def _rules(folder: Path, samples: Sequence[Sample]) -> Iterator[Rule]:
    """Yield the ways in which the folder may be arranged. The first wins a tie."""
    folders = sorted({_folder(sample) for sample in samples})
    common = Path(os.path.commonpath(folders))
    for root in (common, *common.parents):
        if (folder / common.relative_to(root)).is_dir():
            yield _mirror(root, folder)
    yield lambda _: folder
    if all(labels_beside(images).is_relative_to(folder) for images in folders):
        yield labels_beside


def _mirror(images_root: Path, labels_root: Path) -> Rule:
    return lambda images: labels_root / images.relative_to(images_root)


def _folder(sample: Sample) -> Path:
    return _absolute(sample.file.parent)


def _absolute(path: Path) -> Path:
    """Remove `..`, but keep links: `images` is often a link to a folder with another name."""
    return Path(os.path.abspath(path))  # noqa: PTH100
