"""The operator table: what quantization needs to know of each ONNX operator.

An operator that is not listed runs in float; `float_operators.py` says why.
"""

from dataclasses import dataclass
from enum import Enum, auto

from quantkit.graph.network import Network, Node
from quantkit.graph.norms import find_norms


class Role(Enum):
    DATA = auto()
    WEIGHT = auto()
    BIAS = auto()
    PARAMETER = auto()  # never rounded: shapes, axes, bounds, Resize's scales


class Kind(Enum):
    LAYER = auto()  # multiplies data by a weight
    MOVE = auto()  # selects or rearranges values, so an encoding can pass through
    CLAMP = auto()  # cuts values off, as an encoding's own range does
    POINTWISE = auto()  # any other function of one value
    ARITHMETIC = auto()  # combines tensors element by element
    MIX = auto()  # combines the values of one tensor


@dataclass(frozen=True)
class Operator:
    kind: Kind
    roles: tuple[Role, ...] = (Role.DATA, Role.PARAMETER)  # the last holds for all further inputs
    bounds: tuple[float, float] | None = None  # of the output
    weight_axis: int = 0  # the weight's output channels; Gemm's `transB` turns it

    def role(self, index: int) -> Role:
        return self.roles[min(index, len(self.roles) - 1)]


_LAYER = (Role.DATA, Role.WEIGHT, Role.BIAS)
_ALL_DATA = (Role.DATA,)
KEEPING_AXES = ("Concat", "Identity", "MaxPool", "Pad", "Resize")  # of the moves
PROBABILITY = (0.0, 1.0)

OPERATORS: dict[str, Operator] = {
    "Conv": Operator(Kind.LAYER, _LAYER),
    "ConvTranspose": Operator(Kind.LAYER, _LAYER, weight_axis=1),
    "Gemm": Operator(Kind.LAYER, _LAYER, weight_axis=1),
    "MatMul": Operator(Kind.LAYER, _LAYER, weight_axis=-1),
    "Concat": Operator(Kind.MOVE, _ALL_DATA),
    "CenterCropPad": Operator(Kind.MOVE),
    "DepthToSpace": Operator(Kind.MOVE),
    "Expand": Operator(Kind.MOVE),
    "Flatten": Operator(Kind.MOVE),
    "Gather": Operator(Kind.MOVE),
    "GatherElements": Operator(Kind.MOVE),
    "GatherND": Operator(Kind.MOVE),
    "GlobalMaxPool": Operator(Kind.MOVE),
    "Identity": Operator(Kind.MOVE),
    "MaxPool": Operator(Kind.MOVE),
    "Pad": Operator(Kind.MOVE),
    "ReduceMax": Operator(Kind.MOVE),
    "ReduceMin": Operator(Kind.MOVE),
    "Reshape": Operator(Kind.MOVE),
    "Resize": Operator(Kind.MOVE),
    "ReverseSequence": Operator(Kind.MOVE),
    "Slice": Operator(Kind.MOVE),
    "SpaceToDepth": Operator(Kind.MOVE),
    "Split": Operator(Kind.MOVE),
    "Squeeze": Operator(Kind.MOVE),
    "Tile": Operator(Kind.MOVE),
    "Transpose": Operator(Kind.MOVE),
    "Trilu": Operator(Kind.MOVE),
    "Unsqueeze": Operator(Kind.MOVE),
    "Clip": Operator(Kind.CLAMP),
    "Relu": Operator(Kind.CLAMP),
    "Abs": Operator(Kind.POINTWISE),
    "BatchNormalization": Operator(Kind.POINTWISE),
    "Celu": Operator(Kind.POINTWISE),
    "Elu": Operator(Kind.POINTWISE),
    "Erf": Operator(Kind.POINTWISE),
    "Gelu": Operator(Kind.POINTWISE),
    "HardSwish": Operator(Kind.POINTWISE),
    "LeakyRelu": Operator(Kind.POINTWISE),
    "Mish": Operator(Kind.POINTWISE),
    "Neg": Operator(Kind.POINTWISE),
    "PRelu": Operator(Kind.POINTWISE),
    "Selu": Operator(Kind.POINTWISE),
    "Softplus": Operator(Kind.POINTWISE),
    "Softsign": Operator(Kind.POINTWISE),
    "Swish": Operator(Kind.POINTWISE),
    "HardSigmoid": Operator(Kind.POINTWISE, bounds=PROBABILITY),
    "Sigmoid": Operator(Kind.POINTWISE, bounds=PROBABILITY),
    "Tanh": Operator(Kind.POINTWISE, bounds=(-1.0, 1.0)),
    "Add": Operator(Kind.ARITHMETIC, _ALL_DATA),
    "Max": Operator(Kind.ARITHMETIC, _ALL_DATA),
    "Mean": Operator(Kind.ARITHMETIC, _ALL_DATA),
    "Min": Operator(Kind.ARITHMETIC, _ALL_DATA),
    "Mul": Operator(Kind.ARITHMETIC, _ALL_DATA),
    "Sub": Operator(Kind.ARITHMETIC, _ALL_DATA),
    "Sum": Operator(Kind.ARITHMETIC, _ALL_DATA),
    "AveragePool": Operator(Kind.MIX),
    "GlobalAveragePool": Operator(Kind.MIX),
    "ReduceMean": Operator(Kind.MIX),
    "ReduceSum": Operator(Kind.MIX),
    "Softmax": Operator(Kind.MIX, bounds=PROBABILITY),
}


