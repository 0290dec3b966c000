"""Recognize the format of a detector's labels, and read them."""

from collections.abc import Sequence
from pathlib import Path

from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.detection.labels.coco import read_coco
from quantkit.tasks.detection.labels.files import find_in_folder
from quantkit.tasks.detection.labels.objects import LabelKind, LabelSpec, Objects
from quantkit.tasks.detection.labels.yolo import read_yolo
from quantkit.utils.paths import check_path, file_errors


@file_errors()
def read_objects(
    path: Path,
    samples: Sequence[Sample],
    classes: int,
    names: Sequence[str] = (),
    kind: LabelKind = LabelKind.BOXES,
    keypoint_shape: tuple[int, int] | None = None,
) -> dict[str, Objects]:
    """Read the ground truth of each sample, keyed by the sample's name.

    `classes`, `names` and `keypoint_shape` are the model's. Labels that lack `kind` are refused.
    """
    if not all(any(part.is_image for part in sample.parts) for sample in samples):
        raise QuantkitError(
            "--labels: boxes need images, but the samples are not images. Remove --labels."
        )
    check_path(path)
    spec = LabelSpec(classes, names, kind, keypoint_shape)
    if not path.is_dir():
        return read_coco(path, samples, spec)
    if any(files := find_in_folder(path, samples, ".txt")):
        return read_yolo(files, samples, spec, range(classes))
    raise QuantkitError(
        f"{path}: holds no labels of these samples, such as {samples[0].file.stem}.txt. "
        "Give the folder with a text file for each image."
    )
