"""What an Ultralytics export says about itself: its task, class names and image size."""

import ast
import logging
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from quantkit.files.structured import YAML_NULLS, read_yaml
from quantkit.graph.network import Network, declared_shape
from quantkit.tasks.classes import with_background

SIDE_FILE = "metadata.yaml"  # Ultralytics writes it beside an ncnn or a Paddle model.

DETR_HEAD, DETR_QUERIES = "RTDETRDecoder", 300
DETR_DESCRIPTION = re.compile(r"Ultralytics \S*rt-?detr", re.IGNORECASE)

log = logging.getLogger(__name__)


def _literal(value: Any) -> Any:
    """ONNX metadata holds only text, so Ultralytics stores each value as a Python literal."""
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is not a Python literal") from error


def _in_class_order(names: Any) -> Any:
    names = _literal(names)
    if not isinstance(names, dict):
        return names
    by_number = {str(key): name for key, name in names.items()}  # Keys in JSON are text.
    numbers = [str(index) for index in range(len(names))]
    if by_number.keys() != set(numbers):
        raise ValueError("the classes are not numbered from 0")
    return [by_number[number] for number in numbers]


Pair = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_literal)]


class ModelMetadata(BaseModel):
    """The facts of one export. All are empty for a model that does not come from Ultralytics."""

    model_config = ConfigDict(
        frozen=True, populate_by_name=True, coerce_numbers_to_str=True, defer_build=True
    )

    description: str = ""  # such as "Ultralytics YOLO11n model trained on coco.yaml"
    task: str | None = None  # detect, segment, semantic, depth, pose, obb or classify
    head: str | None = None  # the class of the last module, such as Detect or RTDETRDecoder
    names: Annotated[tuple[str, ...], BeforeValidator(_in_class_order)] = ()
    channels: PositiveInt = 3
    image_size: Pair | None = Field(None, alias="imgsz")  # height and width
    keypoint_shape: Pair | None = Field(None, alias="kpt_shape")  # keypoints, and values of each
    end2end: bool = False  # whether the head was trained to need no NMS


def read_metadata(network: Network, model: Path) -> ModelMetadata:
    """Read the metadata of `network`, which was loaded from the file `model`."""
    metadata = _as_written(network, model)
    if metadata.task == "detect" and not metadata.head and _is_detr(network, metadata):
        return metadata.model_copy(update={"head": DETR_HEAD})
    if metadata.task == "semantic":
        return metadata.model_copy(update={"names": with_background(metadata.names)})
    return metadata


def _is_detr(network: Network, metadata: ModelMetadata) -> bool:
    """Return whether this is an RT-DETR. Ultralytics 8.3 and older do not name the head."""
    ops = [node.op for node in network.nodes]
    if "TopK" in ops and "GridSample" in ops[ops.index("TopK") :]:
        return True  # Only its decoder samples the features at places that it has chosen.
    rows = (DETR_QUERIES, 4 + len(metadata.names))
    has_rows = any((declared_shape(each) or ())[1:] == rows for each in network.outputs.values())
    # YOLOv10 and `nms=True` give 300 rows of 6 values too.
    return has_rows and (rows[1] != 6 or bool(DETR_DESCRIPTION.match(metadata.description)))


def _as_written(network: Network, model: Path) -> ModelMetadata:
    source, entries = model, network.metadata
    side_file = model.parent / SIDE_FILE
    if model.suffix.lower() != ".onnx" and side_file.is_file():
        source, entries = side_file, _side_entries(side_file)
    if "author" not in entries and entries.keys() >= {"stride", "names"}:  # as YOLOv5 exports it
        entries = {"names": entries["names"]}
    elif entries.get("author") != "Ultralytics":
        return ModelMetadata()
    try:
        return ModelMetadata.model_validate(entries)
    except ValidationError as error:
        causes = {problem["loc"][0]: problem["msg"] for problem in error.errors()}
    for key, cause in causes.items():  # The model itself may be sound, and flags can stand in.
        log.warning(
            "%s: Ultralytics' metadata %r is damaged, and is ignored: %s.",
            *(source, key, cause.removeprefix("Value error, ")),
        )
    return ModelMetadata.model_validate({k: v for k, v in entries.items() if k not in causes})


def _side_entries(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    entries = content if isinstance(content, dict) else {}
    return {key: value for key, value in entries.items() if value not in YAML_NULLS}
