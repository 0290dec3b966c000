"""Why each ONNX operator that is not in the operator table runs in float."""

NOT_DATA = "it works on integers or truth values"
NORMALIZES = "a normalization needs more than 8 bits inside"
CONVERTS = "it only converts a type"

_OPERATORS_BY_REASON = {
    NOT_DATA: """
        And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Greater
        GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual NonZero Not OneHot Or Shape Size Xor""",
    CONVERTS: "BitCast Cast CastLike Pack Unpack",
    NORMALIZES: """
        GroupNormalization InstanceNormalization LRN LayerNormalization LpNormalization
        MeanVarianceNormalization RMSNormalization""",
    "its values can span more than 8 bits hold": """
        Acosh Atanh Cosh CumProd CumSum Det Div Exp Expm1 GlobalLpPool Log Log1p LogCumSumExp
        LogSoftmax LpPool NegativeLogLikelihoodLoss Pow Reciprocal ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceProd ReduceSumSquare Sinh SoftmaxCrossEntropyLoss Sqrt Tan""",
    "rounding its input would make its result jump": """
        Ceil Floor Mod NonMaxSuppression Round Shrink Sign ThresholdedRelu TopK Unique""",
    "it works on angles or coordinates, which need more than 8 bits": """
        Acos AffineGrid Asin Asinh Atan Cos DFT DeformConv GridSample MaxRoiPool RoiAlign
        RotaryEmbedding STFT Sin""",
    "it keeps a state, in which rounding errors would pile up": """
        CausalConvWithState GRU LSTM LinearAttention RNN""",
    "it is several steps in one, with no place to round between them": """
        Attention Einsum GeGLU GroupedMatMul SwiGLU""",
    "it selects or scatters by other tensors, which NPUs leave to the CPU": """
        Col2Im Compress MaxUnpool Scatter ScatterElements ScatterND TensorScatter Where""",
    "control flow is not quantized, nor is what is inside it": "If Loop Scan SequenceMap",
    "it works on sequences, optionals or text": """
        ConcatFromSequence ImageDecoder Optional OptionalGetElement OptionalHasElement
        RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer""",
    "it makes values of its own": """
        Bernoulli BlackmanWindow Constant ConstantOfShape Dropout EyeLike HammingWindow HannWindow
        MelWeightMatrix Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        Range""",
    "it is quantized already": """
        ConvInteger DequantizeLinear DequantizePacked DynamicQuantizeLinear MatMulInteger
        QLinearConv QLinearMatMul QuantizeLinear""",
    "newer opsets spell it Resize": "Upsample",
}

FLOAT_OPERATORS = {op: why for why, ops in _OPERATORS_BY_REASON.items() for op in ops.split()}