def kind_of(node: Node) -> Kind | None:
    return OPERATORS[node.op].kind if node.op in OPERATORS else None


def operands(node: Node) -> list[str]:
    """The inputs that an 8-bit kernel reads as integers."""
    role = OPERATORS[node.op].role
    return [name for i, name in enumerate(node.inputs) if name and role(i) is not Role.PARAMETER]


def weight_axis(node: Node) -> int:
    return 0 if node.attributes.get("transB") else OPERATORS[node.op].weight_axis


def only_moves(network: Network, node: Node) -> bool:
    """Whether each output value is one of the input's values, or zero."""
    if node.op == "Resize":
        return bool(node.attributes.get("mode", "nearest") == "nearest")
    if node.op == "Pad" and (fill := node.input(2)):
        return fill in network.constants and not network.constants[fill].any()
    return kind_of(node) is Kind.MOVE


def is_elementwise(network: Network, node: Node) -> bool:
    """Whether the node applies one and the same function to each value of one tensor."""
    others = [network.constants.get(name) for name in node.reads if name not in network.live]
    is_scalar = all(value is not None and value.size == 1 for value in others)
    is_scalar &= node.op != "BatchNormalization"  # It needs a channel axis.
    kinds = (Kind.POINTWISE, Kind.CLAMP, Kind.ARITHMETIC)
    return kind_of(node) in kinds and is_scalar and len(node.reads) - len(others) == 1


def channel_axes(network: Network) -> dict[str, int]:
    """The axis of each tensor's channels, where a layer or a normalization makes that plain."""
    axes: dict[str, int] = {}
    normalized = {norm.output for norm in find_norms(network)}
    for node in network.nodes:
        kind, shape = kind_of(node), network.tensors[node.output].shape
        if kind is Kind.LAYER and node.inputs[1] in network.constants and shape:
            axes[node.output] = len(shape) - 1 if node.op == "MatMul" else 1
        elif node.output in normalized and shape and shape[-1]:
            axes[node.output] = len(shape) - 1
        elif kind and shape:
            keeps_axes = kind is not Kind.MOVE or node.op in KEEPING_AXES
            for name in node.inputs:
                if keeps_axes and name in axes and network.tensors[name].rank == len(shape):
                    axes[node.output] = axes[name]
    return axes


def feeding_layers(network: Network) -> set[str]:
    """The tensors that some layer reads, directly or not."""
    feeding: set[str] = set()
    for node in reversed(network.nodes):
        if kind_of(node) is Kind.LAYER or feeding.intersection(node.outputs):
            feeding.update(node.reads)
    return feeding
