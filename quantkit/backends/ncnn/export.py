"""Export an int8 ncnn model, by replacing the weights of a float ncnn model with our integers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.backends.export_job import ExportJob, ExportResult, save_model
from quantkit.backends.ncnn.bin_file import INT8_TAG, BinReader
from quantkit.backends.ncnn.importer import translate
from quantkit.backends.ncnn.packages import NCNN, PNNX
from quantkit.backends.ncnn.param_file import NcnnLayer, param_text, read_param
from quantkit.errors import QuantkitError
from quantkit.graph.linear import Linear
from quantkit.graph.network import Node
from quantkit.run.folder import FLOAT_BIN, FLOAT_PARAM
from quantkit.utils.arrays import Array
from quantkit.utils.units import listed, shape_text

# For each layer type that has an int8 form: the key of its bias flag, the key of its weight count,
# and the value to write for key 8 (int8_scale_term).
INT8_LAYERS = {
    "Convolution": (5, 6, 2),
    "ConvolutionDepthWise": (5, 6, 1),
    "InnerProduct": (1, 2, 2),
}


@dataclass(frozen=True)
class MatchedLayer:
    """One of our layers, its line in the .param, and the byte range of its weights in the .bin."""

    node: Node
    layer: NcnnLayer
    start: int
    end: int


def export_ncnn(job: ExportJob) -> ExportResult:
    if was_imported := (job.run / FLOAT_PARAM).is_file():
        layers, content = read_param(job.run / FLOAT_PARAM), (job.run / FLOAT_BIN).read_bytes()
        matches = list(_match_by_name(job, layers, content))
        blobs = [*job.network.inputs, *job.network.outputs]
    else:
        layers, content = _through_pnnx(job)
        matches = list(_match_by_weights(job, layers, content))
        blobs = [
            f"{side}{i}"
            for side, names in (("in", job.network.inputs), ("out", job.network.outputs))
            for i in range(len(names))
        ]
    if unmatched := set(job.layers) - {match.node for match in matches}:
        raise QuantkitError(
            f"ncnn has no int8 layer for {listed(sorted(node.name for node in unmatched))}. "
            "Calibrate with --keep-float for each."
        )
    _write(job, layers, content, matches)
    pairs = zip(blobs, [*job.network.inputs, *job.network.outputs], strict=True)
    notes = (
        [] if was_imported else [f"The blobs are {', '.join(f'{b} for {n!r}' for b, n in pairs)}."]
    )
    if not NCNN.python(job.python):
        return [], [*notes, f"The model was not run. {NCNN.how_to_install}"]
    # ncnn has no batch axis.
    feeds = job.save_inputs(
        [
            {n: a[0] if a.shape[:1] == (1,) and a.ndim > 1 else a for n, a in f.items()}
            for f in job.feeds
        ]
    )
    files = (job.folder / "model.param", job.folder / "model.bin")
    NCNN.run("run_ncnn.py", job.scratch, *files, feeds, *blobs, python=job.python)
    return [job.check_accuracy(job.load_outputs(), "ncnn")], notes


def _through_pnnx(job: ExportJob) -> tuple[list[NcnnLayer], bytes]:
    """Convert the float network with pnnx, and return the .param's layers and the .bin's bytes."""
    save_model(job.at_fixed_shapes(job.network), job.scratch / "float.onnx")
    sizes = ",".join(shape_text(array.shape) for array in job.feeds[0].values())
    PNNX.run(
        "run_pnnx.py", job.scratch, "float.onnx", f"inputshape={sizes}", "fp16=0", python=job.python
    )
    layers = read_param(job.scratch / "float.ncnn.param")
    # pnnx gives an operator that it cannot convert a type with a dot, and still reports success.
    if unconverted := [layer.kind for layer in layers if not layer.kind.isalnum()]:
        raise QuantkitError(
            f"pnnx cannot convert {listed(dict.fromkeys(unconverted))}. "
            "Cut before it with --outputs."
        )
    return layers, (job.scratch / "float.ncnn.bin").read_bytes()


def _match_by_name(
    job: ExportJob, layers: Sequence[NcnnLayer], content: bytes
) -> Iterator[MatchedLayer]:
    shapes = {name: array.shape for name, array in job.feeds[0].items()}
    spans, nodes = (
        translate(layers, BinReader(content), shapes).spans,
        {n.name: n for n in job.layers},
    )
    for layer in (layer for layer in layers if layer.kind in INT8_LAYERS and layer.name in nodes):
        yield MatchedLayer(nodes[layer.name], layer, *spans[layer.name])


def _match_by_weights(
    job: ExportJob, layers: Sequence[NcnnLayer], content: bytes
) -> Iterator[MatchedLayer]:
    """Find our layers in pnnx's files by their weights.

    pnnx renames everything, but it writes the weights unchanged and in the order of its layers.
    """
    weight_bytes = {
        node: bytes(4) + _matrices(job, node, job.network.constants[node.inputs[1]]).tobytes()
        for node in job.network.nodes
        if Linear.of(job.network, node)
    }
    end, quantized = 0, set(job.layers)
    for layer in (layer for layer in layers if layer.kind in INT8_LAYERS):
        bias_key, size_key, _ = INT8_LAYERS[layer.kind]
        size = 4 + 4 * layer.integer(size_key)
        starts = {
            node: content.find(pattern, end)
            for node, pattern in weight_bytes.items()
            if len(pattern) == size
        }
        if candidates := [node for node, start in starts.items() if start >= 0]:
            del weight_bytes[node := min(candidates, key=starts.__getitem__)]
            end = starts[node] + size + 4 * layer.integer(0) * layer.integer(bias_key)
            if node in quantized:
                yield MatchedLayer(node, layer, starts[node], end)


def _matrices(job: ExportJob, node: Node, weight: Array) -> Array:
    return Linear(node, weight.shape).matrices(weight)


def _write(
    job: ExportJob, layers: Sequence[NcnnLayer], content: bytes, matches: Sequence[MatchedLayer]
) -> None:
    """Write the int8 .param, .bin and .table. ncnn's scales are the inverses of ONNX's scales."""
    pieces, weight_rows, data_rows, copied_to = [], [], [], 0
    for match in matches:
        node, layer = match.node, match.layer
        weight, bias = (job.encodings.constants[name] for name in node.inputs[1:3])
        count = layer.integer(7, 1) if layer.kind == "ConvolutionDepthWise" else layer.integer(0)
        scales = 1 / np.broadcast_to(weight.scale, layer.integer(0)).reshape(count, -1)[:, 0]
        data_scale = np.float32(1 / job.encodings.tensors[node.inputs[0]].scale)
        integers = _matrices(job, node, weight.integers).tobytes()
        pieces += [
            content[copied_to : match.start],
            INT8_TAG.to_bytes(4, "little"),
            integers,
            bytes(-len(integers) % 4),
        ]
        pieces += [
            np.asarray(part, "<f4").tobytes() for part in (bias.values(), scales, data_scale)
        ]
        copied_to, (bias_key, _, int8_scale_term) = match.end, INT8_LAYERS[layer.kind]
        layer.settings |= {bias_key: "1", 8: str(int8_scale_term)}
        weight_rows.append(" ".join([f"{layer.name}_param_0", *map(str, scales)]))
        data_rows.append(f"{layer.name} {data_scale!s}")
    (job.folder / "model.param").write_bytes(param_text(layers).encode())
    (job.folder / "model.bin").write_bytes(b"".join([*pieces, content[copied_to:]]))
    (job.folder / "model.table").write_bytes("\n".join([*weight_rows, *data_rows, ""]).encode())
