"""The ncnn backend. An export replaces the weights of a float ncnn model with our integers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace, save_model
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.explicit_forms import with_explicit_forms
from quantkit.backends.ncnn.files import (
    NcnnLayer,
    bias_key,
    float_content,
    int8_content,
    read_param,
    read_weights,
)
from quantkit.backends.ncnn.importer import (
    KNOWN_LAYERS,
    NcnnModel,
    import_ncnn,
    is_ncnn,
    ncnn_files,
    reads_values,
    translate,
)
from quantkit.backends.toolchain import Toolchain, load_outputs, save_feeds
from quantkit.errors import QuantkitError
from quantkit.formatting import listed, shape_text
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.layers import Linear
from quantkit.graph.operators.table import PROBABILITY, operator
from quantkit.loading.model_files import Importer
from quantkit.quant.encoding import Encodings
from quantkit.run.export_file import DevicePort, to_device

SCRIPTS = Path(__file__).with_name("scripts")
NCNN = Toolchain("ncnn", "ncnn", SCRIPTS, "`pip install ncnn`")
PNNX = Toolchain("ncnn", "pnnx", SCRIPTS, "`pip install --no-deps pnnx`")
# The copies of the user's own model, in a run folder.
FLOAT_PARAM, FLOAT_BIN = "model.float.param", "model.float.bin"

FOLDABLE_LAYERS = ("BatchNorm", "Bias", "Scale")

FIRST_MARK = 2**20  # of the numbers that mark our layers for pnnx

MAX_SUM = (2**31 - 1) // 576  # in a Winograd kernel
MAX_INPUT = 127
# The key of a layer's feature mask, and the bit that turns Winograd off.
FEATURE_MASK, NO_WINOGRAD = 31, 1 << 6
KEEPING_SIGN = ("Add", "AveragePool", "Concat", "Identity", "MaxPool")

# The value of key 8 (int8_scale_term) for each type of layer that has an int8 form.
INT8_SCALE_TERMS = {"Convolution": 2, "ConvolutionDepthWise": 1, "InnerProduct": 2}
PAD_VALUE = 18
SHAPE_HINT_KEYS = (30, -23330)


@dataclass(frozen=True)
class FloatNcnn:
    """The run's float network as an ncnn model."""

    model: NcnnModel
    nodes: Mapping[str, Node]  # our node for each layer that may become int8, by the layer's name


@dataclass(frozen=True)
class Int8Layer:
    """A layer in int8, and its scales."""

    layer: NcnnLayer
    weight_scales: Array
    input_scale: Array


