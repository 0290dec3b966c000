"""Class labels from a dataset that has a folder for each class."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from quantkit.data.class_folders import class_folders, split_of, train_and_val
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.class_matching import find_names, match_classes
from quantkit.utils.paths import real_path

SYNSET = re.compile(r"n\d{8}")  # an ImageNet folder, whose class is `n01440764 tench` in synset.txt


def folder_names(folder: Path) -> list[str]:
    """Return the dataset's classes. `val` may lack some, so those of `train` count too."""
    subsets = split_of(folder) or [folder]
    return sorted({name for subset in subsets for name in class_folders(subset)})


def names_in_class_order(folder: Path, classes: int) -> list[str]:
    """Return the folders' names as those of the model's classes, or [] if they may not be."""
    names = folder_names(folder)
    return names if len(names) == classes and not _is_order_in_doubt(names) else []


def read_folder_texts(folder: Path, samples: Sequence[Sample]) -> dict[str, str]:
    """Return the name of each sample's class folder by sample name."""
    if not (names := set(folder_names(folder))):
        raise QuantkitError(
            f"{folder}: does not have all its samples in a folder for each class. Give such a "
            "folder, or a file of labels."
        )
    roots = set(map(real_path, train_and_val(folder) or [folder]))
    texts = {sample.name: _class_folder(sample, roots) for sample in samples}
    if stray := next((sample for sample, name in texts.items() if name not in names), None):
        raise QuantkitError(
            f"{folder}: does not hold {stray}. Give the folder of --eval-dataset, or else of "
            "--dataset."
        )
    return texts


def read_folder_classes(
    folder: Path, samples: Sequence[Sample], classes: int, model_names: Sequence[str]
) -> dict[str, int]:
    """Return each sample's class number by sample name."""
    texts, names = read_folder_texts(folder, samples), folder_names(folder)
    class_of = dict(zip(names, _classes(folder, names, classes, model_names), strict=True))
    labels = {}
    for sample, name in texts.items():
        if (index := class_of[name]) is None:
            raise QuantkitError(
                f"{folder}: the model has no class {name!r}. Remove or rename that folder."
            )
        labels[sample] = index
    return labels


def _classes(
    folder: Path, names: Sequence[str], classes: int, model_names: Sequence[str]
) -> Sequence[int | None]:
    if model_names:
        found = find_names(names, model_names)
        if all(map(SYNSET.fullmatch, names)) and None in found:
            found = find_names(names, [name.partition(" ")[0] for name in model_names])
        if None not in found or (any(i is not None for i in found) and len(names) > classes):
            return found
    if len(names) == classes and _is_order_in_doubt(names):
        raise QuantkitError(
            f"{folder}: its folders are numbers, which torchvision sorts as text (10 before 2), so "
            "it is unclear which class each is. Give --names with the folders' names in the order "
            "of the model's classes."
        )
    is_imagenet = len(names) == classes and all(map(SYNSET.fullmatch, names))  # always sorted
    if model_names and not is_imagenet:
        return match_classes(folder, names, model_names)
    if len(names) == classes:
        return range(classes)
    raise QuantkitError(
        f"{folder}: has {len(names)} folders, but the model has {classes} classes, so it is "
        "unclear which is which. Give --names with the model's classes in order, spelled as the "
        "folders are."
    )


def _is_order_in_doubt(names: Sequence[str]) -> bool:
    return all(map(str.isdecimal, names)) and list(names) != sorted(names, key=int)


def _class_folder(sample: Sample, roots: Collection[Path]) -> str:
    """Return the name of the folder, directly in one of the roots, that holds the sample."""
    # Links are kept, because a class's folder or a sample may be a link to another place.
    folders = Path(os.path.abspath(sample.file)).parents  # noqa: PTH100
    return next((folder.name for folder in folders if real_path(folder.parent) in roots), "")
