"""The operator table: one record for each ONNX operator, with all that quantkit knows of it.

To add an operator, add its row. The gate reads this file, so it must not import onnx.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import partial
from typing import Any

import numpy as np

from quantkit.graph.operators import attention, decompositions, gradients
from quantkit.graph.operators.gradients import TINY, Slopes, Vjp


class Kind(Enum):
    """The class of an 8-bit operator, by what it does to its input values."""

    LAYER = auto()  # multiplies data by a weight
    MOVE = auto()  # selects or rearranges values, so an encoding can pass through
    CLAMP = auto()  # clips values, as an encoding's range also does
    POINTWISE = auto()  # any other function of one value
    ARITHMETIC = auto()  # combines tensors element by element
    MIX = auto()  # combines several values of one tensor, as pooling does


class InputRole(Enum):
    """The purpose of one input of an operator."""

    DATA = auto()
    WEIGHT = auto()
    BIAS = auto()
    PARAMETER = auto()  # never quantized: shapes, axes, bounds, Resize's scales


class ChannelRule(Enum):
    """Where an axis of an operator's data is in its result."""

    BROADCAST = auto()  # at the same distance from the last axis
    AXIS_1 = auto()  # The operator treats each channel of axis 1 alone, as a pool does.
    SAME_AXES = auto()  # at the same place, unless the node works along that axis
    RESHAPE = auto()  # where its size, and the product of the sizes before it, are the same
    TRANSPOSE = auto()  # where `perm` puts it
    REDUCE = auto()  # among the axes that are not in `axes`
    GATHER = auto()  # before or after the axes of the indices


class Trait(Flag):
    """A property that some operators have."""

    NONE = 0
    LAYOUT = auto()  # only rearranges values, whatever they are
    LINEAR = auto()  # f(a * x + y) = a * f(x) + f(y)
    HOMOGENEOUS = auto()  # f(s * x) = s * f(x) for any s > 0
    BROADCASTS = auto()  # It broadcasts its inputs, as those of the kind ARITHMETIC all do.
    WINDOW = auto()  # slides a window, with `kernel_shape`, `strides` and `pads`
    WEIGHTED = auto()  # counts as a layer in the report and the gate, also if it runs in float
    HAS_BIAS = auto()  # a layer that takes a bias as an input, and has its channels on axis 1
    INTEGER_LAYER = auto()  # a layer of a model that is already quantized
    RECURRENT = auto()  # runs a cell over a sequence
    CHOOSES = auto()  # makes a discrete choice, which a small error can change
    FILTERS = auto()  # The data decides how many rows it gives.
    READS_SHAPE = auto()  # reads the shape of its input, and not its values
    RANDOM = auto()
    STEEP_AT_ZERO = auto()  # so a small error of its input becomes a large one


class FloatReason(str, Enum):
    """The reason why a node runs in float. report.json stores the values: do not change them."""

    # Chosen by the user, or by the planner.
    REQUESTED = "requested"
    PROMOTED = "promoted"
    RESIDUAL_SUM = "residual-sum"
    RECURRENT_STATE = "recurrent-state"
    DECODING = "decoding"
    NOT_FINITE = "not-finite"
    EMPTY = "empty"
    SHAPE_ARITHMETIC = "shape-arithmetic"
    COMPUTES_PARAMETER = "computes-parameter"
    FLOAT_NEIGHBOURS = "float-neighbours"
    MOVES_FLOATS = "moves-floats"
    # Limits of the target, or of this node.
    UNSUPPORTED = "unsupported"
    COMPUTED_WEIGHT = "computed-weight"
    ACTIVATION_PRODUCT = "activation-product"
    NOT_FLOAT32 = "not-float32"
    # Properties of the operator.
    INTEGER_OPERATOR = "integer-operator"
    TYPE_CONVERSION = "type-conversion"
    NORMALIZATION = "normalization"
    WIDE_RANGE = "wide-range"
    DISCONTINUOUS = "discontinuous"
    COORDINATES = "coordinates"
    RECURRENT = "recurrent"
    COMPOSITE = "composite"
    DYNAMIC_INDEXING = "dynamic-indexing"
    CONTROL_FLOW = "control-flow"
    NOT_TENSORS = "not-tensors"
    GENERATOR = "generator"
    ALREADY_QUANTIZED = "already-quantized"
    DEPRECATED = "deprecated"
    UNKNOWN_OPERATOR = "unknown-operator"


