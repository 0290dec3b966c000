"""Datasets that are split already: a data.yaml, or class folders under `train` and `val`."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from quantkit.data import images
from quantkit.data.class_folders import train_and_val
from quantkit.data.data_yaml import DataYaml, is_yaml, read_data_yaml
from quantkit.data.listing import Entry, read_entries
from quantkit.data.yaml_paths import find_places, find_root
from quantkit.errors import QuantkitError
from quantkit.utils import capacity
from quantkit.utils.paths import real_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subset:
    """The files of a dataset's `train` or `val`."""

    source: Path  # the data.yaml, or the folder that holds both subsets
    name: str
    entries: Sequence[Entry]
    folder: Path | None = None  # if that one folder is the whole subset


Dataset = Path | Subset | Iterable[Any]


def choose_subsets(dataset: Dataset, with_val: bool) -> tuple[Dataset, Subset | None]:
    """Return what calibrates, and what evaluates if the dataset has separate samples for that."""
    if not (subsets := _subsets(dataset, ("train", "val"))):
        return dataset, None
    train = next(subsets)
    if not with_val or not (val := next(subsets, None)):
        return train, None
    if not (own := _without(train.entries, val.entries)):
        log.warning("%s: every image of train is in val too, so val is not used.", val.source)
        return train, None
    if shared := len(train.entries) - len(own):
        log.warning(
            "%s: val has %d of the %d images of train too. They are left out of calibration.",
            *(val.source, shared, len(train.entries)),
        )
    return replace(train, entries=own), val


def for_evaluation(dataset: Dataset) -> Dataset:
    """Return the dataset's `val` if it is split, or else the dataset itself."""
    return next(subsets) if (subsets := _subsets(dataset, ("val", "train"))) else dataset


def _subsets(dataset: Dataset, order: Sequence[str]) -> Iterator[Subset] | None:
    """Return the subsets that the dataset has. Each is listed only when it is needed."""
    if not isinstance(dataset, Path):
        return None
    if is_yaml(dataset):
        return _yaml_subsets(read_data_yaml(dataset), order)
    if not (pair := train_and_val(dataset)):
        if is_yaml(inside := dataset / "data.yaml"):
            log.info("all of %s is one list; give %s to use its train and val", dataset, inside)
        return None
    folders = dict(zip(("train", "val"), pair, strict=True))
    return (_subset(dataset, folders[key].name, [folders[key]]) for key in order)


def _yaml_subsets(data: DataYaml, order: Sequence[str]) -> Iterator[Subset]:
    if not data.train and not data.val:
        raise QuantkitError(
            f"{data.file}: has neither `train` nor `val`. Give the data.yaml of the training."
        )
    root = find_root(data)
    for key in order:
        if names := data.train if key == "train" else data.val:
            places = find_places(data, root, key, names)
            yield _subset(data.file, key, places, [root or data.file.parent])


def _subset(source: Path, name: str, places: Sequence[Path], roots: Sequence[Path] = ()) -> Subset:
    entries: list[Entry] = []
    for place in dict.fromkeys(places):
        found = list(read_entries(place, ["image"], roots=roots))
        # With `cache=disk`, training leaves an .npy copy beside each image.
        has_images = any(map(_is_image, found))
        entries += [entry for entry in found if not has_images or entry.error or _is_image(entry)]
        capacity.SAMPLES.check(len(entries), str(source))
    is_one_folder = len(places) == 1 and places[0].is_dir()
    return Subset(source, name, entries, places[0] if is_one_folder else None)


def _is_image(entry: Entry) -> bool:
    return any(file.suffix.lower() in images.SUFFIXES for file in entry.files)


def _without(entries: Sequence[Entry], others: Sequence[Entry]) -> list[Entry]:
    real_folder = cache(real_path)

    def files(entry: Entry) -> set[tuple[Path, str]]:
        return {(real_folder(file.parent), file.name) for file in entry.files}

    taken = {file for entry in others for file in files(entry)}
    return [entry for entry in entries if taken.isdisjoint(files(entry))]