def export_ncnn(chip: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    was_imported = (workspace.run / FLOAT_PARAM).is_file()
    source = _from_source(chip, workspace.run) if was_imported else _through_pnnx(chip, workspace)
    model, notes = _quantized(chip, source, workspace.folder)
    stale = _stale_blobs(model) if was_imported else []
    if stale:
        model = NcnnModel(model.needed, model.outputs)
        notes.append(
            f"The layers after --outputs that read {listed(stale)} would be wrong, as calibration "
            "may have rescaled those blobs. So all layers after --outputs are left out. To keep "
            "them, add those blobs to --outputs."
        )
    files = model.write(workspace.folder)
    inputs = _ports(chip, chip.network.inputs, None if was_imported else "in")
    outputs = _ports(chip, chip.network.outputs, None if was_imported else "out")
    device = DeviceModel(
        [file.name for file in files], inputs, outputs, NCNN.scripts / "example.py"
    )
    if not NCNN.python(workspace.python):
        return Exported(device, notes=[*notes, f"The model was not run. {NCNN.how_to_install}"])
    unknown = sorted({layer.kind for layer in model.layers} - KNOWN_LAYERS)
    if was_imported and unknown:  # ncnn loads a custom layer only if the application has it.
        files = NcnnModel(model.needed, model.outputs).write(workspace.scratch)
        notes.append(f"The check ran without the layers after the outputs: {listed(unknown)}.")
    feeds = save_feeds(workspace.scratch, [to_device(inputs, feed) for feed in reference.feeds])
    blobs = [port.name for port in (*inputs, *outputs)]
    NCNN.run("run_ncnn.py", workspace.scratch, *files, feeds, *blobs, python=workspace.python)
    results = load_outputs(workspace.scratch, outputs)
    device = replace(device, runtime="ncnn", golden_outputs=results)
    return Exported(device, [reference.check_accuracy(results, "ncnn")], notes)


def overflowing(network: Network, weights: dict[Node, Array]) -> list[Node]:
    """Return the layers that overflow for some input. `weights` holds each layer's integers.

    On x86, and on ARM without dot product instructions, ncnn runs a 3x3 convolution of stride 1 as
    Winograd F(4,3). That holds 576 times each sum in an int32.
    """
    unsigned, found = _unsigned_tensors(network), []
    for node, integers in weights.items():
        steps = (*node.attributes.get("strides", ()), *node.attributes.get("dilations", ()))
        if integers.shape[2:] != (3, 3) or max(steps, default=1) > 1:
            continue
        rows = integers.reshape(len(integers), -1).astype(np.int64)
        up, down = rows.clip(min=0).sum(axis=1), -rows.clip(max=0).sum(axis=1)
        worst = np.maximum(up, down) if node.inputs[0] in unsigned else up + down
        if MAX_INPUT * worst.max() > MAX_SUM:
            found.append(node)
    return found


def _from_source(chip: ChipModel, run: Path) -> FloatNcnn:
    """Update the user's own .param and .bin to the run's float network."""
    network = chip.network
    model = NcnnModel.read(run / FLOAT_PARAM, run / FLOAT_BIN, list(network.outputs))
    source = translate(model, chip.input_shapes)
    nodes, with_weights = {node.name: node for node in network.nodes}, {}
    for layer in (layer for layer in model.needed if layer.arrays):
        node = nodes.get(layer.name)
        if layer.kind in FOLDABLE_LAYERS and not node and layer.tops[0] in source.network.live:
            layer.kind, layer.content = "Noop", b""
            layer.settings = {}
        elif node and node.op in ("Conv", "ConvTranspose", "Gemm"):
            with_weights[layer.name] = node
            _update_layer(layer, network, node)
        elif names := source.constants[layer.name]:
            pairs = zip(names, layer.arrays, strict=True)
            _update(layer, [network.constants.get(name, old) for name, old in pairs])
    return FloatNcnn(model, with_weights)


def _update_layer(layer: NcnnLayer, network: Network, node: Node) -> None:
    weight, bias = (network.constants[name] for name in node.inputs[1:3])
    arrays = [_in_ncnn_order(node, weight)]
    if bias.any() or len(layer.arrays) > 1:
        layer.settings[bias_key(layer)] = "1"
        arrays.append(bias)
    _update(layer, arrays)


def _update(layer: NcnnLayer, arrays: list[Array]) -> None:
    """Store the arrays. A layer that has not changed keeps its bytes, which may be float16."""
    pairs = zip(arrays, layer.arrays, strict=False)
    if len(arrays) > len(layer.arrays) or not all(np.array_equal(a.ravel(), b) for a, b in pairs):
        layer.content = float_content(layer, arrays)


def _through_pnnx(chip: ChipModel, workspace: Workspace) -> FloatNcnn:
    """Convert the run's float network to an ncnn model with pnnx.

    pnnx renames and reorders layers, and merges those that are equal. So the first weight of each
    quantized layer is replaced by a number that marks it; the export replaces the weights anyway.
    """
    constants, marked = dict(chip.network.constants), {}
    for mark, node in enumerate(chip.layers, FIRST_MARK):
        constants[node.inputs[1]] = weight = constants[node.inputs[1]].copy()
        weight.flat[0] = mark
        marked[mark] = node
    network = with_explicit_forms(chip.at_fixed_shapes(replace(chip.network, constants=constants)))
    save_model(network, workspace.scratch / "float.onnx")
    sizes = ",".join(map(shape_text, chip.input_shapes.values()))
    PNNX.run(
        "run_pnnx.py",
        workspace.scratch,
        "float.onnx",
        f"inputshape={sizes}",
        "fp16=0",
        python=workspace.python,
    )
    layers = read_param(workspace.scratch / "float.ncnn.param")
    if unconverted := [layer.kind for layer in layers if _is_unconverted(layer)]:
        raise QuantkitError(
            f"pnnx cannot convert {listed(dict.fromkeys(unconverted))}. "
            "Cut before it with --outputs."
        )
    tail, nodes = read_weights(layers, (workspace.scratch / "float.ncnn.bin").read_bytes()), {}
    for layer in (layer for layer in layers if layer.arrays):
        candidate = marked.get(layer.arrays[0][0].item())
        if candidate and np.array_equal(
            layer.arrays[0], _in_ncnn_order(candidate, constants[candidate.inputs[1]])
        ):
            nodes[layer.name] = candidate
    outputs = [f"out{index}" for index in range(len(network.outputs))]
    return FloatNcnn(NcnnModel(layers, outputs, tail), nodes)


def _is_unconverted(layer: NcnnLayer) -> bool:
    """pnnx reports success for such a layer, and leaves it with PyTorch's or ONNX's type."""
    has_onnx_type = layer.kind not in KNOWN_LAYERS and layer.name.startswith(f"{layer.kind}_")
    return has_onnx_type or not layer.kind.isalnum()


def _in_ncnn_order(node: Node, weight: Array) -> Array:
    return Linear(node, weight.shape).matrices(weight).ravel()


def _quantized(chip: ChipModel, source: FloatNcnn, folder: Path) -> tuple[NcnnModel, list[str]]:
    """Return the model with its int8 layers, and notes. This also writes model.table."""
    weights = {node: chip.encodings.constants[node.inputs[1]].integers for node in chip.layers}
    without_winograd = overflowing(chip.network, weights)
    model, nodes = source.model, source.nodes
    layers, quantized = [], {}
    for layer in model.layers:
        node = nodes.get(layer.name)
        if node is None or node not in weights or not _has_int8_form(layer):
            layers.append(layer)
            continue
        for part in _as_2d(layer) if layer.kind.endswith("1D") else [layer]:
            if part.name == layer.name:
                winograd = node not in without_winograd
                quantized[part.name] = _to_int8(part, node, chip.encodings, winograd)
            layers.append(quantized[part.name].layer if part.name in quantized else part)
    if unmatched := weights.keys() - {nodes[name] for name in quantized}:
        raise QuantkitError(
            f"ncnn has no int8 layer for {listed(sorted(node.name for node in unmatched))}. "
            "Calibrate with --keep-float for each."
        )
    (folder / "model.table").write_bytes(_table_text(quantized).encode())
    masked = [name for name in quantized if nodes[name] in without_winograd]
    notes = [f"Winograd is turned off for {listed(masked)}, where it could overflow."]
    return replace(model, layers=layers), notes if masked else []


def _has_int8_form(layer: NcnnLayer) -> bool:
    return layer.kind.removesuffix("1D") in INT8_SCALE_TERMS


def _as_2d(layer: NcnnLayer) -> list[NcnnLayer]:
    """Return a 1-D convolution as a 2-D one, between layers that add and remove its height."""
    source, result = f"{layer.name}_2d_input", f"{layer.name}_2d_output"
    # The pads for the height are 0, unless all are the same negative number, which means SAME.
    pad = min(layer.integer(4), 0)
    heights = {11: "1", 12: "1", 13: "1", 14: str(pad), 16: str(pad)}
    settings = {key: value for key, value in layer.settings.items() if key not in SHAPE_HINT_KEYS}
    kind = layer.kind.removesuffix("1D")
    return [
        NcnnLayer("ExpandDims", source, layer.bottoms, [source], {-23303: "1,1"}),
        replace(layer, kind=kind, bottoms=[source], tops=[result], settings=settings | heights),
        NcnnLayer("Squeeze", result, [result], layer.tops, {-23303: "1,1"}),
    ]


def _to_int8(layer: NcnnLayer, node: Node, encodings: Encodings, winograd: bool) -> Int8Layer:
    """ncnn's scales are the inverses of ONNX's."""
    weight, bias = (encodings.constants[name] for name in node.inputs[1:3])
    count = layer.integer(7, 1) if layer.kind == "ConvolutionDepthWise" else layer.integer(0)
    scales = 1 / np.broadcast_to(weight.scale, layer.integer(0)).reshape(count, -1)[:, 0]
    input_scale = np.asarray(1 / encodings.tensors[node.inputs[0]].scale, np.float32)
    integers = _in_ncnn_order(node, weight.integers)
    settings = layer.settings | {bias_key(layer): "1", 8: str(INT8_SCALE_TERMS[layer.kind])}
    if not winograd:
        settings[FEATURE_MASK] = str(layer.integer(FEATURE_MASK) | NO_WINOGRAD)
    if fill := layer.number(PAD_VALUE):  # ncnn pads the quantized input with this number.
        settings[PAD_VALUE] = f"{np.rint(fill * input_scale).clip(-127, 127):.1f}"
    content = int8_content(integers, bias.values(), scales, input_scale)
    return Int8Layer(replace(layer, settings=settings, content=content), scales, input_scale)


def _table_text(layers: Mapping[str, Int8Layer]) -> str:
    """Return the scales as ncnn2int8 reads them."""
    weights = [
        " ".join([f"{name}_param_0", *map(str, each.weight_scales)])
        for name, each in layers.items()
    ]
    inputs = [f"{name} {each.input_scale[()]!s}" for name, each in layers.items()]
    return "\n".join([*weights, *inputs, ""])


def _stale_blobs(model: NcnnModel) -> list[str]:
    """Return the inner blobs that layers after the cut read. Calibration may rescale them."""
    needed, names = model.needed, {layer.name for layer in model.needed}
    fixed, changing = set(model.outputs), set[str]()
    for layer in reversed(needed):
        if layer.kind == "Split" and fixed.intersection(layer.tops):
            fixed.update(layer.bottoms, layer.tops)
    for layer in needed:
        if layer.arrays or changing.intersection(layer.bottoms):
            changing.update(set(layer.tops) - fixed)
    after = (layer for layer in model.layers if layer.name not in names and reads_values(layer))
    read = dict.fromkeys(blob for layer in after for blob in layer.bottoms)
    return [blob for blob in read if blob in changing]


def _unsigned_tensors(network: Network) -> set[str]:
    unsigned: set[str] = set()
    for node in network.nodes:
        low = network.constants.get(node.input(1), -1) if node.op == "Clip" else -1
        inherits = node.op in KEEPING_SIGN and unsigned.issuperset(node.inputs)
        is_never_negative = node.op == "Relu" or operator(node.op).bounds == PROBABILITY
        if is_never_negative or inherits or np.min(low) >= 0:
            unsigned.add(node.output)
    return unsigned


def _ports(chip: ChipModel, names: Iterable[str], prefix: str | None) -> list[DevicePort]:
    """A blob is float32, and has no batch axis. pnnx names it by a prefix and a number."""
    ports = []
    for index, name in enumerate(names):
        shape = chip.port(name).shape
        if len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        blob = f"{prefix}{index}" if prefix else name
        ports.append(chip.port(name, blob, dtype="float32", shape=shape or (1,)))
    return ports


BACKEND = Backend(
    export_ncnn, Importer(is_ncnn, import_ncnn, ncnn_files), source_copies=(FLOAT_PARAM, FLOAT_BIN)
)
