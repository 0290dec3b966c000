"""Ground truth for detectors: boxes, masks, keypoints and oriented boxes."""

from quantkit.tasks.detection.labels.masks import Mask
from quantkit.tasks.detection.labels.objects import LabelKind, Objects
from quantkit.tasks.detection.labels.reading import read_objects

__all__ = ["LabelKind", "Mask", "Objects", "read_objects"]