# These reasons need no action from the user.
BY_DESIGN = (
    FloatReason.REQUESTED,
    FloatReason.PROMOTED,
    FloatReason.RESIDUAL_SUM,
    FloatReason.RECURRENT_STATE,
    FloatReason.DECODING,
    FloatReason.NOT_FINITE,
    FloatReason.EMPTY,
    FloatReason.COMPUTES_PARAMETER,
    FloatReason.FLOAT_NEIGHBOURS,
    FloatReason.MOVES_FLOATS,
    FloatReason.INTEGER_OPERATOR,
    FloatReason.TYPE_CONVERSION,
    FloatReason.NORMALIZATION,
)


@dataclass(frozen=True)
class Operator:
    """One row of the table. It has a `kind` if it can run in 8 bits, or else a `float_reason`."""

    kind: Kind | None = None
    channels: ChannelRule | None = None  # None: channels cannot be followed through it
    traits: Trait = Trait.NONE
    # A layer, a move and a function of one value need none: `engine/backward.py` derives theirs.
    gradient: Vjp | None = None
    # How to write it with other operators, where an opset, a chip or a backend lacks it.
    decomposition: Callable[..., Any] | None = None
    float_reason: FloatReason | None = None
    # The role of each input. The last role also applies to all further inputs.
    roles: tuple[InputRole, ...] = (InputRole.DATA, InputRole.PARAMETER)
    bounds: tuple[float, float] | None = None  # the fixed range of the output, if it has one
    weight_axis: int = 0  # the weight's output-channel axis; Gemm's `transB` changes it

    def role(self, index: int) -> InputRole:
        return self.roles[min(index, len(self.roles) - 1)]


def operator(op: str) -> Operator:
    """Return the record of any operator, also of one that the table does not have."""
    return OPERATORS.get(op, _UNKNOWN)


def has_trait(op: str, trait: Trait) -> bool:
    return trait in operator(op).traits


def operators_with(*wanted: Kind | ChannelRule | Trait) -> list[str]:
    """Return the operators that have any of these kinds, channel rules or traits."""
    traits = [item for item in wanted if isinstance(item, Trait)]
    return [
        op
        for op, row in OPERATORS.items()
        if row.kind in wanted or row.channels in wanted or any(t in row.traits for t in traits)
    ]


PROBABILITY = (0.0, 1.0)

# Each of these makes the rows of one family. The keywords are fields of `Operator`.
_ALL_DATA = (InputRole.DATA,)
_LINEAR = Trait.LINEAR | Trait.HOMOGENEOUS
_LAYOUT = Trait.LAYOUT | _LINEAR
_layer = partial(Operator, Kind.LAYER, roles=(InputRole.DATA, InputRole.WEIGHT, InputRole.BIAS))
_move = partial(Operator, Kind.MOVE)
_mix = partial(Operator, Kind.MIX)
_clamp = partial(Operator, Kind.CLAMP, ChannelRule.BROADCAST)
_function = partial(Operator, Kind.POINTWISE, ChannelRule.BROADCAST)
_arithmetic = partial(Operator, Kind.ARITHMETIC, ChannelRule.BROADCAST, roles=_ALL_DATA)
_wide_range = partial(Operator, float_reason=FloatReason.WIDE_RANGE)
_normalization = partial(Operator, float_reason=FloatReason.NORMALIZATION)


def _in_float(reason: FloatReason, ops: str, traits: Trait = Trait.NONE) -> dict[str, Operator]:
    """Return the same row for each of the operators in `ops`."""
    return dict.fromkeys(ops.split(), Operator(float_reason=reason, traits=traits))


_UNKNOWN = Operator(float_reason=FloatReason.UNKNOWN_OPERATOR)
_CONVOLUTION = Trait.WEIGHTED | Trait.HAS_BIAS | Trait.WINDOW
_RESHAPE = _move(ChannelRule.RESHAPE, _LAYOUT, gradients.reshape)

