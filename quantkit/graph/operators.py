"""The operator table: what quantization needs to know of each ONNX operator.

An operator that is not listed runs in float; `float_operators.py` says why.
"""

from dataclasses import dataclass
from enum import Enum, auto


class InputRole(Enum):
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
    roles: tuple[InputRole, ...] = (
        InputRole.DATA,
        InputRole.PARAMETER,
    )  # the last holds for all further inputs
    bounds: tuple[float, float] | None = None  # of the output
    weight_axis: int = 0  # the weight's output channels; Gemm's `transB` turns it

    def role(self, index: int) -> InputRole:
        return self.roles[min(index, len(self.roles) - 1)]


_LAYER = (InputRole.DATA, InputRole.WEIGHT, InputRole.BIAS)
_ALL_DATA = (InputRole.DATA,)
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
