"""The detection tasks. Each is a family of models, with the forms that its outputs may have."""

from quantkit.tasks.detection.detection import Detection
from quantkit.tasks.detection.heads.end_to_end import EndToEndRows
from quantkit.tasks.detection.heads.nanodet import NanoDetGrid
from quantkit.tasks.detection.heads.objectness_rows import ObjectnessRows
from quantkit.tasks.detection.heads.three_outputs import ThreeOutputs
from quantkit.tasks.detection.heads.yolov5_raw import YoloV5Raw
from quantkit.tasks.detection.heads.yolov8_decoded import YoloV8Decoded
from quantkit.tasks.detection.heads.yolov8_raw import YoloV8Raw
from quantkit.tasks.detection.heads.yolox import YoloXGrid
from quantkit.tasks.detection.instance_masks import InstanceSegmentation
from quantkit.tasks.detection.oriented_boxes import OrientedBoxes
from quantkit.tasks.detection.pose import Pose
from quantkit.tasks.detection.suppression import NmsSettings

OTHER_FORMS = "or its raw or end-to-end form"


class YoloV5(Detection):
    name = "yolov5"
    heads = (ObjectnessRows, YoloV5Raw)
    expected_outputs = (
        "[1, boxes, 5 + classes] with scores from 0 to 1, "
        "or a [1, 3 x (5 + classes), h, w] for each six --anchors"
    )


class YoloX(Detection):
    name = "yolox"
    heads = (YoloXGrid, ObjectnessRows)
    expected_outputs = "[1, cells, 5 + classes], or a [1, 5 + classes, h, w] for each stride"


class NanoDet(Detection):
    name = "nanodet"
    heads = (NanoDetGrid,)
    expected_outputs = (
        "[1, cells, classes + 32], or for each stride [cells, classes] and [cells, 32]"
    )


class EndToEnd(Detection):
    name = "end-to-end"
    heads = (EndToEndRows, ThreeOutputs)
    expected_outputs = (
        "[1, boxes, 6]: left, top, right and bottom in pixels, score and class; "
        "or three outputs with such boxes, their scores and their classes"
    )


class Ultralytics(Detection):
    """The heads of YOLOv8, which YOLO11 and the later models share."""

    heads = (EndToEndRows, YoloV8Decoded, YoloV8Raw)
    nms = NmsSettings(iou=0.7, most_detections=300)  # as in Ultralytics' `val`


class YoloV8(Ultralytics):
    name = "yolov8"
    expected_outputs = (
        f"one output of [1, 4 + classes, boxes] with scores from 0 to 1, {OTHER_FORMS}"
    )


class YoloV8Seg(Ultralytics, InstanceSegmentation):
    name = "yolov8-seg"
    expected_outputs = (
        f"[1, 4 + classes + coefficients, boxes], {OTHER_FORMS}, and the mask prototypes"
    )


class YoloV8Pose(Ultralytics, Pose):
    name = "yolov8-pose"
    expected_outputs = f"[1, 4 + classes + keypoints x 3, boxes], {OTHER_FORMS}"


class YoloV8Obb(Ultralytics, OrientedBoxes):
    name = "yolov8-obb"
    expected_outputs = f"[1, 4 + classes + 1, boxes] with the angle last, {OTHER_FORMS}"
