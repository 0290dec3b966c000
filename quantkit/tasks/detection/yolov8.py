"""The YOLOv8 decoder, for one output of decoded boxes and class scores."""

from collections.abc import Sequence

from quantkit.data.images import ImageSize
from quantkit.tasks.detection.decoding import Decoder, to_corners
from quantkit.tasks.detection.detection import Detection
from quantkit.tasks.task import Example, UnsupportedOutputsError, only_output
from quantkit.utils.arrays import Feed


def make_decoder(outputs: Feed, size: ImageSize, anchors: Sequence[float]) -> Decoder:
    expected = "one output of [1, 4 + classes, boxes]"
    name, rows = only_output(outputs, expected)
    if rows.ndim != 3 or not 4 < rows.shape[1] < rows.shape[2]:
        raise UnsupportedOutputsError(expected)
    return lambda arrays: (to_corners(arrays[name][0, :4].T), arrays[name][0, 4:].T)


class YoloV8(Detection):
    name = "yolov8"

    def __init__(self, example: Example) -> None:
        super().__init__(example, make_decoder)
