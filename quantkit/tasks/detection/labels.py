"""Ground truth for detectors: a COCO JSON file, or a folder of YOLO text files."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.utils.arrays import Array
from quantkit.utils.text_files import read_lines, read_text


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
    if path.is_dir():
        return _read_yolo(path, samples, classes)
    try:
        return _read_coco(path, json.loads(read_text(path)), samples, classes)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise QuantkitError(
            f"{path}: is not COCO JSON ({type(error).__name__}: {error}). "
            "Give such a file, or a folder of YOLO text files."
        ) from error


def _read_coco(
    path: Path, truth: Any, samples: Sequence[Sample], classes: int
) -> dict[str, Objects]:
    ids = sorted(
        {c["id"] for c in truth.get("categories") or ()}
        | {a["category_id"] for a in truth["annotations"]}
    )
    if len(ids) != classes and not set(ids) <= set(range(classes)):
        raise QuantkitError(
            f"{path}: has {len(ids)} categories, numbered up to {ids[-1]}, but the model has "
            f"{classes} classes. List as many, or number them from 0 as the model does."
        )
    class_of = {category: i if len(ids) == classes else category for i, category in enumerate(ids)}
    images, annotations = defaultdict(list), defaultdict(list)
    for image in truth["images"]:
        images[PureWindowsPath(image["file_name"]).name].append(image["id"])
    for annotation in truth["annotations"]:
        annotations[annotation["image_id"]].append(annotation)
    objects = {}
    for sample in samples:
        if len(image_ids := images[sample.file.name]) != 1:
            raise QuantkitError(
                f"{path}: has {len(image_ids) or 'no'} images named {sample.file.name}, for "
                f"{sample.name}. Give the labels of --eval-dataset, or else of --dataset."
            )
        image_annotations = annotations[image_ids[0]]
        boxes = np.array([a["bbox"] for a in image_annotations], float).reshape(
            len(image_annotations), 4
        )
        objects[sample.name] = Objects(
            np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
            np.array([class_of[a["category_id"]] for a in image_annotations], int),
            np.array([bool(a.get("iscrowd")) for a in image_annotations], bool),
        )
    return objects


def _read_yolo(folder: Path, samples: Sequence[Sample], classes: int) -> dict[str, Objects]:
    """Read one text file for each image. An image without a file has no objects."""
    files = {file.stem: file for file in folder.iterdir() if file.suffix.lower() == ".txt"}
    if not any(sample.file.stem in files for sample in samples):
        raise QuantkitError(
            f"{folder}: holds no labels of these samples, such as {samples[0].file.stem}.txt. "
            "Give the folder with a text file for each image."
        )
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
    if len(box) != 4 or class_id not in range(classes) or not all(-0.1 <= v <= 1.1 for v in box):
        raise QuantkitError(
            f"{location}: is not `class x y width height`. Give a class from 0 to {classes - 1}, "
            "then the box's centre and size as fractions of the image."
        )
    return [class_id, *box]
