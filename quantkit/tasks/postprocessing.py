"""How to turn a model's outputs into answers, as data. An export's deploy.json holds it."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field
from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.files.structured import Record

BoxFormat = Literal["xywh", "xyxy", "distances", "yolov5", "yolox"]
KeypointFormat = Literal["xy", "yolov8", "yolo26"]
AngleFormat = Literal["radians", "yolov8"]


class ValueTable(Record):
    """Where one kind of value lies in an output, whatever its layout.

    A value is the element `offset + cell x cell_step + channel x channel_step` of the flat output.
    """

    holds: str  # such as "boxes" or "scores"
    output: str
    offset: int
    cells: int
    cell_step: int
    channels: int
    channel_step: int
    needs_sigmoid: bool = False
    columns: int | None = None  # if the cells are a grid, row by row
    stride: int | None = None  # of that grid, in pixels of the input
    anchor: tuple[float, float] | None = None  # its width and height in pixels

    @classmethod
    def at(cls, positions: Array, **facts: Any) -> Self:
        """Describe the values at these [cells, channels] of positions in the flat output."""
        cells, channels = positions.shape
        offset = int(positions[0, 0])
        steps = {
            "offset": offset,
            "cells": cells,
            "cell_step": int(positions[min(1, cells - 1), 0]) - offset,
            "channels": channels,
            "channel_step": int(positions[0, min(1, channels - 1)]) - offset,
        }
        return cls(**facts | steps)

    def positions(self) -> Array:
        cells, channels = np.ogrid[: self.cells, : self.channels]
        return np.asarray(self.offset + cells * self.cell_step + channels * self.channel_step)


class Postprocessing(Record):
    """What a task knows about the outputs. What does not apply to the task is None."""

    task: str = ""
    output_shapes: dict[str, tuple[int, ...]] = Field(default_factory=dict)  # of the tables
    tables: Sequence[ValueTable] = ()
    box_format: BoxFormat | None = None
    coordinate_scale: tuple[float, float] | None = None  # turns xywh, xyxy and xy into pixels
    dfl_bins: int | None = None  # of each side, if a distance is a distribution
    cell_origin: float | None = None  # the point in a cell from which distances are measured
    strides: Sequence[int] | None = None
    anchors: Sequence[float] | None = None  # as --anchors; also None if they are not known
    keypoint_shape: tuple[int, int] | None = None
    keypoint_format: KeypointFormat | None = None
    angle_format: AngleFormat | None = None
    score_threshold: float | None = None
    best_class_only: bool | None = None  # whether a cell gives one box, and not one for each class
    needs_nms: bool | None = None
    nms_iou: float | None = None
    max_detections: int | None = None
    blank_class: int | None = None
    black: Sequence[float] | None = None  # of an output that is an image, for each channel
    white: Sequence[float] | None = None
    color: str | None = None
    class_count: int | None = None
    class_names: Sequence[str] = ()

    @classmethod
    def of_one(cls, table: ValueTable, shape: tuple[int, ...], **facts: Any) -> Self:
        """Describe a model whose only output is this table."""
        return cls(output_shapes={table.output: shape}, tables=[table], **facts)

    @property
    def lacks_anchors(self) -> bool:
        return self.box_format == "yolov5" and not self.anchors

    def without_anchors(self) -> Self:
        tables = [table.model_copy(update={"anchor": None}) for table in self.tables]
        return self.updated(anchors=None, tables=tables)

    def updated(self, **facts: Any) -> Self:
        return type(self)(**dict(self) | facts)


def positions_in(shape: Sequence[int]) -> Array:
    """Return an array of this shape in which each element is its own flat index."""
    return np.arange(math.prod(shape)).reshape(shape)
