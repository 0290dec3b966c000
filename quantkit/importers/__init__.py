"""Models of any format, as ONNX graphs. Nothing here knows of quantization."""

from collections.abc import Mapping
from pathlib import Path

from quantkit.graph.load import load_network, stored_files
from quantkit.graph.network import Network
from quantkit.importers import paddle
from quantkit.importers.ncnn.model import import_ncnn, weights_file


def is_ncnn(path: Path) -> bool:
    return path.suffix.lower() == ".param"


def read_model(
    path: Path, shapes: Mapping[str, tuple[int, ...]], needs_weights: bool = True
) -> Network:
    """`shapes` are those of --input-shape, for the formats whose runtimes take any size."""
    if is_ncnn(path):
        return import_ncnn(path, shapes, needs_weights)
    return paddle.import_paddle(path, shapes) if paddle.is_paddle(path) else load_network(path)


def source_files(path: Path) -> list[Path]:
    if is_ncnn(path):
        return [path, weights_file(path)]
    return paddle.model_files(path) if paddle.is_paddle(path) else stored_files(path)
