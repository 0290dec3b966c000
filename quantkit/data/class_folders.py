"""Recognize a classification dataset, which has a folder for each class."""

import os
from contextlib import suppress
from pathlib import Path

from quantkit.data.data_yaml import VAL_NAMES
from quantkit.data.fields import is_sample_name
from quantkit.data.paths import plain
from quantkit.utils.paths import real_path

# Datasets of other tasks have these folders where a classification dataset has its classes.
OTHER_FOLDERS = {"images", "jpegimages", "labels", "masks", "annotations"}


def class_folders(folder: Path) -> list[str]:
    """Return the subfolders' names, sorted as torchvision does, or [] if they are not classes."""
    names = []
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))):
            if plain(entry.name) in OTHER_FOLDERS or is_sample_name(entry.name):
                return []
            if entry.is_dir():
                names.append(entry.name)
    return sorted(names)


def train_and_val(folder: Path) -> tuple[Path, Path] | None:
    """Return the folder's `train` and `val`, if both have a folder for each class."""
    subfolders = {plain(name): folder / name for name in class_folders(folder)}
    train = subfolders.get("train")
    val = next((subfolders[name] for name in (*VAL_NAMES, "test") if name in subfolders), None)
    if train and val and len(class_folders(train)) > 1 and class_folders(val):
        return train, val
    return None


def split_of(folder: Path) -> tuple[Path, Path] | None:
    """Return the `train` and `val` that the folder holds, or of which it is one."""
    if subsets := train_and_val(folder):
        return subsets
    subsets = train_and_val(folder.absolute().parent) or train_and_val(real_path(folder).parent)
    return subsets if real_path(folder) in map(real_path, subsets or ()) else None
