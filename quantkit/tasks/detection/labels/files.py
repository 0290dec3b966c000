"""Find the label file of each image, for formats that have one file for each."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from quantkit.data.paths import FileFinder, plain
from quantkit.data.sample import Sample
from quantkit.tasks.shared_labels import check_not_shared

Rule = Callable[[Path], Path]  # from an image's folder to that of its label file


def _renaming(old: str, new: str) -> Rule:
    """Return the rule that the last folder named `old` in the path becomes `new`."""

    def rule(images: Path) -> Path:
        for folder in (images, *images.parents):
            if plain(folder.name) == old:
                return folder.with_name(new) / images.relative_to(folder)
        return images

    return rule


# Where YOLO, Pascal VOC and labelling tools keep an image's labels. The first wins a tie.
USUAL_RULES: dict[str, Sequence[Rule]] = {
    ".txt": (_renaming("images", "labels"), _renaming("jpegimages", "labels"), lambda path: path),
    ".xml": (
        _renaming("jpegimages", "Annotations"),
        _renaming("images", "annotations"),
        _renaming("images", "labels"),
        lambda path: path,
    ),
}


def find_beside(samples: Sequence[Sample]) -> list[Path | None]:
    """Return each sample's YOLO file, or else its Pascal VOC file, from the usual places."""
    for suffix, rules in USUAL_RULES.items():
        if any(files := _find_most(rules, samples, suffix)):
            break
    return files


def common_folder(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({file.parent for file in files}))


def find_class_list(files: Sequence[Path | None]) -> Path | None:
    """Return the classes.txt that labelImg saves among the labels, and Label Studio beside them."""
    folder = common_folder(_absolute(file) for file in files if file)
    found = FileFinder([folder, folder.parent], ()).file("classes.txt")
    return None if any(file and file.name == "classes.txt" for file in files) else found


def _find_most(rules: Iterable[Rule], samples: Sequence[Sample], suffix: str) -> list[Path | None]:
    found = (find_by_rule(rule, samples, suffix) for rule in rules)
    return max(found, key=lambda files: len(set(files) - {None}))


def find_by_rule(rule: Rule, samples: Sequence[Sample], suffix: str) -> list[Path | None]:
    """Return each sample's label file, whose name may differ from the image's in letter case."""
    finder = FileFinder([Path()], ())
    wanted = [rule(_folder(sample)) / (sample.file.stem + suffix) for sample in samples]
    found = [finder.file(str(path)) for path in wanted]
    owned = set(wanted)  # If there are both a.png and A.png, a.txt belongs to the first only.
    return [f if f == w or f not in owned else None for f, w in zip(found, wanted, strict=True)]


def find_in_folder(folder: Path, samples: Sequence[Sample], suffix: str) -> list[Path | None]:
    """Return each sample's label file, by the one rule that finds the most files in the folder."""
    found = _find_most(_rules(_absolute(folder), samples, suffix), samples, suffix)
    labelled = [(sample, file) for sample, file in zip(samples, found, strict=True) if file]
    check_not_shared(folder, (str(file) for _, file in labelled), [s for s, _ in labelled])
    # Messages show a file's path as the user gave it.
    return [file and folder / os.path.relpath(file, folder) for file in found]


def _rules(folder: Path, samples: Sequence[Sample], suffix: str) -> Iterator[Rule]:
    """Yield the ways in which the folder may be arranged. The first wins a tie."""
    folders = sorted({_folder(sample) for sample in samples})
    common = Path(os.path.commonpath(folders))
    for root in (common, *common.parents):
        if (folder / common.relative_to(root)).is_dir():
            yield _mirror(root, folder)
    yield lambda _: folder
    for rule in USUAL_RULES[suffix]:
        if all(rule(images).is_relative_to(folder) for images in folders):
            yield rule


def _mirror(images_root: Path, labels_root: Path) -> Rule:
    return lambda images: labels_root / images.relative_to(images_root)


def _folder(sample: Sample) -> Path:
    return _absolute(sample.file.parent)


def _absolute(path: Path) -> Path:
    """Remove `..`, but keep links: `images` is often a link to a folder with another name."""
    return Path(os.path.abspath(path))  # noqa: PTH100
