"""Decide which of the model's classes each category of a COCO file is."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.tasks.class_matching import match_classes
from quantkit.tasks.detection.labels.objects import LabelSpec

# COCO's own 80 categories have ids up to 90, and some models have a class for every id.
COCO_CATEGORIES, COCO_IDS = 80, 91

Categories = Mapping[int, Mapping[str, Any]]  # by id


def classes_of(
    path: Path, categories: Categories, used: Collection[int], spec: LabelSpec
) -> dict[int, int | None]:
    """Return the class of each category id in `used`. None means that the model lacks it."""
    every_id = sorted({*categories, *used})
    ids = [i for i in every_id if i in used or not _is_root(i, categories)]
    names = [categories.get(i, {}).get("name") for i in ids]
    has_root_class = ids != every_id and len(every_id) == spec.classes
    if spec.names and None not in names:
        if has_root_class and list(map(str, names)) == list(spec.names[1:]):
            return {category: index for index, category in enumerate(every_id)}
        return dict(zip(ids, match_classes(path, list(map(str, names)), spec.names), strict=True))
    if spec.classes in (len(ids), len(every_id)):
        return {category: i for i, category in enumerate(every_id if has_root_class else ids)}
    is_from_0 = not ids or (ids[0] == 0 and ids[-1] < spec.classes)
    if is_from_0 or (len(ids), ids[0], ids[-1] + 1, spec.classes) == (
        (COCO_CATEGORIES, 1, COCO_IDS, COCO_IDS)
    ):
        return {category: category for category in ids}
    fix = "Name every category" if spec.names else "Give --names to match them by name"
    raise QuantkitError(
        f"{path}: has {len(ids)} categories, numbered from {ids[0]} to {ids[-1]}, but the model "
        f"has {spec.classes} classes, so it is unclear which is which. {fix}, or list one for "
        "each class."
    )


def _is_root(category: int, categories: Categories) -> bool:
    """Return whether this is the parent of all other categories, which Roboflow adds as id 0."""
    return (
        category == 0
        and len(categories) > 1
        and (name := categories[0].get("name")) is not None
        and all(other.get("supercategory") == name for i, other in categories.items() if i)
    )
