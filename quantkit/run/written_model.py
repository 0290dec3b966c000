"""The quantized model as it is written: its QDQ graph, its decode, and its inputs and outputs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import onnx

from quantkit.data.inputs import image_layouts
from quantkit.files.folders import Pieces
from quantkit.graph.channels import channel_axes
from quantkit.graph.cut import halves, joined
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.table import Kind
from quantkit.graph.provenance import AFTER_QUANTIZE, INTEGERS, with_factors
from quantkit.graph.queries import kind_of, only_moves
from quantkit.graph.shapes import trace
from quantkit.graph.storage import model_files
from quantkit.methods.candidates import Candidate
from quantkit.quant.encoding import Encodings
from quantkit.quant.lowering import lower, with_shared_weights
from quantkit.quant.onnxruntime_forms import (
    float_layers,
    with_barriers,
    with_integer_nodes,
    with_quantized_clamp_inputs,
    with_widened_clips,
)
from quantkit.run import folder
from quantkit.run.records.common import Decode, Port
from quantkit.targets.forms import forms_of
from quantkit.targets.plan import Plan
from quantkit.targets.target import Target

Files = dict[str, Pieces]


@dataclass(frozen=True)
class WrittenModel:
    """model.quant.onnx, and decode.onnx if there is one."""

    float_network: Network  # to which the encodings belong, with its equalization factors
    chip: Network
    files: Files
    sha256: str  # of the chip's model, like `size`
    size: int
    decode: Network | None = None
    decode_record: Decode | None = None

    @property
    def whole(self) -> Network:
        """The graph that runs the two files one after the other."""
        return joined(self.chip, self.decode) if self.decode else self.chip


def written_model(candidate: Candidate) -> WrittenModel:
    """Lower the candidate to the QDQ file, and cut off its decode if the plan has one."""
    network = with_factors(candidate.network, candidate.model.factors)
    on_chip = candidate.encodings.tensors.keys() - candidate.plan.decoded
    encodings = candidate.encodings.only([*on_chip, *candidate.encodings.constants])
    quantized = qdq_graph(network, encodings, candidate.model.target)
    chip, decode = _cut_off_decode(quantized, candidate.plan)
    files = _checked_files(chip, folder.QUANTIZED_MODEL)
    written = WrittenModel(network, chip, files, _digest(files), _size(files))
    if decode is None:
        return written
    of_decode = _checked_files(decode, folder.DECODE)
    ports = output_ports(trace(chip, {}))
    record = Decode(sha256=_digest(of_decode), float_bytes=_size(of_decode), chip_outputs=ports)
    return replace(written, files=files | of_decode, decode=decode, decode_record=record)


def qdq_graph(network: Network, encodings: Encodings, target: Target) -> Network:
    """Return the QDQ graph for the file. It computes exactly what the simulator does."""
    model = with_shared_weights(lower(network, encodings))
    if target.clamps_by_saturation:
        model = with_widened_clips(with_quantized_clamp_inputs(model))
    if not target.runs_in_onnxruntime:
        return model
    fragile = [node for node in model.nodes if set(forms_of(node)) & {*target.unsupported}]
    return with_integer_nodes(with_barriers(model, {*fragile, *float_layers(model)}))


def input_ports(network: Network) -> list[Port]:
    return [_port(network, name, _quantizer_after(network, name)) for name in network.inputs]


def output_ports(network: Network) -> list[Port]:
    return [_port(network, name, quantizer_before(network, name)) for name in network.outputs]


def channel_axis(network: Network, name: str) -> int | None:
    """Return a tensor's channel axis, also in a model that is already quantized."""
    axes = channel_axes(network)
    while name not in axes and name in network.producer:
        node = network.producer[name]
        if node.op in ("Conv", "ConvTranspose", "QLinearConv"):
            return 1
        if kind_of(node) is Kind.MOVE:
            return None
        name = node.input(0)
    return axes.get(name)


def quantizer_before(network: Network, name: str) -> Node | None:
    """Return the Q or DQ node that produces a tensor, looking through casts and data movement."""
    node = network.producer.get(name)
    while node and _keeps_values(network, node) and node.op != "Concat":
        node = network.producer.get(node.inputs[0])
    return node if node and _is_quantizer(node) else None


def _cut_off_decode(model: Network, plan: Plan) -> tuple[Network, Network | None]:
    """Return the chip's part of a QDQ graph, and the decode if the plan has one."""
    if not plan.decoded:
        return model, None
    # A decode that reads a quantized input rounds it too, so that the chip need not pass it on.
    rounded = {name + suffix for name in model.inputs for suffix in (INTEGERS, AFTER_QUANTIZE)}
    return halves(model, plan.decoded | rounded)


def _checked_files(model: Network, name: str) -> Files:
    onnx.checker.check_model(model.to_proto(apart=model.large_constants), full_check=True)
    return dict(model_files(model, name))


def _size(files: Files) -> int:
    return sum(map(len, chain(*files.values())))


def _digest(files: Files) -> str:
    digest = hashlib.sha256()
    for piece in chain(*files.values()):
        digest.update(piece)
    return digest.hexdigest()


def _port(network: Network, name: str, quantizer: Node | None) -> Port:
    tensor = network.tensors[name]
    layouts: Sequence[str] = image_layouts(tensor.shape) if name in network.inputs else ()
    if name not in network.inputs and tensor.rank == 4:
        layouts = ["nchw"] if channel_axis(network, name) == 1 else ()
    port = Port(
        name=name,
        shape=None if tensor.shape is None else list(tensor.shape),
        layout=layouts[0].upper() if len(layouts) == 1 else None,
        type=str(tensor.dtype) if tensor.dtype else None,
    )
    scale = network.constants.get(quantizer.inputs[1]) if quantizer else None
    if quantizer is None or scale is None or scale.size != 1:
        return port
    zero = network.constants.get(quantizer.input(2))
    integers = quantizer.output if quantizer.op == "QuantizeLinear" else quantizer.inputs[0]
    fields = {"quantized_type": str(network.tensors[integers].dtype), "scale": scale.item()}
    return port.model_copy(update=fields | {"zero_point": 0 if zero is None else int(zero.item())})


def _is_quantizer(node: Node) -> bool:
    return node.op.endswith(("QuantizeLinear", "DequantizeLinear")) and "Dynamic" not in node.op


def _keeps_values(network: Network, node: Node) -> bool:
    return node.op == "Cast" or only_moves(network, node)


def _quantizer_after(network: Network, name: str) -> Node | None:
    """Return the Q or DQ node that reads a tensor, looking through casts and data movement."""
    readers = network.readers[name]
    while readers and _keeps_values(network, readers[0]):
        readers = network.readers[readers[0].output]
    return next(filter(_is_quantizer, readers), None)
