"""Datasets that are split already: a YOLO data.yaml, or class folders under `train` and `val`."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from quantkit.data import images
from quantkit.data.kinds import IMAGES_AND_ARRAYS, USUAL, Kinds, suffix
from quantkit.data.listing import Entry, read_entries
from quantkit.errors import SAMPLES, QuantkitError, located
from quantkit.files.paths import FileFinder, plain, real_path
from quantkit.files.structured import YAML_NULLS, read_yaml

VAL_NAMES = ("val", "valid", "validation")
IGNORE_LABEL = 255  # in a `label_mapping`, the class of the pixels that do not count

# Datasets of other tasks have these folders where a classification dataset has its classes.
OTHER_FOLDERS = {"images", "jpegimages", "labels", "masks", "annotations"}


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataYaml:
    """The contents of a data.yaml. Its paths are as the user wrote them."""

    file: Path
    path: str  # the dataset's root folder
    train: tuple[str, ...]  # folders and list files
    val: tuple[str, ...]
    names: tuple[str, ...]
    classes: int  # 0 if the file does not say
    keypoint_shape: tuple[int, int] | None
    keypoint_sigmas: tuple[float, ...]  # for object keypoint similarity
    masks_dir: str  # what stands for `images` in the path of an image's mask; "" if not given
    label_mapping: Mapping[int, int]  # the class for a value in a mask


class SplitFolders(NamedTuple):
    """The two folders of a classification dataset. Each has a folder for each class."""

    train: Path
    val: Path


@dataclass(frozen=True)
class Subset:
    """The files of a dataset's `train` or `val`."""

    source: Path  # the data.yaml, or the folder that holds both subsets
    name: str
    entries: Sequence[Entry]
    folder: Path | None = None  # if that one folder is the whole subset


Dataset = Path | Subset | Iterable[Any]


@dataclass(frozen=True)
class Datasets:
    """What the user gave: paths, or samples in memory."""

    calibration: Dataset
    evaluation: Dataset | None = None
    labels: Sequence[Any] | None = None  # of the report's samples, if they are in memory


def choose_subsets(
    dataset: Dataset, with_val: bool, kinds: Kinds = USUAL
) -> tuple[Dataset, Subset | None]:
    """Return what calibrates, and what evaluates if the dataset has separate samples for that."""
    subsets = _subsets(dataset, ("train", "val"), kinds)
    if not subsets:
        return dataset, None
    train = next(subsets)
    val = next(subsets, None) if with_val else None
    if not val:
        return train, None
    own = _without(train.entries, val.entries)
    if not own:
        log.warning("%s: every image of train is in val too, so val is not used.", val.source)
        return train, None
    if shared := len(train.entries) - len(own):
        log.warning(
            "%s: val has %d of the %d images of train too. They are left out of calibration.",
            *(val.source, shared, len(train.entries)),
        )
    return replace(train, entries=own), val


def for_evaluation(dataset: Dataset, kinds: Kinds = USUAL) -> Dataset:
    """Return the dataset's `val` if it is split, or else the dataset itself."""
    subsets = _subsets(dataset, ("val", "train"), kinds)
    return next(subsets) if subsets else dataset


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and os.path.isfile(path)


def read_data_yaml(file: Path) -> DataYaml:
    """Read the file that describes a YOLO dataset. Its `download` script is never run."""
    settings = _load(file)
    with located(file):
        names, root = _names(settings.get("names", [])), settings.get("path", "")
        if not isinstance(root, str):
            raise QuantkitError("`path` is not one path. Give the dataset's folder.")
        return DataYaml(
            file=file,
            path=root,
            train=_paths(settings, "train"),
            val=_paths(settings, next((key for key in VAL_NAMES if key in settings), "val")),
            names=names,
            classes=_class_count(settings.get("nc"), names),
            keypoint_shape=_keypoint_shape(settings.get("kpt_shape")),
            keypoint_sigmas=_keypoint_sigmas(settings.get("kpt_oks_sigmas", [])),
            masks_dir=_masks_dir(settings.get("masks_dir", "")),
            label_mapping=_label_mapping(settings.get("label_mapping", {})),
        )


