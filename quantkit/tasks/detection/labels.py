"""Ground truth for detectors: a COCO JSON file, or a folder of YOLO text files."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any
from unicodedata import normalize

import numpy as np

from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.shared_labels import check_not_shared
from quantkit.utils.arrays import Array
from quantkit.utils.paths import check_path, file_errors
from quantkit.utils.text_files import TextFile, read_lines, read_text

WRONG_JSON = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Objects:
    """The ground-truth objects of one image."""

    boxes: Array  # left, top, right, bottom, in the image's pixels
    classes: Array
    crowds: Array  # marks crowd regions, in which a detection is neither true nor false


def read_objects(path: Path, samples: Sequence[Sample], classes: int) -> dict[str, Objects]:
    """Read the ground truth of each sample, keyed by the sample's name."""
    if not all(any(part.is_image for part in sample.parts) for sample in samples):
        raise QuantkitError(
            "--labels: boxes need images, but the samples are not images. Remove --labels."
        )
    check_path(path)
    if path.is_dir():
        return _read_yolo(path, samples, classes)
    try:
        return _read_coco(read_text(path), samples, classes)
    except WRONG_JSON as error:
        raise QuantkitError(
            f"{path}: is not COCO JSON ({type(error).__name__}: {error}). "
            "Give such a file, or a folder of YOLO text files."
        ) from error


def _read_coco(file: TextFile, samples: Sequence[Sample], classes: int) -> dict[str, Objects]:
    path, truth = file.path, json.loads(file.text)
    ids = sorted(
        {_integer(c["id"]) for c in truth.get("categories") or ()}
        | {_integer(a["category_id"]) for a in truth["annotations"]}
    )
    if len(ids) != classes and not set(ids) <= set(range(classes)):
        raise QuantkitError(
            f"{path}: has {len(ids)} categories, numbered up to {ids[-1]}, but the model has "
            f"{classes} classes. List as many, or number them from 0 as the model does."
        )
    class_of = {category: i if len(ids) == classes else category for i, category in enumerate(ids)}
    images, annotations = defaultdict(list), defaultdict(list)
    for image in truth["images"]:
        images[normalize("NFC", PureWindowsPath(image["file_name"]).name)].append(
            _image_id(image["id"])
        )
    for annotation in truth["annotations"]:
        annotations[_image_id(annotation["image_id"])].append(annotation)
    objects = {}
    for sample in samples:
        if len(image_ids := images[normalize("NFC", sample.file.name)]) != 1:
            raise QuantkitError(
                f"{path}: has {len(image_ids) or 'no'} images named {sample.file.name}, for "
                f"{sample.name}. Give the labels of --eval-dataset, or else of --dataset. "
                + file.encoding_note
            )
        image_annotations = annotations[image_ids[0]]
        boxes = np.array([a["bbox"] for a in image_annotations], float).reshape(
            len(image_annotations), 4
        )
        if not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
            raise QuantkitError(
                f"{path}: a bbox of {sample.file.name} is not [left, top, width, height]. "
                "Give four numbers, with no negative size."
            )
        objects[sample.name] = Objects(
            np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
            np.array([class_of[_integer(a["category_id"])] for a in image_annotations], int),
            np.array([_integer(a.get("iscrowd") or 0) for a in image_annotations], bool),
        )
    check_not_shared(path, (sample.file.name for sample in samples), samples)
    return objects


def _integer(value: Any) -> int:
    """Read a whole number, which some tools write as "7" or 7.0."""
    if not float(value).is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(float(value))


def _image_id(value: Any) -> str:
    """Return the same key for 7, 7.0 and "7". An image's id may also be any other text."""
    return str(value if isinstance(value, str) or type(value) is int else _integer(value))


@file_errors()
def _read_yolo(folder: Path, samples: Sequence[Sample], classes: int) -> dict[str, Objects]:
    """Read one text file for each image. An image without a file has no objects."""
    files = {file.stem: file for file in folder.iterdir() if file.suffix.lower() == ".txt"}
    if not any(sample.file.stem in files for sample in samples):
        raise QuantkitError(
            f"{folder}: holds no labels of these samples, such as {samples[0].file.stem}.txt. "
            "Give the folder with a text file for each image."
        )
    labelled = [sample for sample in samples if sample.file.stem in files]
    check_not_shared(folder, (sample.file.stem for sample in labelled), labelled)
    objects = {}
    for sample in samples:
        file, placement = files.get(sample.file.stem), sample.placement()
        lines = read_lines(file) if file else []
        rows = np.reshape([_yolo_row(f"{file}:{n}", text, classes) for n, text in lines], (-1, 5))
        corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2])
        pixels = corners * (placement.size * 2 if placement else 1)
        objects[sample.name] = Objects(pixels, rows[:, 0].astype(int), np.zeros(len(rows), bool))
    return objects


def _yolo_row(location: str, text: str, classes: int) -> list[float]:
    try:
        class_id, *box = map(float, re.split(r"[\s,;]+", text))
    except ValueError:
        class_id, box = -1, []
    is_box = len(box) == 4 and all(-0.1 <= v <= 1.1 for v in box) and min(box[2:]) >= 0
    if not is_box or class_id not in range(classes):
        raise QuantkitError(
            f"{location}: is not `class x y width height`. Give a class from 0 to {classes - 1}, "
            "then the box's centre and size as fractions of the image."
        )
    return [class_id, *box]
