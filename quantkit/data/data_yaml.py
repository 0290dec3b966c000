"""Read the data.yaml that describes a YOLO dataset. Its `download` script is never run."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError, located
from quantkit.utils.text_files import YAML_NULLS, read_yaml

VAL_NAMES = ("val", "valid", "validation")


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


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and os.path.isfile(path)  # noqa: PTH113


def read_data_yaml(file: Path) -> DataYaml:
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
        )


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
    paths = [value] if isinstance(value := settings.get(key, []), str) else value
    if not _is_text_list(paths):
        raise QuantkitError(f"`{key}` is not a path or a list of paths. Give folders or lists.")
    return tuple(path for path in paths if path not in YAML_NULLS)


def _names(names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        by_number = {_number(key): name for key, name in names.items()}
        if (gap := next((i for i in range(len(names)) if i not in by_number), None)) is not None:
            raise QuantkitError(f"`names` has no class {gap}. Number the classes from 0.")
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
    if not (count := _number(value)):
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


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _number(value: Any) -> int | None:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 7 else None