OPERATORS: dict[str, Operator] = {
    # Layers
    "Conv": _layer(traits=_CONVOLUTION),
    "ConvTranspose": _layer(traits=_CONVOLUTION, weight_axis=1),
    "Gemm": _layer(traits=Trait.WEIGHTED | Trait.HAS_BIAS, weight_axis=1),
    "MatMul": _layer(traits=Trait.WEIGHTED, gradient=gradients.matmul, weight_axis=-1),
    # Moves
    "CenterCropPad": _move(),
    "Concat": _move(ChannelRule.SAME_AXES, _LAYOUT, gradients.concat, roles=_ALL_DATA),
    "DepthToSpace": _move(),
    "Expand": _move(ChannelRule.BROADCAST, _LINEAR),
    "Flatten": _RESHAPE,
    "Gather": _move(ChannelRule.GATHER, _LINEAR),
    "GatherElements": _move(),
    "GatherND": _move(),
    "GlobalMaxPool": _move(ChannelRule.AXIS_1, Trait.HOMOGENEOUS, gradients.min_or_max),
    "Identity": _move(ChannelRule.SAME_AXES, _LAYOUT, gradients.reshape),
    "MaxPool": _move(ChannelRule.AXIS_1, Trait.HOMOGENEOUS | Trait.WINDOW, gradients.pool),
    "Pad": _move(ChannelRule.SAME_AXES),
    "ReduceMax": _move(ChannelRule.REDUCE, Trait.HOMOGENEOUS, gradients.min_or_max),
    "ReduceMin": _move(ChannelRule.REDUCE, Trait.HOMOGENEOUS, gradients.min_or_max),
    "Reshape": _RESHAPE,
    "Resize": _move(ChannelRule.SAME_AXES, Trait.HOMOGENEOUS),
    "ReverseSequence": _move(),
    "Slice": _move(ChannelRule.SAME_AXES, _LAYOUT),
    "SpaceToDepth": _move(),
    "Split": _move(ChannelRule.SAME_AXES, _LAYOUT, gradients.split),
    "Squeeze": _RESHAPE,
    "Tile": _move(),
    "Transpose": _move(ChannelRule.TRANSPOSE, _LAYOUT, gradients.transpose),
    "Trilu": _move(),
    "Unsqueeze": _RESHAPE,
    # Functions of one value
    "Clip": _clamp(
        gradient=Slopes(lambda node, y, x, *bounds: [x == y]), decomposition=decompositions.clip
    ),
    "Relu": _clamp(Trait.HOMOGENEOUS, Slopes(lambda node, y, x: [x > 0])),
    "Abs": _function(Trait.HOMOGENEOUS, Slopes(lambda node, y, x: [np.sign(x)])),
    "BatchNormalization": Operator(
        Kind.POINTWISE, ChannelRule.AXIS_1, gradient=Slopes(gradients.batch_norm_slopes)
    ),
    "Celu": _function(decomposition=decompositions.celu),
    "Elu": _function(decomposition=decompositions.elu),
    "Erf": _function(gradient=Slopes(gradients.erf_slopes), decomposition=decompositions.erf),
    "Gelu": _function(decomposition=decompositions.gelu),
    "HardSigmoid": _function(gradient=Slopes(gradients.hard_sigmoid_slopes), bounds=PROBABILITY),
    "HardSwish": _function(
        gradient=Slopes(gradients.hard_swish_slopes), decomposition=decompositions.hard_swish
    ),
    "LeakyRelu": _function(Trait.HOMOGENEOUS, Slopes(gradients.leaky_slopes)),
    "Mish": _function(decomposition=decompositions.mish),
    "Neg": _function(Trait.HOMOGENEOUS, Slopes(lambda node, y, x: [-1])),
    "PRelu": _function(Trait.HOMOGENEOUS | Trait.BROADCASTS, Slopes(gradients.leaky_slopes)),
    "Selu": _function(decomposition=decompositions.selu),
    "Sigmoid": _function(gradient=Slopes(lambda node, y, x: [y * (1 - y)]), bounds=PROBABILITY),
    "Softplus": _function(decomposition=decompositions.softplus),
    "Softsign": _function(decomposition=decompositions.softsign),
    "Swish": _function(decomposition=decompositions.swish),
    "Tanh": _function(gradient=Slopes(lambda node, y, x: [1 - y * y]), bounds=(-1.0, 1.0)),
    # Arithmetic
    "Add": _arithmetic(_LINEAR, Slopes(lambda node, y, a, b: [None, None])),
    "Max": _arithmetic(Trait.HOMOGENEOUS, Slopes(gradients.extreme_slopes)),
    "Mean": _arithmetic(
        _LINEAR,
        Slopes(lambda node, y, *xs: [np.float32(1 / len(xs))] * len(xs)),
        decompositions.mean_of,
    ),
    "Min": _arithmetic(Trait.HOMOGENEOUS, Slopes(gradients.extreme_slopes), decompositions.min_of),
    "Mul": _arithmetic(gradient=Slopes(lambda node, y, a, b: [b, a])),
    "Sub": _arithmetic(_LINEAR, Slopes(lambda node, y, a, b: [None, -1])),
    "Sum": _arithmetic(
        _LINEAR, Slopes(lambda node, y, *xs: [None] * len(xs)), decompositions.sum_of
    ),
    # Operators that mix the values of one tensor
    "AveragePool": _mix(ChannelRule.AXIS_1, _LINEAR | Trait.WINDOW, gradients.pool),
    "GlobalAveragePool": _mix(ChannelRule.AXIS_1, _LINEAR, gradients.sum_or_mean),
    "ReduceMean": _mix(ChannelRule.REDUCE, _LINEAR, gradients.sum_or_mean),
    "ReduceSum": _mix(ChannelRule.REDUCE, _LINEAR, gradients.sum_or_mean),
    "Softmax": _mix(gradient=gradients.softmax, bounds=PROBABILITY),
    # All others run in float.
    "Div": _wide_range(
        traits=Trait.BROADCASTS, gradient=Slopes(lambda node, y, a, b: [1 / b, -y / b])
    ),
    "Exp": _wide_range(gradient=Slopes(lambda node, y, x: [y])),
    "Log": _wide_range(
        traits=Trait.STEEP_AT_ZERO, gradient=Slopes(lambda node, y, x: [1 / np.maximum(x, TINY)])
    ),
    "Pow": _wide_range(traits=Trait.BROADCASTS, gradient=Slopes(gradients.power_slopes)),
    "Reciprocal": _wide_range(
        traits=Trait.STEEP_AT_ZERO,
        gradient=Slopes(lambda node, y, x: [-y * y]),
        decomposition=decompositions.reciprocal,
    ),
    "ReduceL1": _wide_range(decomposition=decompositions.reduce_l1),
    "ReduceL2": _wide_range(decomposition=decompositions.reduce_l2),
    "ReduceSumSquare": _wide_range(decomposition=decompositions.reduce_sum_square),
    "Sqrt": _wide_range(
        traits=Trait.STEEP_AT_ZERO, gradient=Slopes(lambda node, y, x: [0.5 / np.maximum(y, TINY)])
    ),
    "Tan": _wide_range(decomposition=decompositions.tan),
    **_in_float(
        FloatReason.WIDE_RANGE,
        """Acosh Atanh Cosh CumProd CumSum Det Expm1 GlobalLpPool Log1p LogCumSumExp LogSoftmax
        LpPool NegativeLogLikelihoodLoss ReduceLogSum ReduceLogSumExp ReduceProd Sinh
        SoftmaxCrossEntropyLoss""",
    ),
    "GroupNormalization": _normalization(decomposition=decompositions.group_norm),
    "LayerNormalization": _normalization(
        gradient=gradients.normalization, decomposition=decompositions.layer_norm
    ),
    "LpNormalization": _normalization(decomposition=decompositions.lp_norm),
    "RMSNormalization": _normalization(
        gradient=gradients.normalization, decomposition=decompositions.rms_norm
    ),
    **_in_float(FloatReason.NORMALIZATION, "InstanceNormalization LRN MeanVarianceNormalization"),
    **_in_float(FloatReason.INTEGER_OPERATOR, "ArgMax ArgMin", Trait.CHOOSES),
    **_in_float(FloatReason.INTEGER_OPERATOR, "NonZero", Trait.CHOOSES | Trait.FILTERS),
    **_in_float(FloatReason.INTEGER_OPERATOR, "Shape Size", Trait.READS_SHAPE),
    **_in_float(
        FloatReason.INTEGER_OPERATOR,
        """And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Greater GreaterOrEqual
        Hardmax IsInf IsNaN Less LessOrEqual Not OneHot Or Xor""",
    ),
    "Cast": Operator(float_reason=FloatReason.TYPE_CONVERSION, gradient=gradients.reshape),
    **_in_float(FloatReason.TYPE_CONVERSION, "BitCast CastLike Pack Unpack"),
    "Ceil": Operator(float_reason=FloatReason.DISCONTINUOUS, decomposition=decompositions.ceil),
    **_in_float(FloatReason.DISCONTINUOUS, "NonMaxSuppression", Trait.CHOOSES | Trait.FILTERS),
    **_in_float(FloatReason.DISCONTINUOUS, "TopK", Trait.CHOOSES),
    **_in_float(FloatReason.DISCONTINUOUS, "Floor Mod Round Shrink Sign ThresholdedRelu Unique"),
    "Cos": Operator(
        float_reason=FloatReason.COORDINATES, gradient=Slopes(lambda node, y, x: [-np.sin(x)])
    ),
    "Sin": Operator(
        float_reason=FloatReason.COORDINATES, gradient=Slopes(lambda node, y, x: [np.cos(x)])
    ),
    **_in_float(FloatReason.COORDINATES, "DeformConv", Trait.WEIGHTED),
    **_in_float(
        FloatReason.COORDINATES,
        "Acos AffineGrid Asin Asinh Atan DFT GridSample MaxRoiPool RoiAlign STFT",
    ),
    "RotaryEmbedding": Operator(
        float_reason=FloatReason.COORDINATES, decomposition=attention.rotary_embedding
    ),
    **_in_float(FloatReason.RECURRENT, "GRU LSTM RNN", Trait.WEIGHTED | Trait.RECURRENT),
    **_in_float(FloatReason.RECURRENT, "CausalConvWithState LinearAttention", Trait.WEIGHTED),
    "Attention": Operator(
        traits=Trait.WEIGHTED, decomposition=attention.attention, float_reason=FloatReason.COMPOSITE
    ),
    **_in_float(FloatReason.COMPOSITE, "Einsum GroupedMatMul", Trait.WEIGHTED),
    **_in_float(FloatReason.COMPOSITE, "GeGLU SwiGLU"),
    "Where": Operator(float_reason=FloatReason.DYNAMIC_INDEXING, gradient=gradients.where),
    **_in_float(FloatReason.DYNAMIC_INDEXING, "Compress", Trait.CHOOSES | Trait.FILTERS),
    **_in_float(
        FloatReason.DYNAMIC_INDEXING,
        "Col2Im MaxUnpool Scatter ScatterElements ScatterND TensorScatter",
    ),
    **_in_float(FloatReason.CONTROL_FLOW, "If Loop Scan SequenceMap"),
    **_in_float(
        FloatReason.NOT_TENSORS,
        """ConcatFromSequence ImageDecoder Optional OptionalGetElement OptionalHasElement
        RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer""",
    ),
    **_in_float(
        FloatReason.GENERATOR,
        """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike""",
        Trait.RANDOM,
    ),
    **_in_float(
        FloatReason.GENERATOR,
        """BlackmanWindow Constant ConstantOfShape EyeLike HammingWindow HannWindow MelWeightMatrix
        Range""",
    ),
    **_in_float(
        FloatReason.ALREADY_QUANTIZED,
        "ConvInteger MatMulInteger QLinearConv QLinearMatMul",
        Trait.INTEGER_LAYER,
    ),
    **_in_float(
        FloatReason.ALREADY_QUANTIZED,
        "DequantizeLinear DequantizePacked DynamicQuantizeLinear QuantizeLinear",
    ),
    **_in_float(FloatReason.DEPRECATED, "Upsample"),
}