def class_folders(folder: Path) -> list[str]:
    """Return the subfolders' names, sorted as torchvision does, or [] if they are not classes."""
    names = []
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if plain(entry.name) in OTHER_FOLDERS or suffix(entry.name) in IMAGES_AND_ARRAYS:
                return []
            if entry.is_dir():
                names.append(entry.name)
    return sorted(names)


def train_and_val(folder: Path) -> SplitFolders | None:
    """Return the folder's `train` and `val`, if both have a folder for each class."""
    subfolders = {plain(name): folder / name for name in class_folders(folder)}
    train = subfolders.get("train")
    val = next((subfolders[name] for name in (*VAL_NAMES, "test") if name in subfolders), None)
    if train and val and len(class_folders(train)) > 1 and class_folders(val):
        return SplitFolders(train, val)
    return None


def split_of(folder: Path) -> SplitFolders | None:
    """Return the `train` and `val` that the folder holds, or of which it is one."""
    if subsets := train_and_val(folder):
        return subsets
    subsets = train_and_val(folder.absolute().parent) or train_and_val(real_path(folder).parent)
    return subsets if real_path(folder) in map(real_path, subsets or ()) else None


def _subsets(dataset: Dataset, order: Sequence[str], kinds: Kinds) -> Iterator[Subset] | None:
    """Return the subsets that the dataset has. Each is listed only when it is needed."""
    if not isinstance(dataset, Path):
        return None
    if is_yaml(dataset):
        return _yaml_subsets(read_data_yaml(dataset), order, kinds)
    if split := train_and_val(dataset):
        folders = [getattr(split, key) for key in order]
        return (_subset(dataset, folder.name, [folder], kinds) for folder in folders)
    inside = dataset / "data.yaml"
    if is_yaml(inside):
        log.info("all of %s is one list; give %s to use its train and val", dataset, inside)
    return None


def _yaml_subsets(data: DataYaml, order: Sequence[str], kinds: Kinds) -> Iterator[Subset]:
    if not data.train and not data.val:
        raise QuantkitError(
            f"{data.file}: has neither `train` nor `val`. Give the data.yaml of the training."
        )
    root = _find_root(data)
    for key in order:
        if names := getattr(data, key):
            places = _find_places(data, root, key, names)
            yield _subset(data.file, key, places, kinds, [root or data.file.parent])


def _subset(
    source: Path, name: str, places: Sequence[Path], kinds: Kinds, roots: Sequence[Path] = ()
) -> Subset:
    entries: list[Entry] = []
    for place in dict.fromkeys(places):
        found = list(read_entries(place, ["image"], kinds, roots))
        # With `cache=disk`, training leaves an .npy copy beside each image.
        has_images = any(map(_is_image, found))
        entries += [entry for entry in found if not has_images or entry.error or _is_image(entry)]
        SAMPLES.check(len(entries), str(source))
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


def _load(file: Path) -> dict[str, Any]:
    """Return the settings that have a value, under keys in lower case."""
    content = read_yaml(file)
    if not isinstance(content, dict):
        raise QuantkitError(
            f"{file}: is not a data.yaml. Give lines such as `train: images/train`, with a space "
            "after the colon."
        )
    return {str(key).lower(): value for key, value in content.items() if value not in YAML_NULLS}


def _paths(settings: dict[str, Any], key: str) -> tuple[str, ...]:
    value = settings.get(key, [])
    paths = [value] if isinstance(value, str) else value
    if not _is_text_list(paths):
        raise QuantkitError(f"`{key}` is not a path or a list of paths. Give folders or lists.")
    return tuple(path for path in paths if path not in YAML_NULLS)


