"""Import an ncnn model as an ONNX graph. Blobs keep their names, and get a batch axis of size 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.backends.ncnn.bin_file import BinReader
from quantkit.backends.ncnn.layers import elementwise, moves, weighted
from quantkit.backends.ncnn.layers.converter import LayerContext
from quantkit.backends.ncnn.param_file import NcnnLayer, read_param
from quantkit.errors import QuantkitError, located, suggestion
from quantkit.graph.builder import Builder
from quantkit.graph.network import Network
from quantkit.utils.arrays import Shape
from quantkit.utils.paths import file_errors

CONVERTERS = weighted.CONVERTERS | elementwise.CONVERTERS | moves.CONVERTERS
COPY_LAYERS = ("Split", "Noop")


@dataclass(frozen=True)
class Translation:
    """The ONNX graph of an ncnn model, and the location of each layer's weights."""

    network: Network
    spans: dict[str, tuple[int, int]]  # the byte range of each layer's weights in the .bin


def is_ncnn(path: Path) -> bool:
    return path.suffix.lower() == ".param"


def ncnn_files(path: Path) -> list[Path]:
    """Return the .param file, and the .bin file next to it."""
    return [path, path.with_suffix(".BIN" if path.suffix.isupper() else ".bin")]


def import_ncnn(path: Path, shapes: Mapping[str, tuple[int, ...]], needs_weights: bool) -> Network:
    layers, file = read_param(path), ncnn_files(path)[1]
    if needs_weights and not file.is_file():
        raise QuantkitError(f"{file}: no such file. Put the weights beside {path.name}.")
    with file_errors():
        weights = BinReader(file.read_bytes() if file.is_file() else None)
    network = translate(layers, weights, shapes).network
    if weights.unread:
        raise QuantkitError(
            f"{file}: {weights.unread} bytes are left over. Give the .bin of {path.name}."
        )
    if not (network.inputs and network.nodes):
        raise QuantkitError(f"{path}: has no Input, or nothing after it.")
    return network


def translate(
    layers: Sequence[NcnnLayer], weights: BinReader, shapes: Mapping[str, tuple[int, ...]]
) -> Translation:
    inputs: dict[str, Shape] = {}
    for layer in (layer for layer in layers if layer.kind == "Input"):
        with located(f"{layer.location}: Input"):
            name = layer.tops[0]
            inputs[name] = shapes.get(name) or shapes.get("") or _input_shape(layer, layers)
    graph = Builder(inputs, [top for layer in layers for top in layer.tops])
    tensors, spans = {name: name for name in inputs}, {}
    for layer in (layer for layer in layers if layer.kind != "Input"):
        start, graph.name_prefix = weights.offset, layer.name
        with located(f"{layer.location}: {layer.kind} {layer.name!r}"):
            tensors |= _add_layer(layer, tensors, graph, weights)
        spans[layer.name] = start, weights.offset
    read = {bottom for layer in layers for bottom in layer.bottoms}
    outputs = [top for top in tensors if top not in read and top not in inputs]
    for top in (top for top in outputs if tensors[top] != top):
        graph.ops("Identity", [tensors[top]], [top])
    return Translation(graph.network(outputs), spans)


def _add_layer(
    layer: NcnnLayer, tensors: Mapping[str, str], graph: Builder, weights: BinReader
) -> dict[str, str]:
    """Convert one layer, and return the tensor for each of its output blobs (tops)."""
    if layer.kind not in CONVERTERS and layer.kind not in COPY_LAYERS:
        hint = (
            suggestion(layer.kind, CONVERTERS) or " Remove it and all later layers from the .param."
        )
        raise QuantkitError(f"quantkit cannot read this type of layer.{hint}")
    if missing := [name for name in layer.bottoms if name not in tensors]:
        raise QuantkitError(f"no layer before it makes the blob {missing[0]!r}.")
    if len(set(layer.tops) - tensors.keys()) < len(layer.tops):
        raise QuantkitError("it makes a blob whose name is taken. Rename it.")
    inputs = [tensors[name] for name in layer.bottoms]
    try:
        if layer.kind in COPY_LAYERS:
            copies = inputs[:1] * len(layer.tops) if layer.kind == "Split" else inputs
            return dict(zip(layer.tops, copies, strict=True))
        if isinstance(
            result := CONVERTERS[layer.kind](LayerContext(layer, graph, weights), *inputs), str
        ):
            [top] = layer.tops
            graph.rename(result, top)
    except (ValueError, IndexError, KeyError, TypeError, ArithmeticError) as error:
        raise QuantkitError(f"its blobs and keys do not fit each other ({error}).") from error
    if unread := layer.unread():
        raise QuantkitError(f"quantkit cannot read its key {unread[0]}.")
    return {top: top for top in layer.tops}


def _input_shape(layer: NcnnLayer, layers: Sequence[NcnnLayer]) -> Shape:
    """Return the declared shape, or else an image shape with the channels that its reader takes."""
    if sizes := [size for key in (2, 11, 1, 0) if (size := layer.integer(key)) > 0]:
        return (1, *sizes)
    if len(hint := layer.integers(30)) == 4 and 0 < hint[0] <= 3 and min(hint) > 0:
        return (1, *hint[hint[0] : 0 : -1])
    blobs = set(layer.tops)
    for reader in (reader for reader in layers if blobs.intersection(reader.bottoms)):
        if reader.kind == "Convolution":
            weights_per_channel = (
                reader.integer(0) * reader.integer(1) * reader.integer(11, reader.integer(1))
            )
            return (1, max(reader.integer(6) // max(weights_per_channel, 1), 1), None, None)
        if reader.kind in (*COPY_LAYERS, "Padding", *elementwise.CONVERTERS):
            blobs.update(reader.tops)
    return (1, None, None, None)
