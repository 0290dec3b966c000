"""Export for the chips that need the first-generation RKNN toolkit."""

from collections.abc import Iterable
from pathlib import Path

from quantkit.backends.backend import DeviceModel, Exported, Workspace, save_model
from quantkit.backends.checks import Reference, outputs_of
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.rknn.checks import distance
from quantkit.formatting import tally
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node
from quantkit.graph.provenance import INTEGERS, SCALE, ZERO_POINT
from quantkit.quant.encoding import Encodings
from quantkit.quant.lowering import lower
from quantkit.quant.onnxruntime_forms import clamp_limits, is_full_range
from quantkit.run.export_file import DevicePort

EXAMPLE = Path(__file__).with_name("scripts") / "example_toolkit1.py"
TOOLKIT1_PLATFORMS = ("rv1126", "rv1109", "rk1808", "rk3399pro")
# The ONNX operators of version 1.7.1. Later versions have more, so the others are not refused.
LISTED_OPERATORS = """
    Add AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose DepthToSpace Div Dropout
    Elu Exp Expand Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool GRU Identity
    InstanceNormalization LeakyRelu Log LogSoftmax LRN LSTM MatMul MaxPool Mul PRelu Reciprocal
    ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Sigmoid Slice Softmax SpaceToDepth
    Split Sqrt Squeeze Sub Sum Tanh Transpose Unsqueeze Upsample"""


def export_for_toolkit1(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    """Write three forms of the model, since it is not known which of them the toolkit takes."""
    qlinear = _with_qlinear_convs(model.network, model.encodings)
    save_model(model.quantized, workspace.folder / "model.qdq.onnx")
    save_model(qlinear, workspace.folder / "model.qlinear.onnx")
    # This released file name means the float model with dequantized weights.
    save_model(model.with_dequantized_weights, workspace.folder / "model.refitted.onnx")
    vendor_outputs, runtime = outputs_of(qlinear, reference.feeds), "onnxruntime's QLinearConv"
    notes = [
        f"The QLinearConv form is {distance(model, reference, vendor_outputs)} from the QDQ form.",
        "This chip's toolkit was not run. Try model.qlinear.onnx and model.qdq.onnx with its "
        "quantization off; if both fail, let it quantize model.refitted.onnx.",
    ]
    others = [node.op for node in model.network.nodes if node.op not in LISTED_OPERATORS.split()]
    if others:
        notes.append(f"Not in the operator list of toolkit 1.7.1: {tally(others)}.")
    inputs, outputs = _ports(model, model.network.inputs), _ports(model, model.network.outputs)
    device = DeviceModel(["model.qlinear.onnx"], inputs, outputs, EXAMPLE, runtime, vendor_outputs)
    return Exported(device, [reference.check_accuracy(vendor_outputs, runtime)], notes)


def _ports(model: ChipModel, names: Iterable[str]) -> list[DevicePort]:
    return [model.port(name, encoding=model.encodings.tensors.get(name)) for name in names]


def _with_qlinear_convs(network: Network, encodings: Encodings) -> Network:
    """Return the QDQ graph with a QLinearConv in the place of each convolution's quantizer."""
    convs = {}  # by the name of the integers that they compute
    for conv in network.nodes:
        if conv.op == "Conv" and conv.inputs[1] in encodings.constants:
            last = conv if conv.output in encodings.tensors else network.sole_reader(conv.output)
            convs[(last or conv).output + INTEGERS] = conv
    lowered = lower(network, encodings)
    new = NetworkBuilder(lowered)
    for node in lowered.nodes:
        found = convs.get(node.output)
        if not (found and _write_qlinear_conv(new, network, encodings, found, node.output)):
            new.add(node)
    return without_dead_code(new.result())


def _write_qlinear_conv(
    new: NetworkBuilder, network: Network, encodings: Encodings, conv: Node, integers: str
) -> bool:
    """Write the convolution and its clamp. Return False if it has another activation."""
    result, limits = integers.removesuffix(INTEGERS), None
    if result != conv.output:
        limits = clamp_limits(network, network.producer[result], encodings.tensors[result])
        if limits is None:
            return False
    inputs = []
    for name in conv.inputs[:2]:
        inputs += [name + INTEGERS, name + SCALE, name + ZERO_POINT]
    inputs += [result + SCALE, result + ZERO_POINT]
    inputs += [bias + INTEGERS for bias in conv.inputs[2:]]
    options = {"name": conv.proto.name, **conv.attributes}
    if limits is None or is_full_range(limits):
        new.op("QLinearConv", *inputs, output=integers, **options)
    else:
        wide = new.op("QLinearConv", *inputs, output=f"{integers}_wide", **options)
        least = new.add_constant(f"{integers}_least", limits[0])
        most = new.add_constant(f"{integers}_most", limits[1])
        new.op("Clip", wide, least, most, output=integers, name="")
    return True