def _names(names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        by_number = {_number(key): name for key, name in names.items()}
        if gaps := set(range(len(names))) - by_number.keys():
            raise QuantkitError(f"`names` has no class {min(gaps)}. Number the classes from 0.")
        names = [by_number[index] for index in range(len(names))]
    if not _is_text_list(names):
        raise QuantkitError(
            "`names` is not a list of names. Write `names: [cat, dog]`, or indented lines such as "
            "`0: cat`."
        )
    return tuple(names)


def _class_count(value: Any, names: tuple[str, ...]) -> int:
    if value is None:
        return len(names)
    count = _number(value)
    if not count:
        raise QuantkitError("`nc` is not a number of classes. Give a whole number, or remove it.")
    if names and count != len(names):
        raise QuantkitError(f"`nc` is {count}, but `names` has {len(names)}. Make them agree.")
    return count


def _keypoint_shape(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    match list(map(_number, value)) if isinstance(value, list) else value:
        case [int(count), (2 | 3) as width] if count:
            return count, width
    raise QuantkitError("`kpt_shape` is not [keypoints, 2 or 3]. Write it as [17, 3].")


def _keypoint_sigmas(value: Any) -> tuple[float, ...]:
    with suppress(ValueError):
        if _is_text_list(value) and all(0 < float(sigma) < math.inf for sigma in value):
            return tuple(map(float, value))
    raise QuantkitError(
        "`kpt_oks_sigmas` is not a list of positive numbers. Write it as [0.026, 0.025, ...]."
    )


def _masks_dir(value: Any) -> str:
    if not isinstance(value, str):
        raise QuantkitError("`masks_dir` is not one folder. Write it as `masks_dir: masks`.")
    return value.replace("\\", "/").strip("/")


def _label_mapping(value: Any) -> dict[int, int]:
    def class_of(text: Any) -> int | None:
        return IGNORE_LABEL if text in ("ignore_label", *YAML_NULLS) else _number(text)

    fix = "Write indented lines such as `7: 0` or `8: ignore_label`."
    if not isinstance(value, dict):
        raise QuantkitError(f"`label_mapping` is not a table. {fix}")
    mapping = {}
    for key, text in value.items():
        old, new = _number(str(key).removeprefix("-")), class_of(text)
        if old is None or new is None:
            raise QuantkitError(f"`label_mapping` has a wrong entry for {key!r:.40}. {fix}")
        mapping[int(key)] = new
    return mapping


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _number(value: Any) -> int | None:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 7 else None


def _find_root(data: DataYaml) -> Path | None:
    """Return the folder that `path` means: the first in which most of the images are found."""
    here, names = data.file.parent, (*data.train, *data.val)

    def count_found(root: Path) -> int:
        return sum(bool(_in_root(root, name)) for name in names)

    bases = [here, Path()]
    if data.path:  # Ultralytics keeps its data in `datasets`, in or beside the project's folder.
        bases += [here / "datasets", Path("datasets"), here / "../datasets", Path("../datasets")]
    elif count_found(here):
        return here
    roots = _existing(_find(base, data.path or ".") for base in bases)
    most = max(map(count_found, roots), default=0)
    if not most:
        return None
    best = [root for root in roots if count_found(root) == most]
    if not all(PureWindowsPath(name).root for name in names):  # Full paths fit every root.
        _check_only_one(data, data.path, best)
    return best[0]


def _find_places(data: DataYaml, root: Path | None, key: str, names: Sequence[str]) -> list[Path]:
    """Return the folder or the list file of each of the `names` under `key`."""
    places = []
    for name in names:
        found = _in_root(root, name) if root else []
        _check_only_one(data, name, found)
        places.append(found[0] if found else _moved(data, key, name))
    return places


def _in_root(root: Path, name: str) -> list[Path]:
    """Roboflow writes `../train/images` for a folder that lies beside the data.yaml."""
    spellings = dict.fromkeys([name, name.replace("\\", "/").removeprefix("../")])
    return _existing(_find(root, spelling) for spelling in spellings)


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


def _existing(places: Iterable[Path | None]) -> list[Path]:
    return [place for place in places if place]


def _check_only_one(data: DataYaml, name: str, places: Sequence[Path]) -> None:
    if other := next((p for p in places if real_path(p) != real_path(places[0])), None):
        raise QuantkitError(
            f"{data.file}: {name!r} fits both {real_path(places[0])} and {real_path(other)}. "
            "Write the full path of the one that you mean."
        )
