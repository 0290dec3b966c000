"""The reason to run in float, for each ONNX operator that is not in the operator table."""

from quantkit.targets.float_reasons import FloatReason

_OPERATORS_BY_REASON = {
    FloatReason.INTEGER_OPERATOR: """
        And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Greater
        GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual NonZero Not OneHot Or Shape Size Xor""",
    FloatReason.TYPE_CONVERSION: "BitCast Cast CastLike Pack Unpack",
    FloatReason.NORMALIZATION: """
        GroupNormalization InstanceNormalization LRN LayerNormalization LpNormalization
        MeanVarianceNormalization RMSNormalization""",
    FloatReason.WIDE_RANGE: """
        Acosh Atanh Cosh CumProd CumSum Det Div Exp Expm1 GlobalLpPool Log Log1p LogCumSumExp
        LogSoftmax LpPool NegativeLogLikelihoodLoss Pow Reciprocal ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceProd ReduceSumSquare Sinh SoftmaxCrossEntropyLoss Sqrt Tan""",
    FloatReason.DISCONTINUOUS: """
        Ceil Floor Mod NonMaxSuppression Round Shrink Sign ThresholdedRelu TopK Unique""",
    FloatReason.COORDINATES: """
        Acos AffineGrid Asin Asinh Atan Cos DFT DeformConv GridSample MaxRoiPool RoiAlign
        RotaryEmbedding STFT Sin""",
    FloatReason.RECURRENT: """
        CausalConvWithState GRU LSTM LinearAttention RNN""",
    FloatReason.COMPOSITE: """
        Attention Einsum GeGLU GroupedMatMul SwiGLU""",
    FloatReason.DYNAMIC_INDEXING: """
        Col2Im Compress MaxUnpool Scatter ScatterElements ScatterND TensorScatter Where""",
    FloatReason.CONTROL_FLOW: "If Loop Scan SequenceMap",
    FloatReason.NOT_TENSORS: """
        ConcatFromSequence ImageDecoder Optional OptionalGetElement OptionalHasElement
        RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer""",
    FloatReason.GENERATOR: """
        Bernoulli BlackmanWindow Constant ConstantOfShape Dropout EyeLike HammingWindow HannWindow
        MelWeightMatrix Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        Range""",
    FloatReason.ALREADY_QUANTIZED: """
        ConvInteger DequantizeLinear DequantizePacked DynamicQuantizeLinear MatMulInteger
        QLinearConv QLinearMatMul QuantizeLinear""",
    FloatReason.DEPRECATED: "Upsample",
}

FLOAT_OPERATORS = {op: reason for reason, ops in _OPERATORS_BY_REASON.items() for op in ops.split()}
